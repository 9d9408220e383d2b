#include "checker/trace/format.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "common/base/fail.h"

namespace rankwise::collective_log {
namespace {

using nlohmann::json;

std::string text_of(const json& value) {
  return value.dump(-1, ' ', false, json::error_handler_t::replace);
}

}  // namespace

std::string encode(const GroupInfo& group) {
  return text_of({{"name", group.name}, {"members", group.members}});
}

std::string encode(const Arguments& arguments) {
  json value = {{"op", arguments.op},         {"dtype", arguments.dtype},
                {"shapes", arguments.shapes}, {"reduce_op", arguments.reduce_op},
                {"sent", arguments.sent},     {"received", arguments.received}};
  if (arguments.root) value["root"] = *arguments.root;
  if (!arguments.members.empty()) value["members"] = arguments.members;
  return text_of(value);
}

std::string encode(const CallError& error) {
  return text_of({{"time", error.time}, {"message", error.message}});
}

GroupInfo decode_group(std::string_view text) {
  const json value = json::parse(text);
  GroupInfo group;
  value.at("name").get_to(group.name);
  value.at("members").get_to(group.members);
  auto sorted = group.members;
  std::ranges::sort(sorted);
  if (sorted.empty() || sorted.front() < 0 || sorted.back() >= kMostRanks ||
      std::ranges::adjacent_find(sorted) != sorted.end()) {
    fail("a group's members are impossible");
  }
  return group;
}

Arguments decode_arguments(std::string_view text) {
  const json value = json::parse(text);
  Arguments arguments;
  value.at("op").get_to(arguments.op);
  value.at("dtype").get_to(arguments.dtype);
  value.at("shapes").get_to(arguments.shapes);
  value.at("reduce_op").get_to(arguments.reduce_op);
  value.at("sent").get_to(arguments.sent);
  value.at("received").get_to(arguments.received);
  if (value.contains("root")) arguments.root = value["root"].get<int>();
  if (value.contains("members")) value["members"].get_to(arguments.members);
  return arguments;
}

CallError decode_error(std::string_view text) {
  const json value = json::parse(text);
  return {value.at("time"), value.at("message")};
}

}  // namespace rankwise::collective_log
