#include <fmt/format.h>
#include <fmt/ranges.h>

#include "abi.h"
#include "checker/trace/frames.h"
#include "checker/trace/listeners.h"
#include "checker/trace/operators.h"
#include "checker/trace/session.h"
#include "common/base/text.h"

namespace rankwise::abi {

using collective_log::Call;
using collective_log::GroupInfo;
using collective_log::Session;
using collective_log::TracedCall;
using nlohmann::json;

/// `call` points to `group`, so this stays where it was made.
struct ParsedCall {
  explicit ParsedCall(const char* text) {
    const json given = json::parse(text);
    collective_log::OperatorCall copied{.name = given.at("name"),
                                        .numbers = given.at("numbers"),
                                        .rank = given.at("rank"),
                                        .on_device = given.at("on_device")};
    for (const auto& [name, tensors] : given.at("tensors").items()) {
      for (const json& tensor : tensors)
        copied.tensors[name].push_back({tensor.at(0), tensor.at(1)});
    }
    const json& of = given.at("group");
    group = collective_log::process_group_info(of.at(0).get<std::string>(),
                                               of.at(1).get<std::string>(), of.at(2));
    call = read_call(copied, group);
  }

  GroupInfo group;
  Call call;
};

extern "C" {

Reply rankwise_traced_operators() {
  return guarded([] { return json_reply(collective_log::traced_operators()); });
}

/// A negative `rank` is unknown.
Reply rankwise_trace_open(const char* folder, int rank, int world) {
  return guarded([&] {
    return Reply{.handle =
                     new Session(folder, rank < 0 ? std::nullopt : std::optional(rank), world)};
  });
}

Reply rankwise_trace_close(Session* session, bool raised) {
  return guarded([&] { std::unique_ptr<Session>(session)->end(raised); });
}

Reply rankwise_call_parse(const char* call) {
  return guarded([&] { return Reply{.handle = new ParsedCall(call)}; });
}

Reply rankwise_parsed_call_free(ParsedCall* parsed) {
  return guarded([&] { delete parsed; });
}

Reply rankwise_call_announce(const ParsedCall* parsed, const char* frames) {
  return guarded([&] {
    Call call = parsed->call;
    call.frames = frames;
    return Reply{.handle = new TracedCall(announce(call))};
  });
}

Reply rankwise_call_mark(const TracedCall* call, int status, const char* error) {
  return guarded([&] { call->mark(static_cast<collective_log::Status>(status), error); });
}

Reply rankwise_call_set_source(const TracedCall* call, int local_rank) {
  return guarded([&] { call->set_source(local_rank); });
}

Reply rankwise_call_free(TracedCall* call) {
  return guarded([&] { delete call; });
}

/// [op, summary, frames], safe to print.
Reply rankwise_call_describe(const ParsedCall* parsed, const char* frames) {
  return guarded([&] {
    const Call& read = parsed->call;
    json lines = json::array();
    for (const auto& frame : collective_log::parse_frames(frames))
      lines.push_back(printable(frame.text));
    return json_reply({read.arguments.op,
                       fmt::format("[rank {}] {} on {} of ranks {}", read.rank,
                                   describe(read.arguments, read.direction, read.peer, read.tag),
                                   printable(parsed->group.name), parsed->group.members),
                       lines});
  });
}
}
}  // namespace rankwise::abi
