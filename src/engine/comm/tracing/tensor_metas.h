#pragma once

#include <ATen/core/Tensor.h>

#include "checker/trace/arguments.h"

namespace rankwise {

inline collective_log::TensorMetas metas_of(at::TensorList tensors) {
  collective_log::TensorMetas metas;
  metas.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) {
    metas.push_back(
        {std::string(c10::getDtypeNames(tensor.scalar_type()).first), tensor.sizes().vec()});
  }
  return metas;
}

}  // namespace rankwise
