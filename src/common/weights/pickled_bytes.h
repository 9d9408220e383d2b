#pragma once

#include <optional>
#include <string_view>

#include "common/files/mapped_file.h"
#include "common/weights/pickle.h"

namespace rankwise {

/// A `bytes` or `bytearray` in a pickle. Protocol 2 writes it as the text that it is in Latin-1.
class PickledBytes {
 public:
  /// Nothing for any other value. `file` is what the pickle was read from.
  static std::optional<PickledBytes> of(const pickle::Value& value, const Bytes& file);

  int64_t size() const;
  /// What it takes in the file.
  int64_t stored_size() const { return stored_.size(); }
  /// In place, unless it is text.
  Bytes read() const;

 private:
  PickledBytes(std::string_view stored, const Bytes& file, bool is_text)
      : stored_{stored, file.owner, file.name}, is_text_(is_text) {}

  Bytes stored_;
  bool is_text_;
};

}  // namespace rankwise
