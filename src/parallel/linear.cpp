#include "parallel/linear.h"

#include "base/fail.h"
#include "base/text.h"
#include "kernels/differentiable.h"
#include "kernels/precision.h"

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
    weights_->matrices.push_back(matrix);
    if (!options.bias) continue;
    const Split features{to.features, 0, out.unit, out.blocks};
    weights_->biases.push_back(builder.declare(name + ".bias", {out.size}, {features}, to, {}));
  }
}

Tensors Linear::operator()(const at::Tensor& x, const Microbatch& microbatch) const {
  return (*this)(x, microbatch.state().rank, microbatch.state().row_counts());
}

Tensors Linear::operator()(const at::Tensor& x, Rank& rank, const RowCounts& rows) const {
  if (x.dim() != 2) {
    fail("{} got an input of shape {}. It takes a matrix of tokens by features: flatten the input.",
         printable(matrix().weight->name), x.sizes().vec());
  }
  const Mesh& mesh = rank.mesh();
  const Route route = direction_ == Direction::Expand
                          ? Route{&rank, &mesh.stream, &mesh.inner, rows.stream, rows.inner}
                          : Route{&rank, &mesh.inner, &mesh.stream, rows.inner, rows.stream};
  const Matmul* matmul = &matmul_of(mesh);
  // Gradients go straight to their buckets; the weight is an input only so that backward runs.
  return differentiable({x, matrix().weight->value}, [&] {
    Tensors outputs = matmul->forward(route, x, weights_->matrices);
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (!weights_->biases.empty()) outputs[i].add_(weights_->biases[i]->value);
      outputs[i] = outputs[i].to(x.scalar_type());
    }
    return Differentiated{
        outputs, [=, weights = weights_](const Tensors& gradients) {
          for (size_t i = 0; i < weights->biases.size(); ++i) {
            weights->biases[i]->gradient.add_(widened(gradients[i]).sum(0));
          }
          return Tensors{
              matmul->backward(route, x, weights->matrices, gradients).to(x.scalar_type())};
        }};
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
