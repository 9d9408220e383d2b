#include "common/numeric/convert.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "common/base/fail.h"
#include "common/numeric/simd.h"
#include "common/numeric/walk.h"

namespace rankwise {
namespace {

void require_elements(const TensorView& view, int64_t first, int64_t count) {
  if (first < 0 || count > view.numel() - first) {
    fail("cannot read {} elements from position {} of a tensor of shape {}", count, first,
         view.shape);
  }
}

}  // namespace

void to_doubles(const TensorView& view, std::span<double> out, int64_t first) {
  require_elements(view, first, std::ssize(out));
  const Walk walk(view);
  BlockBuffer buffer;
  for (int64_t done = 0; done < std::ssize(out); done += kBlock) {
    const int64_t count = std::min(kBlock, std::ssize(out) - done);
    simd::widen(walk.adjacent(first + done, count, buffer), view.dtype, count, &out[done]);
  }
}

std::vector<double> to_doubles(const TensorView& view) {
  std::vector<double> values(view.numel());
  to_doubles(view, values);
  return values;
}

void to_bytes(const TensorView& view, std::span<std::byte> out, int64_t first) {
  const auto count = static_cast<int64_t>(out.size() / size_of(view.dtype));
  require_elements(view, first, count);
  Walk(view).copy(first, count, out.data());
}

TensorView view_of_doubles(std::vector<double> values, Shape shape) {
  const auto owner = std::make_shared<std::vector<double>>(std::move(values));
  return TensorView::contiguous(owner->data(), DType::Float64, std::move(shape), owner);
}

TensorView scaled(const TensorView& view, double factor) {
  if (factor == 1) return view;
  std::vector<double> values = to_doubles(view);
  for (double& value : values) value *= factor;
  return view_of_doubles(std::move(values), view.shape);
}

TensorView difference(const TensorView& a, const TensorView& b) {
  std::vector<double> values = to_doubles(a);
  std::ranges::transform(values, to_doubles(b), values.begin(), std::minus());
  return view_of_doubles(std::move(values), a.shape);
}

}  // namespace rankwise
