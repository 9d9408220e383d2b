#include "common/weights/pickled_bytes.h"

#include <memory>
#include <string>

namespace rankwise {
namespace {

template <typename Visit>
void for_each_latin1(std::string_view utf8, const Visit& visit) {
  for (size_t i = 0; i < utf8.size(); ++i) {
    const auto first = static_cast<uint8_t>(utf8[i]);
    const bool pair = first >= 0x80 && i + 1 < utf8.size();
    visit(static_cast<char>(pair ? first << 6 | (utf8[++i] & 0x3f) : first));
  }
}

}  // namespace

std::optional<PickledBytes> PickledBytes::of(const pickle::Value& value, const Bytes& file) {
  const pickle::Value* bytes = &value;
  if (value.is_call_of("__builtin__.bytes") || value.is_call_of("__builtin__.bytearray") ||
      value.is_call_of("builtins.bytearray")) {
    if (value.arguments().empty()) return PickledBytes({}, file, false);
    bytes = value.arguments()[0];
  }
  if (bytes->type == pickle::Type::Bytes) return PickledBytes(bytes->text, file, false);
  const auto arguments = bytes->arguments();
  if (!bytes->is_call_of("_codecs.encode") || arguments.size() != 2 ||
      arguments[1]->text != "latin1") {
    return std::nullopt;
  }
  return PickledBytes(arguments[0]->text, file, true);
}

int64_t PickledBytes::size() const {
  if (!is_text_) return stored_.size();
  int64_t count = 0;
  for_each_latin1(stored_.data, [&](char) { ++count; });
  return count;
}

Bytes PickledBytes::read() const {
  if (!is_text_) return stored_;
  const auto decoded = std::make_shared<std::string>();
  decoded->reserve(size());
  for_each_latin1(stored_.data, [&](char byte) { *decoded += byte; });
  return {*decoded, decoded, stored_.name};
}

}  // namespace rankwise
