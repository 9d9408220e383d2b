#include "engine/kernels/product.h"

#include "engine/kernels/precision.h"
#include "engine/kernels/simd.h"

namespace rankwise {

at::Tensor product(const at::Tensor& a, const at::Tensor& b) {
  return at::mm(for_matmul(a), for_matmul(b));
}

at::Tensor product(const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias) {
  return bias.defined() ? at::addmm(for_matmul(bias), for_matmul(a), for_matmul(b)) : product(a, b);
}

void add_rows(const at::Tensor& sums, const at::Tensor& matrix) {
  const auto rows = widened(matrix).contiguous();
  if (takes_fused_path(rows)) {
    simd::add_rows(rows.data_ptr<float>(), sums.data_ptr<float>(), rows.size(0), rows.size(1));
  } else {
    sums.add_(rows.sum(0));
  }
}

void add_to_rows(const at::Tensor& sums, const at::Tensor& ids, const at::Tensor& rows) {
  // Each of these adds atomically, and so in any order, on the other's kind of device.
  if (sums.is_cpu()) {
    sums.index_add_(0, ids, rows);
  } else {
    sums.index_put_({ids}, rows, /*accumulate=*/true);
  }
}

void add_product(at::Tensor& sum, const at::Tensor& a, const at::Tensor& b) {
  if (!sum.defined()) {
    sum = product(a, b);
  } else if (sum.is_cpu() || sum.scalar_type() == a.scalar_type()) {
    sum.addmm_(for_matmul(a), for_matmul(b));
  } else {
    sum.add_(product(a, b));
  }
}

}  // namespace rankwise
