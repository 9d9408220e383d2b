#include "checker/check/run_data.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <algorithm>

#include "checker/check/source_history.h"

namespace rankwise::check {

std::vector<DataRank> RunData::shares(int step) const {
  std::vector<DataRank> shares = data_ranks(log_, step);
  for (DataRank& share : shares) {
    const int64_t rows = share.slots.empty() ? 0 : rows_of(share.slots[0]);
    std::erase_if(share.slots, [&](const Slot& slot) {
      return constants_.contains(digests_of({slot[0]})) ||
             (leaves_derived_ && is_derived(log_, *slot[0])) ||
             (rows_of(slot) != rows && never_changes(log_, *slot[0]));
    });
  }
  return shares;
}

Entries RunData::sources(int step) const {
  Entries sources;
  for (const DataRank& share : shares(step)) {
    for (const Slot& slot : share.slots) sources.insert(sources.end(), slot.begin(), slot.end());
  }
  return sources;
}

int64_t RunData::rows(int step) const {
  int64_t rows = 0;
  for (const DataRank& share : shares(step)) {
    if (share.slots.empty()) continue;
    for (const Entry* source : share.slots[0]) rows += source->tensor().shape.at(0);
  }
  return rows;
}

bool RunData::is_ragged() const {
  std::map<std::string, std::set<Shape>> shapes_by_use;
  for (int step = log_.first_step(); step <= log_.last_step(); ++step) {
    for (const Entry* source : sources(step))
      shapes_by_use[source->fields.at("use")].insert(row_shape(source));
  }
  return std::ranges::any_of(shapes_by_use, [](const auto& use) { return use.second.size() > 1; });
}

Shape row_shape(const Entry* source) {
  const Shape& shape = source->tensor().shape;
  return {shape.begin() + 1, shape.end()};
}

int64_t rows_of(const Slot& slot) { return slot[0]->tensor().shape.at(0); }

std::string lines_of(const std::vector<Slot>& slots) {
  std::set<std::string> lines;
  for (const Slot& slot : slots) lines.insert(slot.front()->fields.at("where").get<std::string>());
  return lines.empty() ? "no place that was found" : fmt::format("{}", fmt::join(lines, " and "));
}

}  // namespace rankwise::check
