#include "engine/kernels/product.h"

#include <ATen/Parallel.h>

#include <algorithm>

#include "common/base/fail.h"
#include "engine/kernels/elements.h"
#include "engine/kernels/precision.h"
#include "engine/kernels/simd/gemm.h"

namespace rankwise {
namespace {

/// The fewest multiplications that are worth a thread.
constexpr int64_t kProductGrain = 1 << 20;

/// docs/figures.md has the race. Torch's library has no bf16 product with an fp32 result, and
/// leaves AVX-512 unused unless the CPU is Intel's.
bool ours_is_faster(at::ScalarType type) {
  const simd::GemmFeatures features = simd::gemm_features();
  if (type == at::kDouble) return false;
  if (type == at::kBFloat16 && features.has_bf16) return true;
#ifdef __x86_64__
  return features.lanes >= 8 && !__builtin_cpu_is("intel");
#else
  return false;
#endif
}

bool is_ours(const Factors& factors, Leaves leaves) {
  return takes_fused_path(factors.a) && takes_fused_path(factors.b) &&
         (leaves || ours_is_faster(factors.a.scalar_type()));
}

bool has_dense(const at::Tensor& matrix, int dim) {
  return matrix.stride(dim) == 1 || matrix.size(dim) < 2;
}

/// A product as our kernel takes it, with the copies that this needs.
class Operands {
 public:
  Operands(const std::vector<Factors>& terms, Leaves leaves)
      : gemm_{.rows = terms[0].a.size(0),
              .columns = terms[0].b.size(1),
              .leaves = leaves.value_or(1),
              .is_bf16 = std::ranges::all_of(terms, [](const Factors& term) {
                return term.a.dtype() == at::kBFloat16 && term.b.dtype() == at::kBFloat16;
              })} {
    int64_t work = 0;
    for (const auto& [a, b, unit, blocks] : terms) {
      if (a.sizes() != at::IntArrayRef{gemm_.rows, b.size(0)} || b.size(1) != gemm_.columns) {
        fail("cannot multiply shapes {} and {}. Give a layer as many features as it was made for.",
             a.sizes().vec(), b.sizes().vec());
      }
      // The kernel reads all left factors in one way.
      const simd::Lines left = lines_of(terms.size() > 1 ? a.contiguous() : a, 1);
      gemm_.terms.push_back(
          {left, lines_of(b, 0), a.size(1), leaves ? unit : 1, leaves ? blocks : 1});
      work += a.numel() * gemm_.columns;
    }
    gemm_.threads =
        static_cast<int>(std::clamp<int64_t>(work / kProductGrain, 1, at::get_num_threads()));
  }

  void add_bias(const at::Tensor& bias) {
    gemm_.bias = held_.emplace_back(widened(bias).contiguous()).const_data_ptr<float>();
  }

  void keep_packed(PackedFactors& packed, const std::vector<Factors>& terms) {
    std::vector<int64_t> versions(terms.size());
    std::ranges::transform(terms, versions.begin(), [](auto& term) { return term.b._version(); });
    if (versions != packed.versions) {
      packed = {at::empty({simd::packed_size(gemm_)}), versions};
      simd::pack_right(gemm_, packed.values.data_ptr<float>());
    }
    gemm_.packed_right = packed.values.const_data_ptr<float>();
  }

  void multiply(const at::Tensor& result, bool accumulates) {
    gemm_.result = elements_of(result);
    gemm_.result_stride = result.stride(0);
    gemm_.accumulates = accumulates;
    simd::multiply(gemm_);
  }

 private:
  simd::Lines lines_of(const at::Tensor& factor, int inner) {
    const int outer = 1 - inner;
    at::Tensor& x = held_.emplace_back(gemm_.is_bf16 ? factor : widened(factor));
    if (!has_dense(x, 0) && !has_dense(x, 1)) x = x.contiguous();
    if (has_dense(x, inner)) return {x.const_data_ptr(), x.stride(outer), 1};
    return {x.const_data_ptr(), 1, x.stride(inner)};
  }

  simd::Gemm gemm_;
  std::vector<at::Tensor> held_;
};

}  // namespace

at::Tensor product(const std::vector<Factors>& terms, const ProductOptions& options) {
  const Factors& first = terms[0];
  if (!is_ours(first, options.leaves)) {
    const auto a = for_matmul(first.a);
    const auto b = for_matmul(first.b);
    auto sum = options.bias.defined() ? at::addmm(for_matmul(options.bias), a, b) : at::mm(a, b);
    for (size_t i = 1; i < terms.size(); ++i) add_product(sum, terms[i]);
    return sum;
  }
  Operands operands(terms, options.leaves);
  if (options.bias.defined()) operands.add_bias(options.bias);
  if (options.packed != nullptr) operands.keep_packed(*options.packed, terms);
  auto result = at::empty({first.a.size(0), first.b.size(1)},
                          options.may_round ? kernel_type(first.a.scalar_type()) : at::kFloat);
  operands.multiply(result, false);
  return result;
}

void add_product(at::Tensor& sum, const Factors& factors, Leaves leaves) {
  const auto& [a, b, unit, blocks] = factors;
  if (!sum.defined()) {
    sum = product({factors}, {leaves});
  } else if (is_ours(factors, leaves) && has_dense(sum, 1)) {
    Operands({factors}, leaves).multiply(sum, true);
  } else if (is_ours(factors, leaves) && has_dense(sum, 0)) {
    Operands({{b.t(), a.t(), unit, blocks}}, leaves).multiply(sum.t(), true);
  } else if (!leaves && (sum.is_cpu() || sum.scalar_type() == a.scalar_type())) {
    sum.addmm_(for_matmul(a), for_matmul(b));
  } else {
    sum.add_(product({factors}, {leaves}));
  }
}

int64_t packed_element_bytes(at::ScalarType type) {
  if (!ours_is_faster(type)) return 0;
  return type == at::kBFloat16 && simd::gemm_features().has_bf16 ? 2 : 4;
}

std::string_view arithmetic_of(at::ScalarType type) {
  const simd::GemmFeatures features = simd::gemm_features();
  if (type == at::kBFloat16 && features.has_amx) return "AMX";
  if (type == at::kBFloat16 && features.has_bf16) return "bf16 dot products";
  return features.has_fma ? "fused multiply-adds" : "unfused multiply-adds";
}

}  // namespace rankwise
