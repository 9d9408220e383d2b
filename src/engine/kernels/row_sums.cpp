#include "engine/kernels/row_sums.h"

#include <algorithm>
#include <vector>

#include "engine/kernels/elements.h"
#include "engine/kernels/precision.h"
#include "engine/kernels/simd/sums.h"
#include "rankwise/placement.h"

namespace rankwise {
namespace {

struct Occurrence {
  int64_t id, row;
  auto operator<=>(const Occurrence&) const = default;
};

/// The rows of one id. The tree is that of all rows, in which the others count as zero.
struct SparseSum {
  const float* rows;
  int64_t width, leaf_rows;

  /// Of `some`, which lie within `leaves` and are not none.
  std::vector<float> of(std::span<const Occurrence> some, Range leaves) const {
    if (leaves.size() == 1) {
      std::vector<float> sum(width);
      for (const Occurrence& one : some) simd::add_to(sum.data(), rows + one.row * width, width);
      return sum;
    }
    const int64_t middle = leaves.begin + (leaves.size() + 1) / 2;
    const auto cut = std::ranges::lower_bound(some, middle * leaf_rows, {}, &Occurrence::row);
    if (cut == some.begin()) return of(some, {middle, leaves.end});
    auto sum = of({some.begin(), cut}, {leaves.begin, middle});
    if (cut != some.end()) {
      simd::add_to(sum.data(), of({cut, some.end()}, {middle, leaves.end}).data(), width);
    }
    return sum;
  }
};

void add_in_leaves(const at::Tensor& sums, const at::Tensor& ids, const at::Tensor& rows,
                   int64_t leaf_rows) {
  std::vector<Occurrence> all;
  const auto id_of = ids.accessor<int64_t, 1>();
  for (int64_t row = 0; row < ids.size(0); ++row) {
    if (id_of[row] >= 0) all.push_back({id_of[row], row});
  }
  std::ranges::sort(all);
  const SparseSum sum{rows.const_data_ptr<float>(), rows.size(1), leaf_rows};
  for (auto next = all.begin(); next != all.end();) {
    const std::span same(next, std::ranges::upper_bound(all, next->id, {}, &Occurrence::id));
    simd::add_to(sums.data_ptr<float>() + next->id * sums.stride(0),
                 sum.of(same, {0, ids.size(0) / leaf_rows}).data(), sum.width);
    next += std::ssize(same);
  }
}

}  // namespace

at::Tensor leaf_sums(const at::Tensor& matrix, int64_t leaf_rows) {
  const auto rows = for_kernel(matrix);
  const int64_t width = rows.size(1);
  auto sums = at::empty({rows.size(0) / leaf_rows, width});
  for (int64_t leaf = 0; leaf < sums.size(0); ++leaf) {
    simd::sum_rows(elements_of(rows) + leaf * leaf_rows * width, leaf_rows, width,
                   sums.data_ptr<float>() + leaf * width);
  }
  return sums;
}

at::Tensor sum_rows(const at::Tensor& matrix, LeafRows leaf_rows) {
  if (!takes_fused_path(matrix) || matrix.size(0) == 0) return widened(matrix).sum(0);
  const auto sums = leaf_sums(matrix, leaf_rows.value_or(matrix.size(0)));
  simd::add_in_halves(sums.data_ptr<float>(), sums.size(0), sums.size(1));
  return sums[0];
}

double sum_in_halves(std::span<const double> terms) {
  if (terms.size() < 2) return terms.empty() ? 0 : terms[0];
  const size_t middle = (terms.size() + 1) / 2;
  return sum_in_halves(terms.first(middle)) + sum_in_halves(terms.subspan(middle));
}

void add_to_rows(const at::Tensor& sums, const at::Tensor& ids, const at::Tensor& rows,
                 LeafRows leaf_rows) {
  if (takes_fused_path(sums) && sums.is_contiguous()) {
    return add_in_leaves(sums, ids, widened(rows).contiguous(), leaf_rows.value_or(ids.size(0)));
  }
  const auto counted = at::nonzero(ids >= 0).squeeze(1);
  const auto places = ids.index_select(0, counted);
  const auto terms = widened(rows.index_select(0, counted));
  // Each of these adds atomically, and so in any order, on the other's kind of device.
  if (sums.is_cpu()) {
    sums.index_add_(0, places, terms);
  } else {
    sums.index_put_({places}, terms, /*accumulate=*/true);
  }
}

}  // namespace rankwise
