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

using Sources = std::span<const at::Tensor>;

Sources first_half(Sources sources) { return sources.first((sources.size() + 1) / 2); }
Sources second_half(Sources sources) { return sources.last(sources.size() / 2); }

template <typename T, typename Wide, typename Combine>
void combine_block(Sources sources, int64_t at, int64_t count, Wide* total, Combine both) {
  const auto data = [&](const at::Tensor& x) { return static_cast<const T*>(x.data_ptr()) + at; };
  const auto write = [&](const auto* first, const auto* second) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) {
      total[i] = both(static_cast<Wide>(first[i]), static_cast<Wide>(second[i]));
    }
  };
  if (sources.size() == 2) return write(data(sources[0]), data(sources[1]));
  combine_block<T>(first_half(sources), at, count, total, both);
  if (sources.size() == 3) return write(total, data(sources[2]));
  std::array<Wide, kBlock> rest;
  combine_block<T>(second_half(sources), at, count, rest.data(), both);
  write(total, rest.data());
}

template <typename T, typename Combine>
void combine(const Transfer& transfer, int64_t begin, int64_t end, Combine both) {
  std::array<at::opmath_type<T>, kBlock> total;
  for (int64_t at = begin; at < end; at += kBlock) {
    const int64_t count = std::min(kBlock, end - at);
    combine_block<T>(transfer.sources, at, count, total.data(), both);
    for (const at::Tensor& target : transfer.targets) {
      std::copy_n(total.begin(), count, static_cast<T*>(target.data_ptr()) + at);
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

at::Tensor combined_on_device(Sources sources, Reduction reduction, int64_t begin, int64_t end) {
  if (sources.size() == 1) return sources[0].view(-1).slice(0, begin, end);
  const auto of = [&](Sources half) {
    const auto total = combined_on_device(half, reduction, begin, end);
    return total.to(at::toOpMathType(total.scalar_type()));
  };
  const auto first = of(first_half(sources));
  const auto second = of(second_half(sources));
  return reduction == Reduction::Sum   ? first + second
         : reduction == Reduction::Max ? first.maximum(second)
                                       : first.minimum(second);
}

/// Thread ranks share one stream, so this comes after all that they have queued, and before the
/// rest.
void run_on_device(const Transfer& transfer, int64_t begin, int64_t end) {
  const auto total = combined_on_device(transfer.sources, transfer.reduction, begin, end);
  for (const at::Tensor& target : transfer.targets)
    target.view(-1).slice(0, begin, end).copy_(total);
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
