#pragma once

#include <ATen/ATen.h>

#include <memory>

#include "checker/assertions/values.h"

namespace rankwise::test {

/// Keeps `tensor` alive, or its copy if that is sparse or on another device.
inline Values values_of(const at::Tensor& tensor) {
  auto host = std::make_shared<at::Tensor>(tensor.detach());
  if (host->layout() != at::kStrided) *host = host->to_dense();
  if (host->_is_zerotensor()) *host = at::zeros(host->sizes(), host->options());
  const bool is_stored = host->has_storage() && host->storage().data() != nullptr;
  if (is_stored) *host = host->resolve_conj().resolve_neg().cpu();
  Values values(is_stored ? host->const_data_ptr() : nullptr,
                c10::getDtypeNames(host->scalar_type()).first, host->sizes().vec(),
                host->strides().vec());
  values.view.owner = host;
  return values;
}

}  // namespace rankwise::test
