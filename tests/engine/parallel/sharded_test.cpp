#include "rankwise/sharded.h"

#include <ATen/CPUGeneratorImpl.h>
#include <gtest/gtest.h>

#include "rankwise/launch.h"
#include "support/scratch.h"

namespace rankwise {
namespace {

using Tensors = std::vector<at::Tensor>;

void on_six_ranks(const std::function<void(const Group&)>& body) {
  launch(6, {}, [&](World& world) {
    body(world.everyone());
    return std::string();
  });
}

/// Sizes of 4, 5 and 7 over six ranks leave shards uneven or empty.
std::vector<Placement> placements() {
  return {{}, by_rows(6), by_columns(6), by_blocks(2, 3), by_blocks(3, 2), by_rows(2)};
}

/// Whether both functions give the same result, and the same gradients for inputs of `shapes`.
bool agree(const std::vector<Shape>& shapes,
           const std::function<at::Tensor(const Tensors&)>& sharded,
           const std::function<at::Tensor(const Tensors&)>& serial) {
  const auto results_of = [&](const auto& function) {
    const auto generator = at::detail::createCPUGenerator(6);
    Tensors inputs;
    for (const Shape& shape : shapes) {
      inputs.push_back(at::randn(shape, generator, at::kDouble).requires_grad_());
    }
    const at::Tensor output = function(inputs);
    output.backward(at::randn(output.sizes(), generator, at::kDouble));
    Tensors results{output.detach().flatten()};
    for (const auto& input : inputs) results.push_back(input.grad().flatten());
    return at::cat(results);
  };
  return at::allclose(results_of(sharded), results_of(serial), 0, 1e-13);
}

TEST(Sharded, ARankHoldsItsOwnBlock) {
  on_six_ranks([](const Group& group) {
    const auto whole = at::arange(35).view({5, 7});
    const auto block =
        whole.tensor_split(2, 0)[group.rank() / 3].tensor_split(3, 1)[group.rank() % 3];
    EXPECT_TRUE(distribute(whole, by_blocks(2, 3), group).local.equal(block));
    EXPECT_EQ(distribute(whole, by_rows(6), group).local.size(0), group.rank() < 5 ? 1 : 0);
  });
}

TEST(Sharded, AnyPlacementTurnsIntoAnyOtherDifferentiably) {
  on_six_ranks([](const Group& group) {
    for (const Placement& from : placements()) {
      for (const Placement& to : placements()) {
        const auto sharded = [&](const Tensors& in) {
          Sharded moved = redistribute(distribute(in[0], from, group), to);
          moved.local = moved.local.sin();
          return gather(moved);
        };
        EXPECT_TRUE(agree({{5, 7}}, sharded, [](const Tensors& in) { return in[0].sin(); }));
      }
    }
  });
}

TEST(Sharded, LinearAddmmAndEmbeddingGiveTheSerialResultsAndGradients) {
  on_six_ranks([](const Group& g) {
    const auto ids = at::tensor({4, 0, 0, 2, 3, 4}).view({2, 3});
    for (const Placement& w : placements()) {
      for (const Placement& x : placements()) {
        EXPECT_TRUE(agree(
            {{4, 7}, {5, 7}, {5}},
            [&](const Tensors& in) {
              return gather(linear(distribute(in[0], x, g), distribute(in[1], w, g),
                                   distribute(in[2], by_rows(6), g)));
            },
            [](const Tensors& in) { return at::linear(in[0], in[1], in[2]); }));
      }
      for (const Shape& bias : {Shape{5}, Shape{4, 5}, Shape{4, 1}}) {
        EXPECT_TRUE(agree(
            {bias, {4, 7}, {7, 5}},
            [&](const Tensors& in) {
              return gather(addmm(distribute(in[0], {}, g), distribute(in[1], {}, g),
                                  distribute(in[2], w, g), 0.5, 3));
            },
            [](const Tensors& in) { return at::addmm(in[0], in[1], in[2], 0.5, 3); }));
      }
      EXPECT_TRUE(agree(
          {{5, 4}},
          [&](const Tensors& in) { return gather(embedding(ids, distribute(in[0], w, g))); },
          [&](const Tensors& in) { return at::embedding(in[0], ids); }));
    }
  });
}

TEST(Sharded, RefusesWhatDoesNotFit) {
  const Group alone;
  const auto matrix = distribute(at::ones({2, 3}), {}, alone);
  EXPECT_CONTAINS(error_of([&] { redistribute(matrix, by_rows(2)); }),
                  "does not fit in a group of 1");
  EXPECT_CONTAINS(error_of([&] { addmm(matrix, matrix, matrix); }), "last dimension must be 2");
  EXPECT_CONTAINS(error_of([&] { embedding(at::tensor({2}), matrix); }), "table of 2 rows");
}

}  // namespace
}  // namespace rankwise
