#include "checker/check/batch_relative.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <ranges>

#include "checker/check/data_ranks.h"
#include "common/numeric/convert.h"

namespace rankwise::check {
namespace {

/// The first value of each row.
std::vector<double> leading_values(const TensorView& values) {
  Shape extent(values.shape.size(), 1);
  extent[0] = values.shape[0];
  return to_doubles(values.box(Shape(extent.size()), extent));
}

/// Positions in a batch rise from row to row and, unlike the examples' numbers, begin again in
/// each.
bool are_positions(const RunLog& run, const Entries& sources, size_t index) {
  double latest_first = -std::numeric_limits<double>::infinity();
  double earliest_last = std::numeric_limits<double>::infinity();
  for (const Entry* source : sources) {
    for (const Entry* batch : history_of(run, *source)) {
      if (index >= batch->tensors.size() || element_count(batch->tensors[index].shape) == 0)
        return false;
      const std::vector<double> values = leading_values(run.values(batch->tensors[index]));
      if (std::ranges::adjacent_find(values, std::greater_equal()) != values.end()) return false;
      latest_first = std::max(latest_first, values.front());
      earliest_last = std::min(earliest_last, values.back());
    }
  }
  return latest_first < earliest_last;
}

/// As the order that undoes a collator's sorting.
bool are_orders(const RunLog& run, const Entries& sources, size_t index) {
  const auto is_order = [&](const Entry* batch) {
    if (index >= batch->tensors.size() || batch->tensors[index].shape.size() != 1) return false;
    std::vector<double> values = to_doubles(run.values(batch->tensors[index]));
    std::ranges::sort(values);
    return values.size() > 1 &&
           std::ranges::equal(values, std::views::iota(ptrdiff_t{0}, std::ssize(values)));
  };
  return std::ranges::all_of(sources, [&](const Entry* source) {
    return std::ranges::all_of(history_of(run, *source), is_order);
  });
}

/// Weights that add up to 1 on each rank, or on average.
bool are_shares(const RunLog& run, const Entries& sources, size_t index) {
  constexpr double kRounding = 1e-4;
  double sum = 0;
  for (const Entry* source : sources) {
    const std::vector<double> values = to_doubles(run.values(source->tensors.at(index)));
    if (std::ranges::any_of(values, [](double it) { return it < 0 || it >= 1; })) return false;
    sum = std::accumulate(values.begin(), values.end(), sum);
  }
  return std::abs(sum / static_cast<double>(sources.size()) - 1) < kRounding;
}

}  // namespace

std::optional<Doubt> doubt_batch_relative(const RunLog& run, const Entries& sources) {
  const Entry& first = *sources.at(0);
  const std::string where = first.fields.at("where");
  for (size_t index = 0; index < first.tensors.size() && sources.size() > 1; ++index) {
    if (!is_floating(first.tensors[index].dtype)) {
      if (!first.is("is_loaded") ||
          !(are_positions(run, sources, index) || are_orders(run, sources, index)))
        continue;
      return Doubt{fmt::format("the batch at {} has positions within itself, which cannot be "
                               "joined. Compute them in the loop, or give the reference the global "
                               "batch size",
                               where),
                   Proof::Gradient};
    }
    if (!are_shares(run, sources, index)) continue;
    return Doubt{fmt::format(
        "the weights made at {} add up to 1 on a rank, and so to more once they are joined. Divide "
        "them with torch, or give the reference the global batch size",
        where)};
  }
  return std::nullopt;
}

}  // namespace rankwise::check
