#pragma once

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <gtest/gtest.h>
#include <hwy/targets.h>

namespace rankwise {

/// Runs a test on each instruction set that this machine has.
class Kernels : public testing::TestWithParam<int64_t> {
 protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

  at::Tensor random(at::IntArrayRef shape) { return at::randn(shape, generator_); }
  int64_t below(int64_t end) { return at::randint(end, {}, generator_).item<int64_t>(); }
  /// Empty, tiny, or around the edges of vectors and tiles.
  int64_t awkward_size() {
    constexpr std::array kSizes = {0, 1, 2, 3, 7, 12, 13, 16, 31, 33, 70};
    return kSizes[below(kSizes.size())];
  }

 private:
  at::Generator generator_ = at::detail::createCPUGenerator(7);
};

inline bool near(const at::Tensor& value, const at::Tensor& exact, double tolerance = 4e-7) {
  return value.sizes() == exact.sizes() &&
         ((value - exact).norm() <= tolerance * exact.norm() + 1e-15).item<bool>();
}

}  // namespace rankwise
