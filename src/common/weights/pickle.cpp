#include "common/weights/pickle.h"

#include <algorithm>
#include <bit>
#include <unordered_map>
#include <utility>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/files/limits.h"

namespace rankwise::pickle {
namespace {

/// The opcodes of protocols 2 to 5, as Python's pickletools lists them.
enum class Op : uint8_t {
  Mark = '(',
  Stop = '.',
  Pop = '0',
  PopMark = '1',
  Dup = '2',
  BinBytes = 'B',
  ShortBinBytes = 'C',
  BinFloat = 'G',
  BinInt = 'J',
  BinInt1 = 'K',
  BinInt2 = 'M',
  None = 'N',
  BinPersId = 'Q',
  Reduce = 'R',
  BinString = 'T',
  ShortBinString = 'U',
  BinUnicode = 'X',
  EmptyList = ']',
  Append = 'a',
  Build = 'b',
  Global = 'c',
  Appends = 'e',
  BinGet = 'h',
  LongBinGet = 'j',
  BinPut = 'q',
  LongBinPut = 'r',
  SetItem = 's',
  Tuple = 't',
  SetItems = 'u',
  EmptyTuple = ')',
  EmptyDict = '}',
  Proto = 0x80,
  NewObj = 0x81,
  Tuple1 = 0x85,
  Tuple2 = 0x86,
  Tuple3 = 0x87,
  NewTrue = 0x88,
  NewFalse = 0x89,
  Long1 = 0x8a,
  Long4 = 0x8b,
  ShortBinUnicode = 0x8c,
  BinUnicode8 = 0x8d,
  BinBytes8 = 0x8e,
  EmptySet = 0x8f,
  AddItems = 0x90,
  FrozenSet = 0x91,
  NewObjEx = 0x92,
  StackGlobal = 0x93,
  Memoize = 0x94,
  Frame = 0x95,
  ByteArray8 = 0x96,
};

using Items = std::vector<const Value*>;

class Machine {
 public:
  Machine(const Bytes& bytes, int64_t offset, std::deque<Value>& values)
      : bytes_(bytes), at_(offset), values_(values) {}

  const Value* run() {
    for (auto op = next<Op>(); op != Op::Stop; op = next<Op>()) {
      if (!push_scalar(op) && !build_container(op) && !build_object(op) && !keep_books(op)) {
        damaged(fmt::format("0x{:02x} is no opcode of protocols 2 to 5", static_cast<int>(op)));
      }
      if (values_.size() > kMaxValues || stack_.size() + marks_.size() > kMaxValues) {
        fail("{} holds more than {} pickled values, which is the limit", bytes_.name,
             with_commas(kMaxValues));
      }
    }
    return pop();
  }

  int64_t position() const { return at_; }

 private:
  bool push_scalar(Op op) {
    switch (op) {
      case Op::None:
        return push({});
      case Op::NewTrue:
        return push({Type::Bool, 1});
      case Op::NewFalse:
        return push({Type::Bool, 0});
      case Op::BinInt:
        return push({Type::Int, next<int32_t>()});
      case Op::BinInt1:
        return push({Type::Int, next<uint8_t>()});
      case Op::BinInt2:
        return push({Type::Int, next<uint16_t>()});
      case Op::Long1:
        return push_integer(take(next<uint8_t>()));
      case Op::Long4:
        return push_integer(take(next<uint32_t>()));
      case Op::BinFloat:
        return push({Type::Float, 0, std::bit_cast<double>(__builtin_bswap64(next<uint64_t>()))});
      case Op::ShortBinString:
      case Op::ShortBinUnicode:
        return push_text(Type::String, take(next<uint8_t>()));
      case Op::BinString:
      case Op::BinUnicode:
        return push_text(Type::String, take(next<uint32_t>()));
      case Op::BinUnicode8:
        return push_text(Type::String, take(next<uint64_t>()));
      case Op::ShortBinBytes:
        return push_text(Type::Bytes, take(next<uint8_t>()));
      case Op::BinBytes:
        return push_text(Type::Bytes, take(next<uint32_t>()));
      case Op::BinBytes8:
      case Op::ByteArray8:
        return push_text(Type::Bytes, take(next<uint64_t>()));
      default:
        return false;
    }
  }

  bool build_container(Op op) {
    switch (op) {
      case Op::EmptyList:
        return push({Type::List});
      case Op::EmptyDict:
        return push({Type::Dict});
      case Op::EmptySet:
        return push({Type::Set});
      case Op::EmptyTuple:
        return push({Type::Tuple});
      case Op::Tuple1:
        return push_items(Type::Tuple, pop_last(1));
      case Op::Tuple2:
        return push_items(Type::Tuple, pop_last(2));
      case Op::Tuple3:
        return push_items(Type::Tuple, pop_last(3));
      case Op::Tuple:
        return push_items(Type::Tuple, pop_marked());
      case Op::FrozenSet:
        return push_items(Type::Set, pop_marked());
      case Op::Append:
        return extend(Type::List, pop_last(1));
      case Op::Appends:
        return extend(Type::List, pop_marked());
      case Op::SetItem:
        return extend(Type::Dict, pop_last(2));
      case Op::SetItems:
        return extend(Type::Dict, pop_marked());
      case Op::AddItems:
        return extend(Type::Set, pop_marked());
      default:
        return false;
    }
  }

  bool build_object(Op op) {
    switch (op) {
      case Op::Global:
        push_text(Type::String, take_line());
        push_text(Type::String, take_line());
        [[fallthrough]];
      case Op::StackGlobal:
        return push_items(Type::Global, pop_last(2));
      case Op::NewObjEx:
        pop();  // Keyword arguments, which no object that we know takes.
        [[fallthrough]];
      case Op::NewObj:
      case Op::Reduce:
        if (top()->type != Type::Tuple) damaged("a call's arguments are not a tuple");
        return push_items(Type::Object, pop_last(2));
      case Op::Build: {
        const Value* state = pop();
        top()->state = state;
        return true;
      }
      case Op::BinPersId:
        return push_items(Type::Persistent, pop_last(1));
      default:
        return false;
    }
  }

  bool keep_books(Op op) {
    switch (op) {
      case Op::Proto:
        if (const int version = next<uint8_t>(); version > 5) {
          fail("{} uses pickle protocol {}, and the newest known is 5", bytes_.name, version);
        }
        break;
      case Op::Frame:
        next<uint64_t>();
        break;
      case Op::Mark:
        marks_.push_back(stack_.size());
        break;
      case Op::Pop:
        pop();
        break;
      case Op::PopMark:
        pop_marked();
        break;
      case Op::Dup:
        stack_.push_back(top());
        break;
      case Op::BinPut:
        remember(next<uint8_t>());
        break;
      case Op::LongBinPut:
        remember(next<uint32_t>());
        break;
      case Op::Memoize:
        remember(memo_.size());
        break;
      case Op::BinGet:
        recall(next<uint8_t>());
        break;
      case Op::LongBinGet:
        recall(next<uint32_t>());
        break;
      default:
        return false;
    }
    return true;
  }

  [[noreturn]] void damaged(std::string_view reason) const {
    fail("{} is damaged: at byte {} of its pickle, {}", bytes_.name, at_, reason);
  }

  std::string_view take(uint64_t count) {
    if (count > bytes_.data.size() - at_) {
      fail("{} is truncated or damaged: its pickle breaks off at byte {}", bytes_.name, at_);
    }
    return bytes_.data.substr(std::exchange(at_, at_ + count), count);
  }

  std::string_view take_line() {
    const std::string_view line = take(bytes_.data.substr(at_).find('\n'));
    take(1);
    return line;
  }

  template <typename T>
  T next() {
    return load<T>(take(sizeof(T)).data());
  }

  bool push(Value value) {
    stack_.push_back(&values_.emplace_back(std::move(value)));
    return true;
  }
  bool push_text(Type type, std::string_view text) { return push({.type = type, .text = text}); }
  bool push_items(Type type, Items items) {
    return push({.type = type, .items = std::move(items)});
  }

  bool push_integer(std::string_view bytes) {
    if (bytes.size() > sizeof(int64_t)) return push_text(Type::BigInt, bytes);
    int64_t value = !bytes.empty() && static_cast<int8_t>(bytes.back()) < 0 ? -1 : 0;
    std::ranges::copy(bytes, reinterpret_cast<char*>(&value));
    return push({Type::Int, value});
  }

  void require_values(size_t count) const {
    if (stack_.size() < count + (marks_.empty() ? 0 : marks_.back())) damaged("a value is missing");
  }

  Value* top() const {
    require_values(1);
    return stack_.back();
  }

  const Value* pop() {
    const Value* value = top();
    stack_.pop_back();
    return value;
  }

  Items pop_last(size_t count) {
    require_values(count);
    Items items(stack_.end() - static_cast<ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }

  Items pop_marked() {
    if (marks_.empty()) damaged("a mark is missing");
    Items items = pop_last(stack_.size() - marks_.back());
    marks_.pop_back();
    return items;
  }

  bool extend(Type type, const Items& items) {
    Value& container = *top();
    if (container.type != type && container.type != Type::Object) {
      damaged("items are added to what is not their container");
    }
    if (type == Type::Dict && items.size() % 2 != 0) damaged("a key has no value");
    container.items.insert(container.items.end(), items.begin(), items.end());
    return true;
  }

  void remember(size_t key) {
    if (key >= kMaxValues) damaged("a value's number is out of range");
    memo_[key] = top();
  }

  void recall(size_t key) {
    const auto found = memo_.find(key);
    if (found == memo_.end()) damaged("a value is used before it is defined");
    stack_.push_back(found->second);
  }

  const Bytes& bytes_;
  size_t at_;
  std::deque<Value>& values_;
  std::vector<Value*> stack_;
  std::vector<size_t> marks_;
  std::unordered_map<size_t, Value*> memo_;
};

}  // namespace

std::string Value::class_name() const {
  const Value& global = type == Type::Object ? *items[0] : *this;
  if (global.type != Type::Global) return {};
  constexpr size_t kLongest = 200;
  return fmt::format("{}.{}", global.items[0]->text.substr(0, kLongest),
                     global.items[1]->text.substr(0, kLongest));
}

const Value* Value::find(std::string_view key) const {
  const Value* dict = state;
  if (dict == nullptr || dict->type != Type::Dict) return nullptr;
  // Searching a huge dict once for each use of it would take for ever.
  constexpr size_t kMostAttributes = 64;
  for (size_t i = 0; i < std::min(dict->items.size(), 2 * kMostAttributes); i += 2) {
    const Value& candidate = *dict->items[i];
    if (candidate.type == Type::String && candidate.text == key) return dict->items[i + 1];
  }
  return nullptr;
}

std::span<const Value* const> Value::arguments() const {
  if (type != Type::Object) return {};
  return items[1]->items;
}

std::span<const Value* const> Value::pairs() const {
  if (type == Type::Dict) return items;
  if (!is_call_of("collections.OrderedDict") || items.size() % 2 != 0) return {};
  return std::span(items).subspan(2);
}

const Value* Value::at(std::string_view key) const {
  const auto all = pairs();
  for (size_t i = 0; i < all.size(); i += 2) {
    if (all[i]->type == Type::String && all[i]->text == key) return all[i + 1];
  }
  return nullptr;
}

Document::Document(Bytes bytes, int64_t offset) : bytes_(std::move(bytes)) {
  Machine machine(bytes_, offset, values_);
  root_ = machine.run();
  end_ = machine.position();
}

std::vector<int64_t> integers_of(const Value* value, const std::string& what) {
  if (value != nullptr && value->type == Type::Object && value->class_name() == "torch.Size" &&
      value->items[1]->items.size() == 1) {
    value = value->items[1]->items[0];
  }
  if (value == nullptr || !value->is_sequence() || value->items.size() > kMaxDimensions ||
      std::ranges::any_of(value->items, [](auto* item) { return item->type != Type::Int; })) {
    fail("{} is damaged: a shape or offset is not a list of up to {} integers", what,
         kMaxDimensions);
  }
  std::vector<int64_t> numbers;
  numbers.reserve(value->items.size());
  for (const Value* item : value->items) numbers.push_back(item->integer);
  return numbers;
}

}  // namespace rankwise::pickle
