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

/// The inputs that were cut from a longer batch, for each call of a model.
Entries pieces_in(const RunLog& run, int step) {
  Entries facts = run.facts("pieces");
  std::erase_if(facts, [&](const Entry* fact) { return fact->step != step || fact->rank > 0; });
  return facts;
}

int64_t equal_blocks(int64_t rows, const nlohmann::json& bounds) {
  int64_t length = rows;
  for (const int64_t bound : bounds) length = std::gcd(length, bound);
  return length == 0 ? 1 : rows / length;
}

/// Where both runs cut a batch, though one has more rows.
std::optional<int64_t> fixed_cut(const Entry* own, const Entry* joined, const char* field) {
  if (own == nullptr || joined == nullptr || own->fields.at(field).empty() ||
      own->fields[field] != joined->fields[field] || own->fields["rows"] == joined->fields["rows"])
    return std::nullopt;
  return own->fields[field][0].get<int64_t>();
}

}  // namespace

int64_t blocks_in(const RunLog& probe, const Entry& source, int64_t chosen) {
  const int64_t rows = source.tensor().shape.at(0);
  const auto is_of_it = [&](const Entry* fact) { return fact && fact->fields.at("rows") == rows; };
  const Entry* cuts = cuts_in(probe, source.step);
  if (chosen == 0) return is_of_it(cuts) ? equal_blocks(rows, cuts->fields["at"]) : 1;
  const bool is_cut =
      is_of_it(cuts) || std::ranges::any_of(pieces_in(probe, source.step), is_of_it);
  return is_cut ? chosen : 1;
}

int64_t possible_blocks(const RunLog& probe) {
  const Entry* cuts = cuts_in(probe, probe.first_step());
  int64_t blocks = 1;
  for (const Entry* pieces : pieces_in(probe, probe.first_step()))
    blocks = std::lcm(blocks, equal_blocks(pieces->fields["rows"], pieces->fields["lengths"]));
  if (cuts != nullptr && !cuts->fields.at("folds").empty() && (blocks == 1 || blocks > kMostPieces))
    blocks = cuts->fields["folds"][0];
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
  auto row = fixed_cut(cuts_in(probe, step), cuts_in(reference, step), "at");
  for (const Entry* own : pieces_in(probe, step)) {
    for (const Entry* joined : pieces_in(reference, step)) {
      if (!row && own->fields["use"] == joined->fields["use"])
        row = fixed_cut(own, joined, "lengths");
    }
  }
  if (!row) return std::nullopt;
  return Doubt{
      fmt::format("the program cuts a batch at row {}, also where the ranks' rows are "
                  "joined. Take that number from the tensor, or give the reference the "
                  "global batch size",
                  *row)};
}

}  // namespace rankwise::check
