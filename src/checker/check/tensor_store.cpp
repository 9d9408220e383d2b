#include "checker/check/tensor_store.h"

#include <unistd.h>
#include <xxhash.h>
#include <algorithm>
#include <functional>
#include <span>
#include <vector>

#include "common/base/fail.h"
#include "common/files/mapped_file.h"
#include "common/files/output_file.h"
#include "common/numeric/convert.h"

namespace rankwise::check {
namespace {

void for_each_block(const TensorView& values,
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

}  // namespace

std::string digest_of(const TensorView& values) {
  XXH3_state_t state;
  XXH3_INITSTATE(&state);
  XXH3_128bits_reset(&state);
  const std::string form = fmt::format("{}{}", name_of(values.dtype), values.shape);
  XXH3_128bits_update(&state, form.data(), form.size());
  for_each_block(values, [&](int64_t /*offset*/, std::string_view bytes) {
    XXH3_128bits_update(&state, bytes.data(), bytes.size());
  });
  const auto digest = XXH3_128bits_digest(&state);
  return fmt::format("{:016x}{:016x}", digest.high64, digest.low64);
}

StoredTensor TensorStore::put(const TensorView& values) const {
  StoredTensor stored{digest_of(values), values.dtype, values.shape};
  const auto path = folder_ / stored.digest;
  if (values.numel() == 0 || std::filesystem::exists(path)) return stored;
  OutputFile file(folder_ / fmt::format("{}.{}", stored.digest, getpid()));
  for_each_block(values,
                 [&](int64_t offset, std::string_view bytes) { file.write_at(offset, bytes); });
  file.commit(Durability::Cached);
  std::filesystem::rename(file.path(), path);
  return stored;
}

TensorView TensorStore::get(const StoredTensor& tensor) const {
  const int64_t count = element_count(tensor.shape);
  if (count == 0) return TensorView::contiguous(nullptr, tensor.dtype, tensor.shape);
  const Bytes file =
      map_file(folder_ / tensor.digest).slice(0, count * size_of(tensor.dtype), "its tensor");
  TensorView values =
      TensorView::contiguous(file.data.data(), tensor.dtype, tensor.shape, file.owner);
  if (digest_of(values) != tensor.digest) fail("{} is damaged: run the check again", file.name);
  return values;
}

}  // namespace rankwise::check
