#include "engine/kernels/product.h"
#include "engine/parallel/matmul.h"

namespace rankwise {
namespace {

std::vector<Split> splits(const Mesh& mesh, const Side& from, const Side& to, const Matrix& m) {
  const int in = m.input_major ? 0 : 1;
  return {{from.features, in, m.in.unit, m.in.blocks},
          {to.features, 1 - in, m.out.unit, m.out.blocks},
          {mesh.weight, in}};
}

Tensors forward(const Route& route, const at::Tensor& x, const std::vector<Matrix>& matrices) {
  const auto input = gather_rows(*route.rank, *route.from, route.from_rows, x);
  Tensors outputs;
  for (const Matrix& m : matrices) {
    const auto weight = GatheredWeight(*route.rank, *m.weight).value();
    const auto right = m.input_major ? weight : weight.t();
    if (route.to->exchange.size == 1) {
      outputs.push_back(product(input, right, m.bias ? m.bias->value : at::Tensor()));
    } else {
      outputs.push_back(
          m.with_bias(sum_terms(*route.rank, *route.to, route.to_rows, product(input, right))));
    }
  }
  return outputs;
}

// Input and weights are gathered again, not kept, so that memory stays sharded between the passes.
at::Tensor backward(const Route& route, const at::Tensor& x, const std::vector<Matrix>& matrices,
                    const Tensors& gradients) {
  at::Tensor term;
  Tensors dys;
  for (size_t i = 0; i < matrices.size(); ++i) {
    const auto weight = GatheredWeight(*route.rank, *matrices[i].weight).value();
    dys.push_back(gather_rows(*route.rank, *route.to, route.to_rows, gradients[i]));
    add_product(term, dys[i], matrices[i].input_major ? weight.t() : weight);
  }
  route.rank->for_weights([=, &matrices] {
    const auto input = gather_rows(*route.rank, *route.from, route.from_rows, x);
    for (size_t i = 0; i < matrices.size(); ++i) {
      const bool input_major = matrices[i].input_major;
      GatheredWeight(*route.rank, *matrices[i].weight).accumulate([&](at::Tensor gradient) {
        add_product(gradient, (input_major ? input : dys[i]).t(), input_major ? dys[i] : input);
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
  const Group& group = rank.group(side.exchange);
  if (!rows.empty()) return group.reduce_scatter(term, rows);
  group.all_reduce(term);
  return term;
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
