#include "checker/check/blocks.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

namespace rankwise::check {
namespace {

/// More pieces than this are chunks that save memory, or single rows.
constexpr int64_t kMostPieces = 4;

const Entry* cuts_in(const RunLog& run, int step) {
  const Entries facts = run.facts("cuts");
  const auto fact = std::ranges::find(facts, step, &Entry::step);
  return fact == facts.end() || std::ssize((*fact)->fields.at("at")) >= kMostPieces ? nullptr
                                                                                    : *fact;
}

}  // namespace

int64_t blocks_in(const RunLog& probe, const Entry& source, int64_t chosen) {
  const Entry* cuts = cuts_in(probe, source.step);
  const int64_t rows = source.tensor().shape.at(0);
  if (cuts == nullptr || cuts->fields.at("rows") != rows) return 1;
  int64_t length = rows;
  for (const int64_t at : cuts->fields.at("at")) length = std::gcd(length, at);
  return chosen > 0 ? chosen : rows / length;
}

int64_t folded_blocks(const RunLog& probe) {
  const Entry* cuts = cuts_in(probe, probe.first_step());
  if (cuts == nullptr || cuts->fields.at("folds").empty()) return 1;
  const int64_t blocks = cuts->fields["folds"][0];
  return blocks <= kMostPieces ? blocks : 1;
}

Batch in_blocks(const Batch& batch, int64_t blocks) {
  Batch dealt;
  for (int64_t block = 0; block < blocks; ++block) {
    for (const auto& [source, range] : batch) {
      const int64_t rows = source->tensor().shape.at(0);
      if (rows % blocks != 0 || range.begin % blocks != 0 || range.end % blocks != 0) return batch;
      const int64_t begin = (block * rows + range.begin) / blocks;
      dealt.push_back({source, {begin, begin + range.size() / blocks}});
    }
  }
  return dealt;
}

std::optional<Doubt> doubt_fixed_cuts(const RunLog& probe, const RunLog& reference, int step) {
  const Entry* own = cuts_in(probe, step);
  const Entry* joined = cuts_in(reference, step);
  if (own == nullptr || joined == nullptr || own->fields["at"].empty() ||
      own->fields["at"] != joined->fields["at"] || own->fields["rows"] == joined->fields["rows"])
    return std::nullopt;
  return Doubt{
      fmt::format("the program cuts a batch at row {}, also where the ranks' rows are "
                  "joined. Take that number from the tensor, or give the reference the "
                  "global batch size",
                  own->fields["at"][0].get<int64_t>())};
}

}  // namespace rankwise::check
