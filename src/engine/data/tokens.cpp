#include "engine/data/tokens.h"

#include <algorithm>
#include <map>
#include <vector>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/files/zip.h"
#include "common/numeric/convert.h"
#include "engine/data/npy.h"

namespace rankwise {
namespace {

namespace fs = std::filesystem;
using namespace std::string_view_literals;

constexpr std::string_view kMegatronMagic = "MMIDIDX\0\0"sv;
constexpr std::string_view kHeader = "the header";

TensorView flat(const Bytes& bytes, DType dtype) {
  const auto count = static_cast<int64_t>(bytes.data.size() / size_of(dtype));
  return TensorView::contiguous(bytes.data.data(), dtype, {count}, bytes.owner);
}

/// The `count` tokens from byte `start` on, which `source` says are all that `file` holds.
TensorView exactly(const Bytes& file, int64_t start, uint64_t count, DType dtype,
                   const std::string& source) {
  const uint64_t room = file.size() - start;
  if (room % size_of(dtype) != 0 || room / size_of(dtype) != count) {
    fail("{} is {}: {} gives it {} tokens of {} bytes, but it has {} bytes for them", file.name,
         room / size_of(dtype) < count ? "truncated" : "too long", source, count, size_of(dtype),
         room);
  }
  return flat(file.slice(start, room, "the tokens"), dtype);
}

std::optional<DType> llmc_type(const Bytes& file) {
  const int32_t magic = file.size() >= 4 ? file.number<int32_t>(0, kHeader) : 0;
  if (magic == 20240520) return DType::UInt16;
  if (magic == 20240801) return DType::UInt32;
  return std::nullopt;
}

/// 256 words of 32 bits (magic, version, count, zeros), then the tokens.
TensorView read_llmc(const Bytes& file, DType dtype) {
  const Bytes header = file.slice(0, 256 * sizeof(int32_t), "the llm.c header");
  return exactly(file, header.size(), header.number<uint32_t>(8, kHeader), dtype, "its header");
}

/// The index is magic, version, dtype, two counts, then each sequence's length, then each one's
/// first byte. The sequences lie end to end, so the last one tells how many tokens there are.
TensorView read_megatron(const Bytes& index, const Bytes& data) {
  static const std::map<int, DType> types = {{1, DType::UInt8}, {2, DType::Int8},
                                             {3, DType::Int16}, {4, DType::Int32},
                                             {5, DType::Int64}, {8, DType::UInt16}};
  constexpr uint64_t kLengthsStart = 34;
  refuse_failed_download(index);
  if (!index.data.starts_with(kMegatronMagic)) {
    fail("{} is not the index of a Megatron dataset: it does not start with MMIDIDX", index.name);
  }
  if (const auto version = index.number<uint64_t>(9, kHeader); version != 1) {
    fail("{} has version {} of Megatron's index, and only 1 is known", index.name, version);
  }
  const int code = index.number<uint8_t>(17, kHeader);
  const auto type = types.find(code);
  if (type == types.end()) fail("{} has dtype code {}, which is no integer type", index.name, code);
  const auto sequences = index.number<uint64_t>(18, kHeader);
  if (sequences > index.data.size() / 12) {
    fail("{} is truncated: it is too short for its {} sequences", index.name, sequences);
  }
  uint64_t count = 0;
  if (sequences > 0) {
    const uint64_t lengths_end = kLengthsStart + 4 * sequences;
    count = index.number<uint64_t>(lengths_end + 8 * (sequences - 1), "the last sequence") /
                size_of(type->second) +
            index.number<uint32_t>(lengths_end - 4, "the last sequence");
  }
  return exactly(data, 0, count, type->second, index.name);
}

TensorView read_headerless(const Bytes& file, std::optional<int> width) {
  if (ZipArchive::recognizes(file.data)) {
    fail("{} is a zip archive, such as .npz or .pt: save the tokens with numpy.save", file.name);
  }
  if (!width) {
    fail(
        "{} has no header that says how wide its tokens are: give --token-width 2 for uint16, "
        "or 4 for uint32",
        file.name);
  }
  if (*width != 2 && *width != 4) fail("--token-width is {}, and must be 2 or 4 bytes", *width);
  if (file.size() % *width != 0) {
    fail("{} has {}, which is no whole number of {}-byte tokens: check --token-width", file.name,
         counted(file.size(), "byte"), *width);
  }
  return flat(file, *width == 2 ? DType::UInt16 : DType::UInt32);
}

/// Megatron's pair is named by either file, or by what their names share.
std::optional<std::string> megatron_prefix(const fs::path& path) {
  std::error_code ignored;
  std::string stem = fs::path(path).replace_extension().string();
  if (path.extension() == ".idx") return stem;
  if (path.extension() == ".bin" && fs::exists(stem + ".idx", ignored)) return stem;
  if (!fs::exists(path, ignored) && fs::exists(path.string() + ".idx", ignored)) return path;
  return std::nullopt;
}

}  // namespace

bool is_wide_text(std::string_view bytes) {
  using namespace std::string_view_literals;
  return bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff") ||
         bytes.starts_with("\0\0\xfe\xff"sv);
}

bool TokenFile::holds_tokens(const fs::path& path) {
  if (path.extension() == ".npy" || path.extension() == ".bin" || megatron_prefix(path)) {
    return true;
  }
  std::error_code ignored;
  if (!fs::is_regular_file(path, ignored)) return false;
  const Bytes file = map_file(path);
  // Text has no zero bytes, and headers and small ids are full of them.
  return !is_wide_text(file.data) && file.data.substr(0, 4096).find('\0') != std::string_view::npos;
}

bool TokenFile::exists(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored) || megatron_prefix(path) == path.string();
}

TokenFile::TokenFile(const fs::path& path, std::optional<int> width_in_bytes)
    : name_(printable(path.string())) {
  if (const auto prefix = megatron_prefix(path)) {
    const Bytes index = map_file(*prefix + ".idx");
    tokens_ = read_megatron(index, map_file(*prefix + ".bin"));
  } else {
    const Bytes file = map_file(path);
    refuse_failed_download(file);
    if (file.data.starts_with(kNpyMagic)) {
      const NpyIntegers array = parse_npy_integers(file);
      tokens_ = array.values;
      big_endian_ = array.big_endian;
    } else if (const auto dtype = llmc_type(file)) {
      tokens_ = read_llmc(file, *dtype);
    } else {
      tokens_ = read_headerless(file, width_in_bytes);
    }
  }
  const auto width = static_cast<int>(size_of(tokens_.dtype));
  if (width_in_bytes.value_or(width) != width) {
    fail("--token-width is {}, but the header of {} says {}: leave the flag out", *width_in_bytes,
         name_, width);
  }
}

void TokenFile::read(int64_t offset, std::span<int64_t> out) const {
  const size_t width = size_of(tokens_.dtype);
  std::vector<std::byte> bytes(out.size() * width);
  to_bytes(tokens_, bytes, offset);
  for (size_t i = 0; i < out.size(); ++i) {
    std::byte* token = &bytes[i * width];
    if (big_endian_) std::reverse(token, token + width);
    const long double id = element_value(token, tokens_.dtype);
    if (id >= 0x1p63L) {
      fail("{} has the impossible id {:.0f} at position {}", name_, id, offset + i);
    }
    out[i] = static_cast<int64_t>(id);
  }
}

}  // namespace rankwise
