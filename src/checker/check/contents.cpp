#include "checker/check/contents.h"

#include <bit>
#include <map>

#include "checker/check/data_ranks.h"
#include "common/numeric/convert.h"

namespace rankwise::check {

Contents contents_of(const RunLog& run, const Entries& entries) {
  Contents contents;
  for (const Entry* entry : entries) {
    for (const StoredTensor& tensor : entry->tensors) {
      for (const double value : to_doubles(run.values(tensor))) {
        const auto bits = std::bit_cast<uint64_t>(value);
        const uint64_t mixed = (bits ^ bits >> 32) * 0x9e3779b97f4a7c15;
        contents.checksum += (mixed ^ mixed >> 29) * 0xbf58476d1ce4e5b9;
        ++contents.count;
      }
    }
  }
  return contents;
}

namespace {

Contents distinct_contents(const RunLog& run, const Entries& entries) {
  std::map<std::string, const Entry*> by_digest;
  for (const Entry* entry : entries) by_digest[digests_of({entry})] = entry;
  Entries distinct;
  for (const auto& [digest, entry] : by_digest) distinct.push_back(entry);
  return contents_of(run, distinct);
}

}  // namespace

Contents inputs_of(const RunLog& run, int step) {
  return distinct_contents(run, run.all(Role::Input, step));
}

Contents loaded_in(const RunLog& run, int step) {
  Entries sources = run.all(Role::Source, step);
  std::erase_if(sources, [](const Entry* source) { return !source->is("is_loaded"); });
  return distinct_contents(run, sources);
}

}  // namespace rankwise::check
