#include "engine/kernels/product.h"
#include "engine/layout/layer_actions.h"
#include "engine/parallel/matmul.h"

namespace rankwise {
namespace {

std::vector<Split> splits(const Mesh& mesh, const Side& from, const Side& to, const Matrix& m) {
  const int in = m.input_major ? 0 : 1;
  return {{from.features, in, m.in.unit, m.in.blocks},
          {to.features, 1 - in, m.out.unit, m.out.blocks},
          {mesh.weight, in}};
}

PackedFactors* packed(const Route& route, const Matrix& m, bool for_backward, int64_t rows) {
  if (!keeps_weights_packed(route.rank->mesh(), rows)) return nullptr;
  return &route.rank->packed_weights[{&m, for_backward}];
}

Tensors forward(const Route& route, const at::Tensor& x, const std::vector<Matrix>& matrices) {
  const auto input = gather_rows(*route.rank, *route.from, route.from_rows, x);
  const bool is_whole = route.to->exchange.size == 1;
  Tensors outputs;
  for (const Matrix& m : matrices) {
    const auto weight = GatheredWeight(*route.rank, *m.weight).value();
    const auto y = product({{input, m.input_major ? weight : weight.t(), m.in.unit, m.in.blocks}},
                           {.leaves = route.from->leaves,
                            .bias = is_whole && m.bias ? m.bias->value : at::Tensor(),
                            .packed = packed(route, m, false, input.size(0)),
                            .may_round = is_whole});
    outputs.push_back(is_whole ? y
                               : m.with_bias(sum_terms(*route.rank, *route.to, route.to_rows, y)));
  }
  return outputs;
}

// Input and weights are gathered again, not kept, so that memory stays sharded between the passes.
at::Tensor backward(const Route& route, const at::Tensor& x, const std::vector<Matrix>& matrices,
                    const Tensors& gradients) {
  std::vector<Factors> terms;
  Tensors dys;
  for (const Matrix& m : matrices) {
    const auto weight = GatheredWeight(*route.rank, *m.weight).value();
    dys.push_back(gather_rows(*route.rank, *route.to, route.to_rows, gradients[dys.size()]));
    terms.push_back({dys.back(), m.input_major ? weight.t() : weight, m.out.unit, m.out.blocks});
  }
  const int64_t rows = dys[0].size(0);
  const auto term = product(terms, {.leaves = route.to->leaves,
                                    .packed = packed(route, matrices[0], true, rows),
                                    .may_round = route.from->exchange.size == 1});
  route.rank->for_weights([=, &matrices] {
    const auto input = gather_rows(*route.rank, *route.from, route.from_rows, x);
    const int64_t unit = route.leaf_rows.value_or(1);
    for (size_t i = 0; i < matrices.size(); ++i) {
      const bool input_major = matrices[i].input_major;
      GatheredWeight(*route.rank, *matrices[i].weight).accumulate([&](at::Tensor gradient) {
        add_product(gradient,
                    {(input_major ? input : dys[i]).t(), input_major ? dys[i] : input, unit},
                    route.leaf_rows ? rows / unit : Leaves());
      });
    }
  });
  return sum_terms(*route.rank, *route.from, route.from_rows, term);
}

}  // namespace

const Matmul kGatherMatmul{splits, forward, backward};

at::Tensor gather_rows(Rank& rank, const Side& side, const Shape& rows, const at::Tensor& x) {
  return rows.empty() ? x : rank.group(side.exchange).all_gather(x, rows);
}

at::Tensor sum_terms(Rank& rank, const Side& side, const Shape& rows, const at::Tensor& term) {
  if (!rows.empty()) return rank.group(side.exchange).reduce_scatter(term, rows);
  rank.sum(side.exchange, term);
  return term;
}

bool keeps_weights_packed(const Mesh& mesh, int64_t rows) {
  // Past this, packing is a few percent of a product, and not worth two more copies of the weights.
  constexpr int64_t kMostRows = 512;
  return mesh.layout.microbatch_count() > 1 && rows <= kMostRows && mesh.weight.size == 1 &&
         !mesh.uses_summa() && zero_stage(mesh.layout) < 3;
}

GatheredWeight::GatheredWeight(Rank& rank, const Parameter& parameter)
    : parameter_(parameter), group_(rank.group(rank.mesh().weight)) {
  if (group_.size() == 1) return;
  dim_ = parameter.placement.splits.back().dim;
  for (const int peer : group_.members()) {
    lengths_.push_back(parameter.local_shape(peer)[dim_]);
  }
}

at::Tensor GatheredWeight::value() const {
  if (group_.size() == 1) return parameter_.value;
  return group_.all_gather(parameter_.value.transpose(0, dim_), lengths_).transpose(0, dim_);
}

void GatheredWeight::accumulate(const std::function<void(const at::Tensor&)>& add) const {
  if (group_.size() == 1) return add(parameter_.gradient);
  const auto own = parameter_.gradient.transpose(0, dim_);
  const auto term = own.new_zeros({std::reduce(lengths_.begin(), lengths_.end()), own.size(1)});
  add(term.transpose(0, dim_));
  own.add_(group_.reduce_scatter(term, lengths_));
}

}  // namespace rankwise
