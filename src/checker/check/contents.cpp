#include "checker/check/contents.h"

#include <bit>
#include <cmath>
#include <map>
#include <ranges>

#include "checker/check/data_ranks.h"
#include "common/numeric/convert.h"

namespace rankwise::check {
namespace {

void add(Contents& contents, uint64_t value, uint64_t place = 0) {
  const uint64_t bits = value + place * 0x94d049bb133111eb;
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
      for (const double value : to_doubles(run.values(tensor)))
        add(contents, std::bit_cast<uint64_t>(value));
    }
  }
  return contents;
}

Examples examples_by_form(const RunLog& run, const Entries& entries) {
  Examples by_form;
  for (const Entry* entry : entries) {
    // Tensors of one length hold the parts of the same examples.
    std::map<int64_t, std::pair<std::vector<Shape>, std::vector<Contents>>> by_length;
    for (const StoredTensor& tensor : entry->tensors) {
      if (tensor.shape.empty()) continue;
      auto& [form, examples] = by_length[tensor.shape[0]];
      const int64_t width =
          element_count(form.emplace_back(tensor.shape.begin() + 1, tensor.shape.end()));
      examples.resize(tensor.shape[0]);
      for (int64_t i = 0; const double value : to_doubles(run.values(tensor))) {
        Contents& example = examples[i++ / width];
        add(example, std::bit_cast<uint64_t>(value), example.count);
      }
    }
    for (const auto& [form, examples] : std::views::values(by_length)) {
      for (const Contents& example : examples) by_form[form].insert(example.checksum);
    }
  }
  return by_form;
}

std::multiset<int64_t> indices_of(const Entries& batches) {
  std::multiset<int64_t> indices;
  for (const Entry* source : batches)
    indices.merge(source->fields.at("fetch").at("indices").get<std::multiset<int64_t>>());
  return indices;
}

bool has_few_values(const RunLog& run, const Entry& entry) {
  constexpr size_t kFew = 16;
  std::set<double> values;
  for (const double value : to_doubles(run.values(entry.tensor()))) {
    if (value != std::round(value)) return false;
    if (values.insert(value).second && values.size() > kFew) return false;
  }
  return true;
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
