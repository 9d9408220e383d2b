#pragma once

#include <cstdint>
#include <map>
#include <set>

#include "checker/check/run_log.h"

namespace rankwise::check {

/// A count of the elements of a step's batch, and a checksum that does not depend on their order.
struct Contents {
  int64_t count = 0;
  uint64_t checksum = 0;

  bool operator==(const Contents&) const = default;
};

Contents contents_of(const RunLog& run, const Entries& entries);

/// A checksum of each example, in which a value's place counts, by the shapes of its parts.
using Examples = std::map<std::vector<Shape>, std::multiset<uint64_t>>;

Examples examples_by_form(const RunLog& run, const Entries& entries);

/// By which DataLoaders fetched these batches.
std::multiset<int64_t> indices_of(const Entries& batches);

/// As a mask or labels have. Another draw may well have each of them as often.
bool has_few_values(const RunLog& run, const Entry& entry);

/// What all ranks' models were fed, however the batch was cut. Peers' copies count once.
Contents inputs_of(const RunLog& run, int step);

/// The same for what their DataLoaders gave them.
Contents loaded_in(const RunLog& run, int step);

/// Whether both runs fed their models something, and the same.
bool have_same_inputs(const RunLog& candidate, const RunLog& reference, int step);

}  // namespace rankwise::check
