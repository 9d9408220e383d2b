#include "common/weights/weight_file.h"

#include <array>
#include <utility>

#include "common/base/fail.h"
#include "common/weights/safetensors.h"
#include "common/weights/torch_save.h"

namespace rankwise {
namespace {

constexpr std::array<std::pair<std::string_view, std::string_view>, 7> kForeignMagic = {{
    {"GGUF", "a GGUF model"},
    {"\x89HDF", "an HDF5 file"},
    {"\x93NUMPY", "a NumPy array"},
    {"\x1f\x8b\x08", "compressed with gzip"},
    {"\x28\xb5\x2f\xfd", "compressed with zstd"},
    {"\xfd\x37zXZ", "compressed with xz"},
    {"{", "JSON"},
}};

Contents contents_of(Safetensors file) {
  Contents contents{.drops_ties = true};
  for (auto& [name, view] : file.tensors) contents.entries[name] = tensor_entry(std::move(view));
  for (const auto& [name, dtype] : file.unsupported) {
    const auto bytes = file.packed.find(name);
    contents.entries[name] =
        bytes == file.packed.end()
            ? Stored(Opaque{"a tensor of the packed dtype " + dtype})
            : Packed{dtype == "F4" ? "float4_e2m1fn_x2" : dtype, tensor_entry(bytes->second)};
  }
  return contents;
}

}  // namespace

Contents parse_weight_file(const Bytes& file) {
  if (!looks_like_safetensors(file.data)) {
    if (looks_like_torch_save(file.data)) return parse_torch_save(file);
    refuse_failed_download(file);
    for (const auto& [magic, kind] : kForeignMagic) {
      if (!file.data.starts_with(magic)) continue;
      fail("{} is {}, where a safetensors or torch.save file is needed", file.name, kind);
    }
    if (!file.name.ends_with(".safetensors")) {
      fail("{} is neither a safetensors file nor one that torch.save wrote", file.name);
    }
  }
  return contents_of(parse_safetensors(file));
}

}  // namespace rankwise
