#pragma once

#include <algorithm>
#include <functional>
#include <random>
#include <vector>

#include "checker/judge/permutation.h"
#include "common/numeric/convert.h"
#include "common/sharding/sharded_tensor.h"

namespace rankwise::test {

inline TensorView normal(const Shape& shape, unsigned seed) {
  std::mt19937 engine(seed);
  std::normal_distribution<double> draw;
  std::vector<double> values(element_count(shape));
  std::ranges::generate(values, [&] { return draw(engine); });
  return view_of_doubles(std::move(values), shape);
}

/// An fp32 tensor whose element at each row-major position is `change(value, position)`.
inline TensorView fp32(const TensorView& tensor,
                       const std::function<double(double, int64_t)>& change = nullptr) {
  const auto values = std::make_shared<std::vector<float>>();
  for (const double value : to_doubles(tensor)) {
    values->push_back(static_cast<float>(change ? change(value, std::ssize(*values)) : value));
  }
  return TensorView::contiguous(values->data(), DType::Float32, tensor.shape, values);
}

/// a * x + b * y, in fp32.
inline TensorView mix(double a, const TensorView& x, double b, const TensorView& y) {
  const std::vector<double> others = to_doubles(y);
  return fp32(x, [&](double value, int64_t i) { return a * value + b * others[i]; });
}

inline TensorView times(double factor, const TensorView& x) { return mix(factor, x, 0, x); }

/// Each of `values` as the whole tensor on one rank; as terms of a sum if `partial`.
inline ShardedTensor on_ranks(const std::vector<TensorView>& values, bool partial = false) {
  ShardedTensor tensor{.shape = values[0].shape, .dtype = values[0].dtype};
  for (int rank = 0; rank < std::ssize(values); ++rank) {
    tensor.pieces.push_back({rank, Shape(tensor.shape.size()), values[rank], partial ? rank : 0});
  }
  return tensor;
}

inline ShardedTensor placed(const TensorView& whole, const Placement& placement, int ranks) {
  ShardedTensor tensor{.shape = whole.shape, .dtype = whole.dtype};
  for (int rank = 0; rank < ranks; ++rank) {
    for (const Box& box : placement.shard(whole.shape, rank).boxes()) {
      tensor.pieces.push_back({rank, box.origin, whole.box(box.origin, box.shape)});
    }
  }
  return tensor;
}

}  // namespace rankwise::test
