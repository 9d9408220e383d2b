#pragma once

#include <string>
#include <utility>
#include <vector>

#include "rankwise/layers.h"

namespace rankwise {

/// An operation whose output `verify` sees under the name of its module in transformers.
struct Named {
  std::string name;
  Operation operation;

  at::Tensor operator()(const at::Tensor& x, const Microbatch& microbatch) const {
    auto output = operation(x, microbatch);
    microbatch.record(name, output);
    return output;
  }
};

/// The pre-norm transformer block that all architectures share.
struct Block {
  std::string name;
  Named attention_norm, attention, mlp_norm, mlp;

  Tensors operator()(const Tensors& inputs, const Microbatch& microbatch) const {
    auto x = inputs[0];
    x = x + attention(attention_norm(x, microbatch), microbatch);
    x = x + mlp(mlp_norm(x, microbatch), microbatch);
    microbatch.record(name, x);
    return {x};
  }
};

}  // namespace rankwise
