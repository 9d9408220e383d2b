#include "common/numeric/digest.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <xxhash.h>

#include <algorithm>
#include <span>
#include <vector>

#include "common/numeric/convert.h"

namespace rankwise {

void for_each_run(const TensorView& values,
                  const std::function<void(int64_t offset, std::string_view)>& visit) {
  constexpr int64_t kBlock = 1 << 16;
  const auto width = static_cast<int64_t>(size_of(values.dtype));
  if (values.is_contiguous()) {
    return visit(0, {reinterpret_cast<const char*>(values.data),
                     static_cast<size_t>(values.numel() * width)});
  }
  std::vector<std::byte> block(std::min(kBlock, values.numel()) * width);
  for (int64_t first = 0; first < values.numel(); first += kBlock) {
    const auto bytes = std::span(block).first(std::min(kBlock, values.numel() - first) * width);
    to_bytes(values, bytes, first);
    visit(first * width, {reinterpret_cast<const char*>(bytes.data()), bytes.size()});
  }
}

std::string digest_of(const TensorView& values) {
  XXH3_state_t state;
  XXH3_INITSTATE(&state);
  XXH3_128bits_reset(&state);
  const std::string form = fmt::format("{}{}", name_of(values.dtype), values.shape);
  XXH3_128bits_update(&state, form.data(), form.size());
  for_each_run(values, [&](int64_t /*offset*/, std::string_view bytes) {
    XXH3_128bits_update(&state, bytes.data(), bytes.size());
  });
  const auto digest = XXH3_128bits_digest(&state);
  return fmt::format("{:016x}{:016x}", digest.high64, digest.low64);
}

}  // namespace rankwise
