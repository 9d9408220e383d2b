#pragma once

#include <ATen/ATen.h>

#include <vector>

namespace rankwise {

/// Sums a gradient over the microbatches of a step, which come in order. `in_halves` takes a power
/// of two of them, and a copy of the gradient for each halving but the last.
class MicrobatchSum {
 public:
  MicrobatchSum(const at::Tensor& total, bool in_halves) : partial_{total}, in_halves_(in_halves) {}

  /// Where the next microbatch's term goes, in one addition to each element. `close` must follow.
  const at::Tensor& open() {
    if (in_halves_ && count_ > 0 && count_ % 2 == 0)
      partial_.push_back(at::zeros_like(partial_[0]));
    return partial_.back();
  }

  void close() {
    ++count_;
    for (int64_t finished = 4; in_halves_ && count_ % finished == 0; finished *= 2) {
      partial_[partial_.size() - 2].add_(partial_.back());
      partial_.pop_back();
    }
  }

  void restart() {
    partial_.resize(1);
    count_ = 0;
  }

 private:
  std::vector<at::Tensor> partial_;
  bool in_halves_;
  int64_t count_ = 0;
};

}  // namespace rankwise
