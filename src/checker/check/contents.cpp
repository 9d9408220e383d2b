#include "checker/check/contents.h"

#include <bit>
#include <map>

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

Contents inputs_of(const RunLog& run, int step) {
  std::map<std::string, const Entry*> by_digest;
  for (const Entry* input : run.all(Role::Input, step)) by_digest[input->tensor().digest] = input;
  Entries distinct;
  for (const auto& [digest, input] : by_digest) distinct.push_back(input);
  return contents_of(run, distinct);
}

}  // namespace rankwise::check
