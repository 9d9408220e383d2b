// Each SIMD kernel against ATen in fp64, on every instruction set that this machine has.
#include <ATen/CPUGeneratorImpl.h>
#include <gtest/gtest.h>
#include <hwy/targets.h>

#include "engine/kernels/activations.h"
#include "engine/kernels/attention.h"
#include "engine/kernels/differentiable.h"
#include "engine/kernels/optimizer.h"
#include "engine/kernels/product.h"
#include "engine/kernels/softmax.h"
#include "support/scratch.h"

namespace rankwise {
namespace {

class Kernels : public testing::TestWithParam<int64_t> {
 protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

  at::Tensor random(at::IntArrayRef shape) { return at::randn(shape, generator_); }

 private:
  at::Generator generator_ = at::detail::createCPUGenerator(7);
};
INSTANTIATE_TEST_SUITE_P(Targets, Kernels, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()));

bool near(const at::Tensor& value, const at::Tensor& exact, double tolerance = 4e-7) {
  return value.sizes() == exact.sizes() &&
         ((value - exact).norm() <= tolerance * exact.norm() + 1e-15).item<bool>();
}

using Function = std::function<at::Tensor(const Tensors&)>;

/// Compares `ours` in fp32 with `theirs` in fp64: the output, and each input's gradient.
void expect_same_function(const Function& ours, const Function& theirs, const Tensors& inputs) {
  const auto results_of = [&](const Function& function, at::ScalarType type) {
    Tensors leaves;
    for (const auto& input : inputs) leaves.push_back(input.to(type, false, true).requires_grad_());
    Tensors results{function(leaves)};
    results[0].backward(at::randn(results[0].sizes(), at::detail::createCPUGenerator(1)).to(type));
    for (const auto& leaf : leaves) results.push_back(leaf.grad());
    return results;
  };
  const Tensors narrow = results_of(ours, at::kFloat);
  const Tensors wide = results_of(theirs, at::kDouble);
  for (size_t i = 0; i < wide.size(); ++i) {
    EXPECT_TRUE(near(narrow[i], wide[i])) << i << " of " << inputs[0].sizes();
  }
}

TEST_P(Kernels, Gelu) {
  for (const int64_t count : {0, 3, 100003}) {
    expect_same_function([](const Tensors& in) { return gelu_tanh(in[0]); },
                         [](const Tensors& in) { return at::gelu(in[0], "tanh"); },
                         {random({count}) * 4});
  }
  EXPECT_TRUE(gelu_tanh(at::tensor({-1e4F, 1e4F})).equal(at::tensor({0.0F, 1e4F})));
  EXPECT_TRUE(gelu_tanh(at::full({1}, NAN)).isnan().item<bool>());
}

TEST_P(Kernels, ShiftedExponentials) {
  for (const int64_t width : {0, 5, 50257}) {
    const auto scores = random({3, width}) * 3;
    const auto [values, sums] = shifted_exponentials(scores, row_maxima(scores));
    const auto exact = (scores - row_maxima(scores).unsqueeze(1)).to(at::kDouble).exp();
    EXPECT_TRUE(near(values, exact) && near(sums, exact.sum(1))) << width;
  }
  EXPECT_TRUE(shifted_exponentials(at::tensor({0.0F, NAN}).view({1, 2}), at::zeros({1}))
                  .second.isnan()
                  .item<bool>());
}

TEST_P(Kernels, Attention) {
  for (const auto& [length, head_dim, keys] :
       {std::array<int64_t, 3>{1, 2, 1}, {7, 6, 4}, {64, 32, 2}, {37, 50, 1}}) {
    const AttentionPattern plain{.length = length, .head_dim = head_dim, .scale = 0.2};
    const auto by_torch = [&](const Tensors& in) {
      const auto heads = [&](const at::Tensor& x) {
        return x.view({2, plain.length, -1, plain.head_dim}).transpose(1, 2);
      };
      return at::scaled_dot_product_attention(heads(in[0]), heads(in[1]), heads(in[2]), {}, 0, true,
                                              0.2, true)
          .transpose(1, 2)
          .reshape(in[0].sizes());
    };
    const auto features = [&](int64_t heads) {
      return random({2 * plain.length, heads * plain.head_dim});
    };
    const Tensors inputs{features(4), features(keys), features(keys)};
    expect_same_function([&](const Tensors& in) { return causal_attention(in, plain); }, by_torch,
                         inputs);

    // In fp64 the same call takes ATen's path.
    AttentionPattern dropping = plain;
    dropping.kept = random({2, 4, length, length}) > -1;
    dropping.kept_scale = 1.25;
    const auto drop = [&](const Tensors& in) { return causal_attention(in, dropping); };
    expect_same_function(drop, drop, inputs);
    expect_same_function(drop, drop, {features(12)});
  }
}

TEST_P(Kernels, AddRows) {
  const auto matrix = random({1000, 37});
  const auto sums = at::ones({37});
  add_rows(sums, matrix);
  EXPECT_TRUE(near(sums, matrix.to(at::kDouble).sum(0) + 1));
}

TEST_P(Kernels, SumOfSquares) {
  const auto values = random({1000003}) * 1e25;
  EXPECT_NEAR(sum_of_squares(values) / values.to(at::kDouble).square().sum().item<double>(), 1,
              1e-13);
}

TEST_P(Kernels, AdamWIsTorchsAndTheSameHoweverATensorIsSplit) {
  const simd::AdamWStep step{
      0.5, 0.9, 0.99, 1e-8, 1 - 0.01 * 0.1, 0.01 / (1 - 0.81), std::sqrt(1 - 0.99 * 0.99)};
  const auto start =
      at::stack({random({1001}), random({1001}), random({1001}), random({1001}).abs()});
  const auto update = [&](const at::Tensor& t) { adamw_update(step, t[0], t[1], t[2], t[3]); };
  const auto whole = start.clone();
  const auto in_parts = start.clone();
  update(whole);
  for (const auto& part : in_parts.split(37, 1)) update(part);
  EXPECT_TRUE(whole.equal(in_parts));

  const auto exact = start.to(at::kDouble);
  at::_fused_adamw_({exact[1]}, {exact[0] * 0.5}, {exact[2]}, {exact[3]}, {}, {at::full({}, 2.0)},
                    0.01, 0.9, 0.99, 0.1, 1e-8, false, false);
  for (int i = 1; i < 4; ++i) EXPECT_TRUE(near(whole[i], exact[i], 1e-7));
}

TEST(Differentiable, RefusesAnInputThatChangedBeforeBackward) {
  auto x = at::ones({4}).requires_grad_() * 2;
  const auto y = gelu_tanh(x);
  x.add_(1);
  EXPECT_CONTAINS(error_of([&] { y.sum().backward(); }), "changed in place");
}

}  // namespace
}  // namespace rankwise
