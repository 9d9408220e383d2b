#include "engine/comm/transfer.h"

#include <ATen/ATen.h>
#include <ATen/Dispatch.h>
#include <ATen/NumericUtils.h>
#include <ATen/OpMathType.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <span>

namespace rankwise {
namespace {

/// Elements combined at a time: few enough to stay in the first-level cache.
constexpr int64_t kBlock = 2048;

template <typename T, typename Combine>
void combine(const Transfer& transfer, int64_t begin, int64_t end, Combine both) {
  using Wide = at::opmath_type<T>;
  const auto data = [](const at::Tensor& tensor) { return static_cast<T*>(tensor.data_ptr()); };
  std::array<Wide, kBlock> total;
  for (int64_t at = begin; at < end; at += kBlock) {
    const int64_t count = std::min(kBlock, end - at);
    std::copy_n(data(transfer.sources[0]) + at, count, total.begin());
    for (size_t source = 1; source < transfer.sources.size(); ++source) {
      const T* term = data(transfer.sources[source]) + at;
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) total[i] = both(total[i], static_cast<Wide>(term[i]));
    }
    T* first = data(transfer.targets[0]) + at;
    std::copy_n(total.begin(), count, first);
    for (size_t target = 1; target < transfer.targets.size(); ++target) {
      std::copy_n(first, count, data(transfer.targets[target]) + at);
    }
  }
}

template <typename T>
void reduce(const Transfer& transfer, int64_t begin, int64_t end) {
  switch (transfer.reduction) {
    case Reduction::Sum:
      return combine<T>(transfer, begin, end, std::plus<>());
    case Reduction::Max:
      return combine<T>(transfer, begin, end,
                        [](auto a, auto b) { return b > a || at::_isnan(b) ? b : a; });
    case Reduction::Min:
      return combine<T>(transfer, begin, end,
                        [](auto a, auto b) { return b < a || at::_isnan(b) ? b : a; });
  }
}

/// Thread ranks share one stream, so this comes after all that they have queued, and before the
/// rest.
void run_on_device(const Transfer& transfer, int64_t begin, int64_t end) {
  const auto slice = [&](const at::Tensor& tensor) { return tensor.view(-1).slice(0, begin, end); };
  at::Tensor total = slice(transfer.sources[0]);
  for (const at::Tensor& source : std::span(transfer.sources).subspan(1)) {
    total = total.to(at::toOpMathType(total.scalar_type()));
    const auto term = slice(source).to(total.scalar_type());
    total = transfer.reduction == Reduction::Sum   ? total + term
            : transfer.reduction == Reduction::Max ? total.maximum(term)
                                                   : total.minimum(term);
  }
  for (const at::Tensor& target : transfer.targets) slice(target).copy_(total);
}

}  // namespace

void Transfer::run(int64_t begin, int64_t end) const {
  if (begin == end) return;
  if (!sources[0].is_cpu()) return run_on_device(*this, begin, end);
  if (sources.size() > 1) {
    AT_DISPATCH_ALL_TYPES_AND3(at::kHalf, at::kBFloat16, at::kBool, sources[0].scalar_type(),
                               "reduce", [&] { reduce<scalar_t>(*this, begin, end); });
    return;
  }
  const int64_t width = sources[0].element_size();
  const auto* from = static_cast<const std::byte*>(sources[0].const_data_ptr()) + begin * width;
  for (const auto& target : targets) {
    auto* to = static_cast<std::byte*>(target.data_ptr()) + begin * width;
    if (to != from) std::memcpy(to, from, (end - begin) * width);
  }
}

}  // namespace rankwise
