#include "checker/check/tensor_store.h"

#include <unistd.h>

#include "common/base/fail.h"
#include "common/files/mapped_file.h"
#include "common/files/output_file.h"
#include "common/numeric/digest.h"

namespace rankwise::check {

StoredTensor TensorStore::put(const TensorView& values) const {
  StoredTensor stored{digest_of(values), values.dtype, values.shape};
  const auto path = folder_ / stored.digest;
  if (values.numel() == 0 || std::filesystem::exists(path)) return stored;
  OutputFile file(folder_ / fmt::format("{}.{}", stored.digest, getpid()));
  for_each_run(values,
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
