#include "kernels/product.h"

#include "kernels/precision.h"

namespace rankwise {

at::Tensor product(const at::Tensor& a, const at::Tensor& b) {
  return at::mm(for_matmul(a), for_matmul(b));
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
