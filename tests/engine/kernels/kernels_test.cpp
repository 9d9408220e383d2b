// Each SIMD kernel against ATen in fp64, on every instruction set that this machine has.
#include "engine/kernels/activations.h"
#include "engine/kernels/attention.h"
#include "engine/kernels/differentiable.h"
#include "engine/kernels/norm.h"
#include "engine/kernels/on_targets.h"
#include "engine/kernels/optimizer.h"
#include "engine/kernels/row_sums.h"
#include "engine/kernels/softmax.h"
#include "engine/parallel/global_norm.h"
#include "support/scratch.h"

namespace rankwise {

INSTANTIATE_TEST_SUITE_P(Targets, Kernels, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()));

namespace {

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

TEST_P(Kernels, Activations) {
  // In fp64 the same calls are torch's.
  for (const auto activate : {rankwise::gelu, gelu_tanh, rankwise::silu}) {
    const auto function = [&](const Tensors& in) { return activate(in[0]); };
    for (const int64_t count : {0, 3, 100003}) {
      expect_same_function(function, function, {random({count}) * 4});
    }
    EXPECT_TRUE(activate(at::tensor({-1e4F, 1e4F})).equal(at::tensor({0.0F, 1e4F})));
    EXPECT_TRUE(activate(at::full({1}, NAN)).isnan().item<bool>());
    const auto x = random({100});
    EXPECT_TRUE(activate(x.slice(0, 3, 90)).equal(activate(x).slice(0, 3, 90)));
  }
}

TEST_P(Kernels, Norms) {
  for (int trial = 0; trial < 40; ++trial) {
    const int64_t width = awkward_size() + 3;
    const auto x = random({awkward_size(), width}) + 1;
    const auto weight = random({width});
    const auto bias = trial % 2 == 0 ? random({width}) : at::Tensor();
    const auto dy = random(x.sizes());
    const auto exact_x = x.to(at::kDouble).requires_grad_();
    const auto exact_weight = weight.to(at::kDouble).requires_grad_();
    const auto exact =
        bias.defined() ? at::layer_norm(exact_x, {width}, exact_weight, bias.to(at::kDouble), 1e-5)
                       : at::rms_norm(exact_x, {width}, exact_weight, 1e-5);
    exact.backward(dy.to(at::kDouble));

    const FusedNorm norm(x, bias, 1e-5);
    EXPECT_TRUE(near(norm.forward(weight), exact)) << x.sizes();
    const auto d = norm.backward(weight, dy);
    EXPECT_TRUE(near(d.input, exact_x.grad(), 1e-6)) << x.sizes();
    EXPECT_TRUE(near(sum_rows(d.weight_terms), exact_weight.grad())) << x.sizes();
  }
}

TEST_P(Kernels, ShiftedExponentials) {
  for (const int64_t width : {0, 5, 50257}) {
    const auto scores = random({3, width}) * 3;
    const auto [values, sums] = shifted_exponentials(scores, row_maxima(scores), 8);
    const auto peaks = row_maxima(scores.to(at::kDouble));
    const auto exact = (scores - peaks.to(at::kFloat).unsqueeze(1)).to(at::kDouble).exp();
    EXPECT_TRUE(near(values, exact) && near(sums, exact.sum(1))) << width;
    EXPECT_TRUE(near(scaled_rows(values, 1 / sums, at::kFloat), exact / exact.sum(1, true)));
  }
  EXPECT_TRUE(shifted_exponentials(at::tensor({0.0F, NAN}).view({1, 2}), at::zeros({1}))
                  .second.isnan()
                  .item<bool>());
}

TEST_P(Kernels, Bf16IsFp32RoundedAsTorchRoundsIt) {
  for (int trial = 0; trial < 20; ++trial) {
    const auto x = random({awkward_size(), awkward_size()}).to(at::kBFloat16);
    const auto dy = random(x.sizes()).to(at::kBFloat16);
    const auto weight = random({x.size(1)});
    const auto results_in = [&](at::ScalarType type) {
      const auto input = x.to(type, false, true).requires_grad_();
      const auto activated = gelu_tanh(input);
      activated.backward(dy.to(type));
      const FusedNorm norm(input, weight, 1e-5);
      const auto [exponentials, sums] = shifted_exponentials(input, row_maxima(input));
      return Tensors{activated,
                     input.grad(),
                     norm.forward(weight),
                     norm.backward(weight, dy.to(type)).input,
                     sum_rows(input),
                     scaled_rows(exponentials, sums, type)};
    };
    const Tensors wide = results_in(at::kFloat);
    for (size_t i = 0; const at::Tensor& narrow : results_in(at::kBFloat16)) {
      EXPECT_TRUE(narrow.equal(wide[i++].to(narrow.scalar_type()))) << i << " of " << x.sizes();
    }
    const auto master = random(x.sizes());
    round_master(master, x);
    EXPECT_TRUE(x.equal(master.to(at::kBFloat16)));
  }
  // Two ties, a denormal, an overflow, and a NaN whose payload would carry into the sign.
  const auto edges = at::tensor({0x3F808000, 0x3F818000, 0x00018001, 0x7F7FFFFF, 0x7FFFFFFF})
                         .view(at::kFloat)
                         .view({1, -1});
  EXPECT_TRUE(scaled_rows(edges.clone(), at::ones({1}), at::kBFloat16)
                  .allclose(edges.to(at::kBFloat16), 0, 0, true));
}

TEST_P(Kernels, Attention) {
  for (const auto& [length, head_dim, keys] : {std::array<int64_t, 3>{1, 2, 1},
                                               {7, 6, 4},
                                               {64, 32, 2},
                                               {37, 50, 1},
                                               {131, 16, 2},
                                               {kLongestKept + 7, 5, 2}}) {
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

    dropping.window = length / 3 + 1;
    expect_same_function(drop, drop, inputs);
    dropping.positions = at::stack({at::arange(length) % (length / 2 + 1), at::arange(length) % 5});
    expect_same_function(drop, drop, inputs);
    EXPECT_EQ(causal_attention({features(12).slice(0, 0, 0)}, plain).size(0), 0);
  }
}

TEST_P(Kernels, RowsAreSummedInHalves) {
  for (int trial = 0; trial < 30; ++trial) {
    const int64_t leaves = awkward_size();
    const int64_t leaf_rows = 1 + awkward_size();
    const auto matrix = random({leaves * leaf_rows, awkward_size()});
    const auto exact = matrix.to(at::kDouble).sum(0);
    EXPECT_TRUE(near(sum_rows(matrix), exact, 1e-6) &&
                near(sum_rows(matrix, leaf_rows), exact, 1e-6));
    const auto halves = matrix.tensor_split(at::IntArrayRef{(leaves + 1) / 2 * leaf_rows});
    EXPECT_TRUE(sum_rows(matrix, leaf_rows)
                    .equal(sum_rows(halves[0], leaf_rows) + sum_rows(halves[1], leaf_rows)));
  }
}

TEST_P(Kernels, RowsAreAddedToTheirIdsInHalves) {
  for (int trial = 0; trial < 30; ++trial) {
    const int64_t leaves = awkward_size();
    const auto rows = random({leaves * 5, awkward_size()});
    const auto ids = (random({leaves * 5}).abs() * 3).to(at::kLong).clamp_max(6) - 1;
    const auto sums_of = [&](const at::Tensor& all, int64_t begin, int64_t end) {
      auto sums = all.new_zeros({6, all.size(1)});
      add_to_rows(sums, ids.slice(0, 5 * begin, 5 * end), all.slice(0, 5 * begin, 5 * end), 5);
      return sums;
    };
    const auto whole = sums_of(rows, 0, leaves);
    EXPECT_TRUE(near(whole, sums_of(rows.to(at::kDouble), 0, leaves)));
    const int64_t middle = (leaves + 1) / 2;
    EXPECT_TRUE(whole.equal(sums_of(rows, 0, middle) + sums_of(rows, middle, leaves)));
  }
}

TEST_P(Kernels, TheNormOnAGridIsTheSameInAnyOrder) {
  for (const double scale : {1e-42, 1.0, 1e30}) {
    const auto values = (random({20011}) * 2).exp() * scale;
    const double norm = norm_on_grid({values}, {});
    EXPECT_NEAR(norm / values.to(at::kDouble).norm().item<double>(), 1, 1e-12);
    EXPECT_EQ(norm_on_grid(values.flip(0).split(37), {}), norm);
  }
  EXPECT_EQ(norm_on_grid({at::zeros({3}), at::zeros({0})}, {}), 0);
  EXPECT_FALSE(std::isfinite(norm_on_grid({at::tensor({1.0F, NAN, 2.0F})}, {})));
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
