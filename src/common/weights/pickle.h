#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/files/mapped_file.h"

// Reads Python's pickles as data. A call or a class in one is written down, never run or imported.
namespace rankwise::pickle {

inline constexpr int64_t kMaxValues = 20'000'000;

enum class Type : uint8_t {
  None,
  Bool,
  Int,
  /// Beyond 64 bits; `text` has its bytes, least first.
  BigInt,
  Float,
  String,
  Bytes,
  List,
  Tuple,
  Set,
  /// `items` are key, value, key, value.
  Dict,
  /// A class or function; `items` are its module and its name.
  Global,
  /// What a call would return; `items` are the callable, its arguments, and then whatever was
  /// appended to the result or set in it as keys and values.
  Object,
  /// A reference to data outside the pickle; `items` is its id.
  Persistent,
};

/// Values may be shared, and may contain themselves.
struct Value {
  Type type = Type::None;
  int64_t integer = 0;
  double real = 0;
  std::string_view text;
  std::vector<const Value*> items;
  /// What an object's `__setstate__` would get.
  const Value* state = nullptr;

  bool is_sequence() const { return type == Type::List || type == Type::Tuple; }
  /// "torch.Size" for that class, and for an object that it would make; otherwise empty.
  std::string class_name() const;
  /// An attribute of a small object, or null.
  const Value* find(std::string_view key) const;
  bool is_call_of(std::string_view callable) const {
    return type == Type::Object && class_name() == callable;
  }
  /// Those of an object's call; none for other values.
  std::span<const Value* const> arguments() const;
  /// Key, value, key, value of a dict or an `OrderedDict`; none for other values.
  std::span<const Value* const> pairs() const;
  /// What `pairs` have under a text key, or null.
  const Value* at(std::string_view key) const;
};

/// One pickle, whose strings point into the bytes that it was read from.
class Document {
 public:
  /// Reads the pickle that starts at `offset`.
  explicit Document(Bytes bytes, int64_t offset = 0);
  Document(const Document&) = delete;
  Document& operator=(const Document&) = delete;

  const Value& root() const { return *root_; }
  const std::deque<Value>& values() const { return values_; }
  /// The offset after it.
  int64_t end() const { return end_; }

 private:
  Bytes bytes_;
  std::deque<Value> values_;
  const Value* root_ = nullptr;
  int64_t end_ = 0;
};

/// The numbers of a tuple, list or `torch.Size`. Throws, calling it `what`, for anything else.
std::vector<int64_t> integers_of(const Value* value, const std::string& what);

}  // namespace rankwise::pickle
