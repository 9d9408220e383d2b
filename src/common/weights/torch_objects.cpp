#include "common/weights/torch_objects.h"

#include <algorithm>
#include <array>
#include <memory>
#include <span>
#include <utility>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/files/limits.h"
#include "common/weights/dtensor.h"
#include "common/weights/numpy_arrays.h"
#include "common/weights/pickled_bytes.h"
#include "common/weights/torch_save.h"

namespace rankwise {
namespace {

using pickle::Type;
using pickle::Value;
using Values = std::span<const Value* const>;

// A small pickle can use one value many times over, or expand one number into a huge tensor.
constexpr int64_t kMaxRepeatedElements = int64_t{1} << 32;
constexpr int64_t kMaxVisits = 4 * kMaxEntries;
constexpr int64_t kMaxTextBytes = 256'000'000;
/// Files within a file may have to be decoded onto the heap.
constexpr int64_t kMaxInnerFileBytes = 64'000'000;

bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, name) > 0;
}

template <typename T>
TensorView scalar(T value, DType dtype) {
  const auto owner = std::make_shared<T>(value);
  return TensorView::contiguous(owner.get(), dtype, {}, owner);
}

std::optional<Plain> plain_scalar(const Value& value) {
  switch (value.type) {
    case Type::None:
      return Plain{"None"};
    case Type::Bool:
      return Plain{value.integer != 0 ? "True" : "False", scalar(value.integer != 0, DType::Bool)};
    case Type::Int:
      return integer_entry(value.integer);
    case Type::Float:
      return Plain{fmt::format("{}", value.real), scalar(value.real, DType::Float64)};
    case Type::BigInt: {
      const std::vector<uint8_t> bytes(value.text.rbegin(), value.text.rend());
      return Plain{fmt::format("0x{:02x}", fmt::join(bytes, ""))};
    }
    case Type::String:
      return Plain{fmt::format("'{}'", value.text)};
    case Type::Bytes:
      return Plain{fmt::format("b'{}'", value.text)};
    case Type::Global:
      return Plain{value.class_name()};
    default:
      return std::nullopt;
  }
}

/// Whether an object of this class is no more than its attributes.
bool is_record(std::string_view type) {
  return is_one_of(type, {"argparse.Namespace", "types.SimpleNamespace"}) ||
         type.starts_with("deepspeed.runtime.fp16.loss_scaler.");
}

bool is_module(const Value& value) {
  return value.find("_parameters") != nullptr && value.find("_buffers") != nullptr &&
         value.find("_modules") != nullptr;
}

/// Before Python 3.12 a path is pickled as its parts.
Plain path_of(Values parts) {
  std::string path;
  for (const Value* part : parts) {
    if (!path.empty() && !path.ends_with('/')) path += '/';
    path += part->text;
  }
  return {fmt::format("Path('{}')", path.empty() ? "." : path)};
}

class Flattener {
 public:
  Flattener(const Bytes& file, const FindStorage& find_storage)
      : file_(&file), find_storage_(&find_storage) {}

  void visit(const Value& value, const std::string& name, int depth) {
    enter(name.size(), depth);
    if (auto plain = plain_scalar(value)) {
      add(name, std::move(*plain));
    } else if (value.is_sequence()) {
      for (size_t i = 0; i < value.items.size(); ++i) {
        visit(*value.items[i], joined(name, std::to_string(i)), depth + 1);
      }
    } else if (value.type == Type::Dict) {
      visit_pairs(value.items, name, depth);
    } else if (value.type == Type::Set) {
      add_set(value.items, name, depth);
    } else if (value.type == Type::Object) {
      visit_object(value, name, depth);
    } else {
      add(name, Opaque{"a bare storage"});
    }
  }

  Contents take() { return std::move(contents_); }

 private:
  static std::string joined(const std::string& name, const std::string& key) {
    return name.empty() ? key : name + "." + key;
  }

  void enter(size_t text_bytes, int depth) {
    if (depth > kMaxNesting) {
      fail("{} nests deeper than {} levels, or contains itself", file_->name, kMaxNesting);
    }
    if (++visits_ > kMaxVisits) require_entry_count(visits_, file_->name);
    text_bytes_ += static_cast<int64_t>(text_bytes);
    if (text_bytes_ > kMaxTextBytes) {
      fail("{} holds more than {} of names and text, which is the limit", file_->name,
           human_bytes(kMaxTextBytes));
    }
  }

  /// Returns the name that the entry got.
  std::string add(const std::string& name, Stored entry) {
    if (const auto* plain = std::get_if<Plain>(&entry)) enter(plain->text.size(), 0);
    std::string unique = name.empty() ? "(root)" : name;
    // Different paths can spell one name: {"a.b": x, "a": {"b": y}}.
    while (contents_.entries.contains(unique)) {
      unique = fmt::format("{}#{}", name, ++repeats_[name] + 1);
    }
    contents_.add(unique, std::move(entry), role_);
    require_entry_count(contents_.entries.size(), file_->name);
    return unique;
  }

  void count_repeats(int64_t elements, const std::string& what, const Shape& shape) {
    repeated_elements_ += std::max<int64_t>(0, elements);
    if (repeated_elements_ <= kMaxRepeatedElements) return;
    fail("{} repeats its values to fill shape {}, and the limit is 2^32 repeated elements a file",
         what, shape);
  }

  /// Bytes in the pickle itself cost nothing to use again, like those of an expanded tensor.
  void count_use(const PickledBytes& bytes, const std::string& what) {
    inline_bytes_ += bytes.stored_size();
    if (inline_bytes_ > file_->size())
      count_repeats(bytes.stored_size(), what, {bytes.stored_size()});
  }

  std::string describe(const std::string& name) const {
    return fmt::format("{}: tensor \"{}\"", file_->name, printable(name));
  }

  /// The text of a scalar or a tuple of them; nothing for other values.
  std::optional<std::string> literal(const Value& value, int depth) {
    enter(value.text.size(), depth);
    if (auto plain = plain_scalar(value)) return std::move(plain->text);
    if (value.type == Type::Tuple) return literals(value.items, false, depth);
    return std::nullopt;
  }

  std::optional<std::string> literals(Values values, bool as_set, int depth) {
    std::vector<std::string> texts;
    for (const Value* value : values) {
      auto text = literal(*value, depth + 1);
      if (!text) return std::nullopt;
      texts.push_back(std::move(*text));
    }
    if (!as_set) return fmt::format("({})", fmt::join(texts, ", "));
    std::ranges::sort(texts);
    return fmt::format("{{{}}}", fmt::join(texts, ", "));
  }

  void add_set(Values items, const std::string& name, int depth) {
    const auto text = literals(items, true, depth);
    add(name, text ? Stored(Plain{*text}) : Opaque{"a set of objects"});
  }

  void visit_pairs(Values pairs, const std::string& name, int depth) {
    if (pairs.size() % 2 != 0) fail("{} is damaged: a key has no value", file_->name);
    for (size_t i = 0; i < pairs.size(); i += 2) {
      const Value& key = *pairs[i];
      const auto text = key.type == Type::String ? std::string(key.text) : literal(key, depth + 1);
      if (text) {
        visit(*pairs[i + 1], joined(name, *text), depth + 1);
      } else {
        add(joined(name, std::to_string(i / 2)), Opaque{"a value whose key is an object"});
      }
    }
  }

  void visit_object(const Value& value, const std::string& name, int depth) {
    const std::string type = value.class_name();
    if (std::ranges::count(open_objects_, &value) > 0) {
      add(name, Opaque{"an object within itself"});
    } else if (is_module(value) || (is_record(type) && value.arguments().empty())) {
      open_objects_.push_back(&value);
      if (is_module(value)) {
        visit_module(value, name, depth);
      } else if (value.state != nullptr) {
        visit(*value.state, name, depth + 1);
      }
      open_objects_.pop_back();
    } else if (const auto bytes = PickledBytes::of(value, *file_)) {
      add(name, Plain{fmt::format("b'{}'", bytes->read().data)});
    } else if (type == "_io.BytesIO" && value.state != nullptr && !value.state->items.empty()) {
      visit_stream(*value.state->items[0], name, depth);
    } else if (const auto array = type.starts_with("numpy.")
                                      ? NumpyArray::of(value, *file_, describe(name))
                                      : std::nullopt) {
      count_use(array->data, describe(name));
      add(name, array->entry());
    } else {
      visit_call(value, type, name, depth);
    }
  }

  /// Gives the tensors the names that `state_dict()` would.
  void visit_module(const Value& module, const std::string& name, int depth) {
    const Role outer = role_;
    const Value* transient = module.find("_non_persistent_buffers_set");
    if (transient != nullptr && !transient->arguments().empty())
      transient = transient->arguments()[0];
    const auto visit_members = [&](const Value& members, const auto& role_of) {
      const Values pairs = members.pairs();
      for (size_t i = 0; i < pairs.size(); i += 2) {
        enter(0, depth);
        const std::optional<Role> role = role_of(pairs[i]->text, *pairs[i + 1]);
        if (!role || pairs[i + 1]->type == Type::None) continue;
        role_ = *role;
        visit(*pairs[i + 1], joined(name, std::string(pairs[i]->text)), depth + 1);
      }
    };
    for (const char* kind : {"_parameters", "_buffers", "_modules"}) {
      visit_members(*module.find(kind), [&](std::string_view key, const Value&) {
        const bool is_saved =
            transient == nullptr || std::ranges::count(transient->items, key, &Value::text) == 0;
        return is_saved ? outer : Role::Optional;
      });
    }
    visit_members(*module.state, [](std::string_view, const Value& attribute) {
      const bool is_tensor = attribute.class_name().starts_with("torch._utils._rebuild_");
      return is_tensor ? std::optional(Role::Optional) : std::nullopt;
    });
    if (open_objects_.size() == 1 || !is_module(*open_objects_.end()[-2])) {
      role_ = Role::Setting;
      add(joined(name, "__dict__"), Opaque{"a pickled module's code and other attributes"});
    }
    role_ = outer;
  }

  /// A `BytesIO` is what `torch.save` wrote into it, or else its bytes.
  void visit_stream(const Value& content, const std::string& name, int depth) {
    const auto bytes = PickledBytes::of(content, *file_);
    if (!bytes)
      fail("{} is damaged: the BytesIO \"{}\" has no bytes", file_->name, printable(name));
    count_use(*bytes, describe(name));
    if (const auto inner = open_inner_file(*bytes)) {
      const Bytes* outer_file = std::exchange(file_, &inner->file);
      const FindStorage* outer_storage = std::exchange(find_storage_, &inner->find_storage);
      visit(inner->root(), name, depth + 1);
      file_ = outer_file;
      find_storage_ = outer_storage;
      return;
    }
    add(name, Packed{"bytes", [stream = *bytes] {
                       const Bytes all = stream.read();
                       return ShardedTensor::of(TensorView::contiguous(
                           all.data.data(), DType::UInt8, {all.size()}, all.owner));
                     }});
  }

  std::optional<TorchSave> open_inner_file(const PickledBytes& bytes) {
    if (inner_file_bytes_ + bytes.stored_size() > kMaxInnerFileBytes) return std::nullopt;
    inner_file_bytes_ += bytes.stored_size();
    try {
      return TorchSave(bytes.read());
    } catch (const Error&) {
      return std::nullopt;
    }
  }

  /// The arguments are those of `_rebuild_from_type_v2`: function, class, its arguments, state.
  void visit_dtensor(Values arguments, const std::string& name) {
    // With slots, the state is a pair of the attributes and the slots.
    const Value* slots = arguments[3]->type == Type::Tuple && arguments[3]->items.size() == 2
                             ? arguments[3]->items[1]
                             : arguments[3];
    const Value* local = slots->at("_local_tensor");
    const Value* spec = slots->at("_spec");
    if (local != nullptr && local->is_call_of("torch._utils._rebuild_parameter") &&
        !local->arguments().empty()) {
      local = local->arguments()[0];
    }
    std::optional<RankShard> located;
    if (local != nullptr && spec != nullptr && arguments[2]->items.size() > 2 &&
        local->class_name().starts_with("torch._utils._rebuild_tensor")) {
      const Shape whole = pickle::integers_of(arguments[2]->items[2], describe(name));
      require_sane_shape(whole, describe(name));
      const auto values = view_of(tensor(local->class_name(), local->arguments(), name));
      if (values) located = locate_dtensor(*spec, whole, *values);
    }
    if (!located) {
      add(name, Opaque{"a DTensor that is not made of shards and replicas"});
      return;
    }
    const Stored entry =
        located->values.shape == located->shard.whole
            ? Stored(tensor_entry(located->values))
            : Opaque{"one rank's shard of a DTensor: name the folder that holds every rank's file"};
    contents_.shards[add(name, entry)] = std::move(*located);
  }

  void visit_call(const Value& call, const std::string& callable, const std::string& name,
                  int depth) {
    const Values arguments = call.arguments();
    // The keys and values that were set in the call's result.
    const Values added = Values(call.items).subspan(2);
    const Value* first = arguments.empty() ? nullptr : arguments[0];
    if (is_one_of(callable,
                  {"collections.OrderedDict", "collections.defaultdict", "collections.Counter"})) {
      if (first != nullptr && first->type == Type::Dict) visit_pairs(first->items, name, depth);
      if (first != nullptr && first->is_sequence()) {
        for (const Value* pair : first->items) {
          enter(0, depth);
          visit_pairs(pair->items, name, depth);
        }
      }
      visit_pairs(added, name, depth);
    } else if (callable.starts_with("torch._utils._rebuild_tensor")) {
      add(name, tensor(callable, arguments, name));
    } else if (first != nullptr &&
               is_one_of(callable, {"torch.Size", "torch._utils._rebuild_parameter",
                                    "torch._utils._rebuild_parameter_with_state",
                                    "torch._utils._rebuild_device_tensor_from_cpu_tensor"})) {
      visit(*first, name, depth + 1);
    } else if (callable == "torch._tensor._rebuild_from_type_v2" && arguments.size() == 4) {
      // A subclass of Tensor. Unless it only wraps others, its values are a plain tensor's.
      if (first->class_name().starts_with("torch._utils._rebuild_tensor")) {
        add(name, tensor(first->class_name(), arguments[2]->items, name));
      } else if (arguments[1]->class_name().ends_with(".DTensor")) {
        visit_dtensor(arguments, name);
      } else {
        add(name, Opaque{"a tensor of type " + arguments[1]->class_name()});
      }
    } else if (first != nullptr && first->is_sequence() &&
               is_one_of(callable, {"__builtin__.set", "__builtin__.frozenset", "builtins.set",
                                    "builtins.frozenset"})) {
      add_set(first->items, name, depth);
    } else if (callable.starts_with("pathlib.")) {
      for (const Value* part : arguments) enter(part->text.size(), depth);
      add(name, path_of(arguments));
    } else if (arguments.size() == 1 && first->type == Type::Int && !callable.empty() &&
               added.empty() && call.state == nullptr) {
      // The member of an enumeration.
      add(name, Plain{fmt::format("{}({})", callable, first->integer)});
    } else if (const auto text =
                   callable == "torch.device" ? literals(arguments, false, depth) : std::nullopt) {
      add(name, Plain{callable + *text});
    } else {
      add(name, Opaque{callable.empty() ? "an object" : "an object made by " + callable,
                       callable.starts_with("torch.")});
    }
  }

  /// The arguments are storage, offset, shape, strides, requires_grad, hooks, [dtype,] [flags].
  Stored tensor(const std::string& callable, Values arguments, const std::string& name) {
    const std::string tensor = fmt::format("tensor \"{}\"", printable(name));
    const std::string what = describe(name);
    const bool has_dtype = callable.ends_with("_v3");
    const auto id =
        arguments.size() >= (has_dtype ? 7 : 4) ? storage_id(*arguments[0]) : std::nullopt;
    if (!id || arguments[1]->type != Type::Int) fail("{} is damaged: it has no storage", what);
    const auto type = has_dtype ? torch_type(*arguments[6]) : id->type;
    if (!type) return Opaque{"a tensor of an unknown dtype"};
    const size_t flags = has_dtype ? 7 : 6;
    if (arguments.size() > flags && !arguments[flags]->items.empty()) {
      return Opaque{"a lazily negated or conjugated tensor"};
    }

    const Bytes storage = (*find_storage_)(id->key, tensor);
    TensorView view{.dtype = type->dtype,
                    .shape = pickle::integers_of(arguments[2], what),
                    .strides = pickle::integers_of(arguments[3], what),
                    .owner = storage.owner};
    require_sane_shape(view.shape, what);
    const int64_t offset = arguments[1]->integer;
    const int64_t stored = storage.size() / type->width();
    if (!stays_within(view, offset, stored)) {
      fail(
          "{} is damaged: shape {} with strides {} from element {} does not fit in its storage "
          "of {}",
          what, view.shape, view.strides, offset, counted(stored, "element"));
    }
    count_repeats(view.numel() - stored, what, view.shape);
    for (size_t d = 0; d < view.shape.size(); ++d) {
      if (view.shape[d] == 1 || view.numel() == 0) view.strides[d] = 0;  // Unused, so unchecked.
      if (type->complex) view.strides[d] *= 2;
    }
    view.data = reinterpret_cast<const std::byte*>(storage.data.data());
    if (view.numel() > 0) view.data += offset * type->width();
    if (type->complex) {
      view.shape.push_back(2);
      view.strides.push_back(1);
    }
    if (!type->packed.empty())
      return Packed{std::string(type->packed), tensor_entry(std::move(view))};
    return tensor_entry(std::move(view));
  }

  static bool stays_within(const TensorView& view, int64_t offset, int64_t stored) {
    if (view.strides.size() != view.shape.size()) return false;
    if (view.numel() == 0) return true;
    if (offset < 0 || offset >= stored) return false;
    int64_t room = stored - 1 - offset;
    for (size_t d = 0; d < view.shape.size(); ++d) {
      const int64_t steps = view.shape[d] - 1;
      if (steps == 0) continue;
      if (view.strides[d] < 0 || view.strides[d] > room / steps) return false;
      room -= steps * view.strides[d];
    }
    return true;
  }

  /// Of the pickle that is being visited, which may lie within another.
  const Bytes* file_;
  const FindStorage* find_storage_;
  Contents contents_;
  Role role_ = Role::Weight;
  /// The modules and records around the value that is being visited.
  std::vector<const Value*> open_objects_;
  std::map<std::string, int> repeats_;
  int64_t visits_ = 0;
  int64_t text_bytes_ = 0;
  int64_t repeated_elements_ = 0;
  int64_t inline_bytes_ = 0;
  int64_t inner_file_bytes_ = 0;
};

}  // namespace

std::optional<StorageId> storage_id(const Value& persistent) {
  if (persistent.type != Type::Persistent) return std::nullopt;
  // ("storage", class, key, device, elements[, view]); views of storages ended with torch 0.4.
  const auto& id = persistent.items[0]->items;
  if (id.size() < 5 || id[0]->text != "storage" || id[2]->type != Type::String ||
      id[4]->type != Type::Int || (id.size() > 5 && id[5]->type != Type::None)) {
    return std::nullopt;
  }
  return StorageId{id[2]->text, torch_type(*id[1]), id[4]->integer};
}

Contents flatten(const Value& value, const std::string& root, const Bytes& file,
                 const FindStorage& find_storage) {
  Flattener flattener(file, find_storage);
  flattener.visit(value, root, 0);
  return flattener.take();
}

}  // namespace rankwise
