#include "engine/data/npy.h"

#include <algorithm>
#include <charconv>
#include <map>
#include <string>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/files/limits.h"

namespace rankwise {
namespace {

/// The header, a Python dict such as {'descr': '<u2', 'fortran_order': False, 'shape': (3, 4), }.
class Header {
 public:
  explicit Header(const Bytes& bytes) : file_(bytes.name) {
    for (const char letter : bytes.data) {
      if (letter != ' ') text_ += letter == '"' ? '\'' : letter;
    }
  }

  /// The text of a key's value, up to any of `delimiters`.
  std::string_view value(std::string_view key, std::string_view delimiters) const {
    const std::string label = fmt::format("'{}':", key);
    const size_t found = text_.find(label);
    if (found == std::string::npos) fail("{} is damaged: its header has no {}", file_, key);
    const std::string_view rest = std::string_view(text_).substr(found + label.size());
    return rest.substr(0, rest.find_first_of(delimiters));
  }

  Shape shape() const {
    std::string_view rest = value("shape", ")");
    Shape shape;
    while (rest.size() > 1) {
      // Skips "(" or ",", and after the number the "L" of Python 2.
      const auto [end, error] =
          std::from_chars(rest.data() + 1, rest.data() + rest.size(), shape.emplace_back());
      if (error != std::errc()) fail("{} is damaged: its header has no valid shape", file_);
      rest.remove_prefix(end - rest.data());
      if (rest.starts_with('L')) rest.remove_prefix(1);
    }
    require_sane_shape(shape, file_);
    return shape;
  }

 private:
  std::string file_;
  std::string text_;
};

DType integer_type(std::string_view descr, const std::string& file) {
  static const std::map<std::string_view, DType> types = {
      {"i1'", DType::Int8},   {"i2'", DType::Int16}, {"i4'", DType::Int32},
      {"i8'", DType::Int64},  {"u1'", DType::UInt8}, {"u2'", DType::UInt16},
      {"u4'", DType::UInt32}, {"u8'", DType::UInt64}};
  const auto found = types.find(descr.substr(std::min<size_t>(2, descr.size())));
  if (found == types.end()) {
    fail("{} holds NumPy's dtype {}, and tokens must be integers: save it with astype(\"int32\")",
         file, printable(descr.substr(0, 40)));
  }
  return found->second;
}

}  // namespace

NpyIntegers parse_npy_integers(const Bytes& file) {
  constexpr std::string_view kWhat = "the header";
  constexpr uint64_t kLongestHeader = 1 << 20;
  const int version = file.number<uint8_t>(kNpyMagic.size(), kWhat);
  if (version < 1 || version > 3) {
    fail("{} has version {} of the .npy format, and the newest known is 3", file.name, version);
  }
  const uint64_t start = version == 1 ? 10 : 12;
  const uint64_t length =
      version == 1 ? file.number<uint16_t>(8, kWhat) : file.number<uint32_t>(8, kWhat);
  if (length > kLongestHeader) {
    fail("{} is damaged: it claims a header of {} bytes", file.name, length);
  }
  const Header header(file.slice(start, length, kWhat));

  const std::string_view descr = header.value("descr", ",}");
  const DType dtype = integer_type(descr, file.name);
  Shape shape = header.shape();
  const Bytes data = file.slice(start + length, element_count(shape) * size_of(dtype), "the array");
  if (start + length + data.size() != file.data.size()) {
    fail("{} goes on after its array of shape {}: save all tokens as one array", file.name, shape);
  }
  const bool column_major = header.value("fortran_order", ",}") == "True";
  if (column_major) std::ranges::reverse(shape);
  auto values = TensorView::contiguous(data.data.data(), dtype, shape, file.owner);
  if (column_major) {
    std::ranges::reverse(values.shape);
    std::ranges::reverse(values.strides);
  }
  return {values, descr[1] == '>'};
}

}  // namespace rankwise
