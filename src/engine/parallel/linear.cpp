#include "engine/parallel/linear.h"

#include "common/base/fail.h"
#include "common/base/text.h"
#include "engine/kernels/differentiable.h"

namespace rankwise {
namespace {

Operation as_operation(Linear linear) {
  return [linear = std::move(linear)](const at::Tensor& x, const Microbatch& microbatch) {
    return linear(x, microbatch)[0];
  };
}

}  // namespace

Linear::Linear(Builder& builder, Direction direction, Features in,
               const std::vector<Output>& outputs, const LinearOptions& options)
    : direction_(direction) {
  const Mesh& mesh = builder.mesh();
  const Side& from = direction == Direction::Expand ? mesh.stream : mesh.inner;
  const Side& to = direction == Direction::Expand ? mesh.inner : mesh.stream;
  for (const auto& [name, out] : outputs) {
    Matrix matrix{.in = in, .out = out, .input_major = options.input_major};
    matrix.weight = builder.declare(
        name + ".weight", options.input_major ? Shape{in.size, out.size} : Shape{out.size, in.size},
        matmul_of(mesh).splits(mesh, from, to, matrix), to, {.std = options.init_std});
    const Split features{to.features, 0, out.unit, out.blocks};
    if (options.bias) matrix.bias = builder.declare(name + ".bias", {out.size}, {features}, to, {});
    matrices_->push_back(matrix);
  }
}

Tensors Linear::operator()(const at::Tensor& x, const Microbatch& microbatch) const {
  const MicrobatchState& state = microbatch.state();
  const Side& from = direction_ == Direction::Expand ? state.mesh().stream : state.mesh().inner;
  if (x.dim() == 2) state.begin_use(matrix().weight, from, x.size(0));
  return (*this)(x, state.rank, state.row_counts());
}

Tensors Linear::operator()(const at::Tensor& x, Rank& rank, const RowCounts& rows) const {
  if (x.dim() != 2) {
    fail("{} got an input of shape {}. It takes a matrix of tokens by features: flatten the input.",
         printable(matrix().weight->name), x.sizes().vec());
  }
  const Mesh& mesh = rank.mesh();
  const Route route =
      direction_ == Direction::Expand
          ? Route{&rank, &mesh.stream, &mesh.inner, rows.stream, rows.inner, rows.leaf_rows}
          : Route{&rank, &mesh.inner, &mesh.stream, rows.inner, rows.stream, rows.leaf_rows};
  const Matmul* matmul = &matmul_of(mesh);
  Backward backward = [=, matrices = matrices_](const Tensors& gradients) {
    for (size_t i = 0; i < gradients.size(); ++i) {
      const ParameterPtr& bias = (*matrices)[i].bias;
      if (!bias) continue;
      const auto dy = rows_to_sum(*route.rank, *route.to, route.to_rows, gradients[i]);
      add_to_gradient(*route.rank, bias, sum_rows(dy, route.leaf_rows));
    }
    return Tensors{matmul->backward(route, x, *matrices, gradients).to(x.scalar_type())};
  };
  // Gradients go straight to their buckets; the weight is an input only so that backward runs.
  return differentiable({x, matrix().weight->value}, [&] {
    Tensors outputs = matmul->forward(route, x, *matrices_);
    for (at::Tensor& output : outputs) output = output.to(x.scalar_type());
    return Differentiated{outputs, std::move(backward)};
  });
}

Operation expand(Builder& builder, const std::string& name, int64_t width, Features inner,
                 const LinearOptions& options) {
  return as_operation({builder, Linear::Direction::Expand, {width}, {{name, inner}}, options});
}

Operation contract(Builder& builder, const std::string& name, Features inner, int64_t width,
                   const LinearOptions& options) {
  return as_operation({builder, Linear::Direction::Contract, inner, {{name, {width}}}, options});
}

}  // namespace rankwise
