#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <span>

// Sums over tokens. Given `leaf_rows`, each run of so many rows is summed by itself and the runs
// are added in halves. That needs the fused path. All results are wide.
namespace rankwise {

using LeafRows = std::optional<int64_t>;

at::Tensor sum_rows(const at::Tensor& matrix, LeafRows leaf_rows = {});
/// The first step of that: a row for each leaf.
at::Tensor leaf_sums(const at::Tensor& matrix, int64_t leaf_rows);

/// The sum of the first half of the terms, which is the larger, plus that of the second.
double sum_in_halves(std::span<const double> terms);

/// `sums[ids[i]] += rows[i]` where the id is not negative, in an order that is the same in every
/// run.
void add_to_rows(const at::Tensor& sums, const at::Tensor& ids, const at::Tensor& rows,
                 LeafRows leaf_rows = {});

}  // namespace rankwise
