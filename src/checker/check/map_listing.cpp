#include "checker/check/map_listing.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "common/base/text.h"
#include "common/weights/names.h"

namespace rankwise::check {
namespace {

using Json = nlohmann::ordered_json;

/// Of the rank's tensor, in row-major order.
Json elements_in(const Entry* entry) {
  if (entry == nullptr) return {0, 0};
  const int64_t begin =
      entry->fields.contains("flat") ? entry->fields["flat"]["begin"].get<int64_t>() : 0;
  return {begin, begin + element_count(entry->tensor().shape)};
}

Json part_at(const RunLog& run, const Location& location) {
  const Entry& local = *location.local;
  std::vector<std::string> regions;
  regions.reserve(location.boxes.size());
  for (const Box& box : location.boxes) regions.push_back(Region{box.origin, box.shape}.text());
  return {
      {"rank", local.rank},
      {"name", local.name},
      {"regions", regions},
      {"stored", elements_in(&local)},
      {"stepped", elements_in(run.find(Role::Gradient, run.first_step(), local.rank, local.name))}};
}

}  // namespace

Json list_map(const StateMap& map) {
  Json listing = Json::array();
  for (const WholeTensor& whole : map.tensors) {
    Json parts = Json::array();
    for (const Location& location : whole.locations)
      parts.push_back(part_at(*map.candidate, location));
    listing.push_back({{"name", without_wrappers(whole.name())},
                       {"shape", whole.shape()},
                       {"reference_rank", whole.rank()},
                       {"parts", std::move(parts)}});
  }
  return listing;
}

std::string listing_to_text(const Json& listing) {
  const auto range = [](const Json& it) {
    return it[0] == it[1] ? "nothing" : fmt::format("elements {}:{}", it[0].dump(), it[1].dump());
  };
  std::string text;
  for (const Json& whole : listing) {
    const std::string name = whole["name"];
    const int rank = whole["reference_rank"];
    text += fmt::format("{} {}{}\n", printable(name), whole["shape"].get<Shape>(),
                        rank == 0 ? "" : fmt::format(" on the reference's rank {}", rank));
    if (whole["parts"].empty()) text += "  not found\n";
    for (const Json& part : whole["parts"]) {
      const std::string own = part["name"];
      text += fmt::format("  rank {}: {}{}; stores {}, steps {}\n", part["rank"].dump(),
                          fmt::join(part["regions"].get<std::vector<std::string>>(), " "),
                          own == name ? "" : " in " + printable(own), range(part["stored"]),
                          range(part["stepped"]));
    }
  }
  return text + "\n";
}

}  // namespace rankwise::check
