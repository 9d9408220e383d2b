#include "common/weights/safetensors.h"

#include <algorithm>
#include <array>
#include <utility>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/files/json_file.h"
#include "common/files/limits.h"
#include "common/numeric/convert.h"

namespace rankwise {
namespace {

using Json = nlohmann::json;

constexpr int64_t kLengthBytes = sizeof(uint64_t);
constexpr std::array<std::pair<DType, std::string_view>, 18> kNames = {{
    {DType::Float64, "F64"},
    {DType::Float32, "F32"},
    {DType::BFloat16, "BF16"},
    {DType::Float16, "F16"},
    {DType::Float8E4M3, "F8_E4M3"},
    {DType::Float8E5M2, "F8_E5M2"},
    {DType::Float8E4M3Fnuz, "F8_E4M3FNUZ"},
    {DType::Float8E5M2Fnuz, "F8_E5M2FNUZ"},
    {DType::Float8E8M0, "F8_E8M0"},
    {DType::Int64, "I64"},
    {DType::Int32, "I32"},
    {DType::Int16, "I16"},
    {DType::Int8, "I8"},
    {DType::UInt64, "U64"},
    {DType::UInt32, "U32"},
    {DType::UInt16, "U16"},
    {DType::UInt8, "U8"},
    {DType::Bool, "BOOL"},
}};
/// Valid, but packed below a byte.
constexpr std::array<std::string_view, 3> kPackedNames = {"F4", "F6_E2M3", "F6_E3M2"};

struct Extent {
  int64_t begin = 0;
  int64_t end = 0;
  std::string_view name;

  auto operator<=>(const Extent&) const = default;
};

bool has_json_after_length(std::string_view bytes) {
  const size_t first = bytes.find_first_not_of(" \t\r\n", kLengthBytes);
  return first != std::string_view::npos && bytes[first] == '{';
}

Bytes header_of(const Bytes& file) {
  refuse_failed_download(file);
  const auto length = file.number<uint64_t>(0, "the length of the header");
  if (file.size() > kLengthBytes && !has_json_after_length(file.data)) {
    fail("{} is not a safetensors file: it does not start with a JSON header", file.name);
  }
  if (length > kMaxJsonBytes) {
    fail("{} is damaged: it claims a header of {} bytes, and the limit is {}", file.name, length,
         human_bytes(kMaxJsonBytes));
  }
  return file.slice(kLengthBytes, length, "the header");
}

/// Adds one entry of the header to `result`, and returns where in the data it lies.
Extent add_tensor(const std::string& name, const Json& entry, const Bytes& file, int64_t data_start,
                  Safetensors& result) {
  const std::string tensor = fmt::format("tensor \"{}\"", printable(name));
  const std::string what = fmt::format("{}: {}", file.name, tensor);
  const auto type = member(entry, "dtype", Json::value_t::string, what).get<std::string>();
  Shape shape = counts_of(member(entry, "shape", Json::value_t::array, what), what + "'s shape");
  const Shape offsets = counts_of(member(entry, "data_offsets", Json::value_t::array, what),
                                  what + "'s data_offsets");
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    fail("{} has data_offsets that are not a start and an end after it", what);
  }
  const int64_t size = offsets[1] - offsets[0];
  const Bytes bytes = file.slice(static_cast<uint64_t>(offsets[0]) + data_start, size, tensor);

  if (std::ranges::count(kPackedNames, type) > 0) {
    result.unsupported[name] = type;
    require_sane_shape(shape, what);
    const int64_t bits = type == "F4" ? 4 : 6;
    if (!shape.empty() && shape.back() * bits % 8 == 0 && element_count(shape) * bits == size * 8) {
      shape.back() = shape.back() * bits / 8;
      result.packed[name] =
          TensorView::contiguous(bytes.data.data(), DType::UInt8, shape, file.owner);
    }
    return {offsets[0], offsets[1], name};
  }
  const bool complex = type == "C64";
  const auto dtype = complex ? DType::Float32 : safetensors_dtype(type);
  if (!dtype) fail("{} has the unknown dtype \"{}\"", what, printable(type));
  if (complex) shape.push_back(2);
  require_sane_shape(shape, what);
  const auto needed = element_count(shape) * static_cast<int64_t>(size_of(*dtype));
  if (size != needed) {
    fail("{} has {} bytes, but shape {} in {} needs {}: the file is damaged", what, size, shape,
         type, needed);
  }
  result.tensors[name] = TensorView::contiguous(bytes.data.data(), *dtype, shape, file.owner);
  return {offsets[0], offsets[1], name};
}

/// The format gives every byte of the data to exactly one tensor.
void require_tiling(std::vector<Extent> extents, int64_t data_size, const std::string& file) {
  std::erase_if(extents, [](const Extent& extent) { return extent.begin == extent.end; });
  std::ranges::sort(extents);
  Extent last;
  for (const Extent& extent : extents) {
    if (extent.begin < last.end) {
      fail("{} is damaged: tensors \"{}\" and \"{}\" overlap", file, printable(last.name),
           printable(extent.name));
    }
    if (extent.begin > last.end) {
      fail("{} is damaged: the {} before tensor \"{}\" belong to no tensor", file,
           counted(extent.begin - last.end, "byte"), printable(extent.name));
    }
    last = extent;
  }
  if (last.end != data_size) {
    fail("{} is damaged: it has {} after its last tensor", file,
         counted(data_size - last.end, "byte"));
  }
}

}  // namespace

std::string_view safetensors_name(DType dtype) {
  return std::ranges::find(kNames, dtype, [](const auto& pair) { return pair.first; })->second;
}

std::optional<DType> safetensors_dtype(std::string_view name) {
  for (const auto& [dtype, known] : kNames) {
    if (known == name) return dtype;
  }
  return std::nullopt;
}

bool looks_like_safetensors(std::string_view bytes) {
  // The length can spell any other format's magic, but it ends in zeros.
  return has_json_after_length(bytes) && load<uint32_t>(&bytes[4]) == 0;
}

Safetensors parse_safetensors(const Bytes& file) {
  const Bytes text = header_of(file);
  const Json header = parse_json(text.data, "the header of " + file.name);
  require_entry_count(header.size() - header.count("__metadata__"), file.name);
  const int64_t data_start = kLengthBytes + text.size();
  Safetensors result;
  std::vector<Extent> extents;
  for (const auto& [name, entry] : header.get_ref<const Json::object_t&>()) {
    if (name != "__metadata__") {
      extents.push_back(add_tensor(name, entry, file, data_start, result));
    } else if (entry.is_object()) {
      for (const auto& [key, value] : entry.items()) {
        result.metadata[key] = value.is_string() ? value.get<std::string>() : value.dump();
      }
    }
  }
  require_tiling(std::move(extents), file.size() - data_start, file.name);
  return result;
}

Safetensors read_safetensors(const std::filesystem::path& path) {
  return parse_safetensors(map_file(path));
}

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& path,
                                     std::vector<TensorEntry> entries,
                                     const std::map<std::string, std::string>& metadata)
    : file_(path) {
  // Widest first, and after a padded header, every tensor is aligned.
  std::ranges::stable_sort(entries, std::greater(),
                           [](const TensorEntry& entry) { return size_of(entry.dtype); });
  Json header = Json::object();
  if (!metadata.empty()) header["__metadata__"] = metadata;
  int64_t offset = 0;
  for (const TensorEntry& entry : entries) {
    if (!slots_.emplace(entry.name, Slot{entry, offset}).second || entry.name == "__metadata__") {
      fail("cannot write {}: the name \"{}\" is taken", printable(path.string()),
           printable(entry.name));
    }
    const int64_t end = offset + element_count(entry.shape) * size_of(entry.dtype);
    header[entry.name] = {{"dtype", safetensors_name(entry.dtype)},
                          {"shape", entry.shape},
                          {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string text = header.dump();
  text.append(-text.size() % kLengthBytes, ' ');
  const uint64_t length = text.size();
  text.insert(0, reinterpret_cast<const char*>(&length), kLengthBytes);
  file_.write_at(0, text);
  data_start_ = std::ssize(text);
}

void SafetensorsWriter::write(const std::string& name, const TensorView& values) {
  const auto slot = slots_.find(name);
  if (slot == slots_.end() || slot->second.entry.dtype != values.dtype ||
      slot->second.entry.shape != values.shape) {
    fail("cannot write {}: no tensor \"{}\" of shape {} in {} was declared",
         printable(file_.path().string()), printable(name), values.shape, name_of(values.dtype));
  }
  const auto width = static_cast<int64_t>(size_of(values.dtype));
  const int64_t size = values.numel() * width;
  const int64_t start = data_start_ + slot->second.offset;
  const auto put = [&](int64_t at, const std::byte* bytes, size_t count) {
    file_.write_at(start + at, {reinterpret_cast<const char*>(bytes), count});
  };
  if (values.is_contiguous()) {
    put(0, values.data, size);
  } else {
    std::vector<std::byte> buffer(std::min<int64_t>(size, 1 << 20));
    for (int64_t done = 0; done < size; done += std::ssize(buffer)) {
      const std::span part(buffer.data(), std::min(std::ssize(buffer), size - done));
      to_bytes(values, part, done / width);
      put(done, part.data(), part.size());
    }
  }
  slot->second.written = true;
}

void SafetensorsWriter::finish(Durability durability) {
  for (const auto& [name, slot] : slots_) {
    if (slot.written || element_count(slot.entry.shape) == 0) continue;
    fail("cannot finish {}: tensor \"{}\" was not written", printable(file_.path().string()),
         printable(name));
  }
  file_.commit(durability);
}

}  // namespace rankwise
