#include "checker/check/contents.h"

#include <bit>
#include <map>

#include "checker/check/data_ranks.h"
#include "common/numeric/convert.h"

namespace rankwise::check {
namespace {

void add(Contents& contents, double value, uint64_t place = 0) {
  const uint64_t bits = std::bit_cast<uint64_t>(value) + place * 0x94d049bb133111eb;
  const uint64_t mixed = (bits ^ bits >> 32) * 0x9e3779b97f4a7c15;
  contents.checksum += (mixed ^ mixed >> 29) * 0xbf58476d1ce4e5b9;
  ++contents.count;
}

Contents distinct_contents(const RunLog& run, const Entries& entries) {
  std::map<std::string, const Entry*> by_digest;
  for (const Entry* entry : entries) by_digest[digests_of({entry})] = entry;
  Entries distinct;
  for (const auto& [digest, entry] : by_digest) distinct.push_back(entry);
  return contents_of(run, distinct);
}

}  // namespace

Contents contents_of(const RunLog& run, const Entries& entries) {
  Contents contents;
  for (const Entry* entry : entries) {
    for (const StoredTensor& tensor : entry->tensors) {
      for (const double value : to_doubles(run.values(tensor))) add(contents, value);
    }
  }
  return contents;
}

std::map<Shape, Contents> rows_by_shape(const RunLog& run, const Entries& entries) {
  std::map<Shape, Contents> rows;
  for (const Entry* entry : entries) {
    for (const StoredTensor& tensor : entry->tensors) {
      if (tensor.shape.empty()) continue;
      const Shape row(tensor.shape.begin() + 1, tensor.shape.end());
      const int64_t length = element_count(row);
      Contents& contents = rows[row];
      for (const double value : to_doubles(run.values(tensor)))
        add(contents, value, contents.count % length);
    }
  }
  return rows;
}

Contents inputs_of(const RunLog& run, int step) {
  return distinct_contents(run, run.all(Role::Input, step));
}

Contents loaded_in(const RunLog& run, int step) {
  Entries sources = run.all(Role::Source, step);
  std::erase_if(sources, [](const Entry* source) { return !source->is("is_loaded"); });
  return distinct_contents(run, sources);
}

bool have_same_inputs(const RunLog& candidate, const RunLog& reference, int step) {
  const Contents fed = inputs_of(reference, step);
  return fed.count > 0 && fed == inputs_of(candidate, step);
}

}  // namespace rankwise::check
