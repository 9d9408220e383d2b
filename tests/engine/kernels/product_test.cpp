// Our matrix product, which naming the leaves selects on any CPU, against torch's in fp64.
#include "engine/kernels/product.h"

#include <ATen/Parallel.h>

#include "common/sharding/shares.h"
#include "engine/kernels/on_targets.h"
#include "support/scratch.h"

namespace rankwise {
namespace {

/// The same values as they are, transposed in memory, within a wider matrix, or with gaps.
at::Tensor laid_out(const at::Tensor& x, int64_t way) {
  if (way == 0) return x.clone();
  if (way == 1) return x.t().clone(at::MemoryFormat::Contiguous).t();
  const auto wider = x.new_full({x.size(0), 2 * x.size(1) + 1}, NAN);
  return (way == 2 ? wider.narrow(1, 1, x.size(1)) : wider.slice(1, 1, std::nullopt, 2)).copy_(x);
}

at::Tensor exact(const Factors& f) { return f.a.to(at::kDouble).mm(f.b.to(at::kDouble)); }

/// Rounding is relative to the terms, not to a sum in which they cancel.
bool is_product(const at::Tensor& value, const Factors& f, const at::Tensor& added) {
  const auto allowed = 1e-6 * (exact({f.a.abs(), f.b.abs()}) + added.abs());
  return value.sizes() == allowed.sizes() &&
         ((value - exact(f) - added).abs() <= allowed).all().item<bool>();
}

TEST_P(Kernels, ProductsOfAnyShapeAndStrides) {
  for (int trial = 0; trial < 300; ++trial) {
    const auto type = std::array{at::kFloat, at::kBFloat16, at::kHalf}[trial % 3];
    // Now and then, one side is longer than a block or a slab.
    const auto side = [&](int which) {
      return trial % 25 == which ? 1100 + below(9) : awkward_size();
    };
    const int64_t rows = side(0), inner = side(1), columns = side(2);
    const Factors factors{laid_out(random({rows, inner}).to(type), below(4)),
                          laid_out(random({inner, columns}).to(type), below(4))};
    const int64_t leaves = 1 + below(9);
    SCOPED_TRACE(testing::Message() << type << rows << 'x' << inner << 'x' << columns);

    const auto bias = random({columns}).to(type);
    const auto result = product({factors}, {leaves, bias});
    EXPECT_TRUE(is_product(result, factors, bias));
    EXPECT_TRUE(product({factors}, {leaves, bias, nullptr, true}).to(type).equal(result.to(type)));
    PackedFactors packed;
    for (int turn = 0; turn < 2; ++turn) {
      EXPECT_TRUE(product({factors}, {leaves, bias, &packed}).equal(result));
    }

    const auto before = random({rows, columns});
    auto sum = laid_out(before, below(4));
    add_product(sum, factors, leaves);
    EXPECT_TRUE(sum.equal(before + product({factors}, {leaves})));
  }
}

TEST_P(Kernels, AProductIsTheSumOfItsHalves) {
  for (int trial = 0; trial < 60; ++trial) {
    const auto type = trial % 2 == 0 ? at::kFloat : at::kBFloat16;
    std::vector<Factors> whole;
    std::array<std::vector<Factors>, 2> halves;
    for (int64_t term = 0, count = 1 + below(3); term < count; ++term) {
      const int64_t unit = 1 + below(9);
      const int64_t length = unit * awkward_size();
      const int blocks = 1 + static_cast<int>(below(3));
      const auto a = random({13, blocks, length}).to(type);
      const auto b = random({blocks, length, 35}).to(type);
      whole.push_back({a.flatten(1), b.flatten(0, 1), unit, blocks});
      for (const int half : {0, 1}) {
        const Range own = halved_share(length, 2, half, unit);
        halves[half].push_back({a.slice(2, own.begin, own.end).flatten(1),
                                b.slice(1, own.begin, own.end).flatten(0, 1), unit, blocks});
      }
    }
    const int64_t leaves = 2 + below(7);
    const auto result = product(whole, {leaves});
    EXPECT_TRUE(
        result.equal(product(halves[0], {(leaves + 1) / 2}) + product(halves[1], {leaves / 2})));
    auto expected = at::zeros({13, 35}, at::kDouble);
    for (const Factors& term : whole) expected += exact(term);
    EXPECT_TRUE(near(result, expected));
  }
}

TEST_P(Kernels, AProductsBitsDependOnNeitherThreadsNorNeighbours) {
  const auto a = random({150, 300});
  const auto b = random({300, 170});
  const int threads = at::get_num_threads();
  at::set_num_threads(3);
  const auto whole = product({{a, b}}, {4});
  at::set_num_threads(threads);
  EXPECT_TRUE(product({{a.slice(0, 5, 8), b.slice(1, 99, 101)}}, {4})
                  .equal(whole.slice(0, 5, 8).slice(1, 99, 101)));
  EXPECT_TRUE(product({{b.t(), a.t()}}, {4}).t().equal(whole));
}

TEST(Product, PacksAgainWhatHasChanged) {
  const Factors factors{at::ones({2, 3}), at::ones({3, 2})};
  PackedFactors packed;
  product({factors}, {.leaves = 1, .packed = &packed});
  factors.b.mul_(2);
  EXPECT_TRUE(product({factors}, {.leaves = 1, .packed = &packed}).equal(at::full({2, 2}, 6.0)));
}

TEST(Product, RefusesShapesThatDoNotMeet) {
  EXPECT_CONTAINS(error_of([] { product({{at::ones({2, 3}), at::ones({4, 2})}}, {1}); }),
                  "[2, 3] and [4, 2]");
}

}  // namespace
}  // namespace rankwise
