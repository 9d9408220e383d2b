#include "common/weights/distributed.h"

#include <algorithm>
#include <charconv>
#include <map>
#include <memory>
#include <utility>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/files/json_file.h"
#include "common/files/limits.h"
#include "common/sharding/region.h"
#include "common/weights/pickle.h"
#include "common/weights/safetensors.h"
#include "common/weights/torch_objects.h"
#include "common/weights/torch_save.h"

namespace rankwise {
namespace {

namespace fs = std::filesystem;
using pickle::Type;
using pickle::Value;

/// The first number in "__3_0.distcp" or "shard-00004-model-00001-of-00001.safetensors".
int number_in(std::string_view name) {
  name.remove_prefix(std::min(name.find_first_of("0123456789"), name.size()));
  int number = 0;
  std::from_chars(name.data(), name.data() + name.size(), number);
  return number;
}

/// One piece of a tensor, whose bytes are parsed only when it is needed.
struct Chunk {
  int rank = 0;
  Region region;
  /// What torch.save wrote of it, unless `values` are known.
  Bytes saved;
  std::optional<TensorView> values;
};

struct ChunkedTensor {
  Shape shape;
  DType dtype = DType::Float32;
  std::string_view packed;
  std::vector<Chunk> chunks;

  ShardedTensor assemble(const std::string& name) const {
    ShardedTensor tensor{shape, dtype};
    for (const Chunk& chunk : chunks) {
      const auto values = chunk.values ? chunk.values : tensor_in(chunk.saved, name);
      if (!values || values->dtype != dtype || values->shape != chunk.region.shape) {
        fail("{} is not the {} chunk {} that the metadata describes: they are from different saves",
             chunk.saved.name, name_of(dtype), chunk.region.text());
      }
      tensor.pieces.push_back({chunk.rank, chunk.region.origin, *values});
    }
    return tensor;
  }

  static std::optional<TensorView> tensor_in(const Bytes& saved, const std::string& name) {
    const Contents contents = parse_torch_save(saved, name);
    if (contents.entries.size() != 1) return std::nullopt;
    const Stored& entry = contents.entries.begin()->second;
    const auto* packed = std::get_if<Packed>(&entry);
    return view_of(packed == nullptr ? entry : packed->bytes);
  }
};

void add_lazily(std::map<std::string, ChunkedTensor> tensors, Contents& contents) {
  for (auto& [name, chunked] : tensors) {
    const std::string packed(chunked.packed);
    LazyTensor lazy = [name = name, tensor = std::move(chunked)] { return tensor.assemble(name); };
    contents.entries[name] =
        packed.empty() ? Stored(std::move(lazy)) : Packed{packed, std::move(lazy)};
  }
}

/// Follows the Metadata objects of torch/distributed/checkpoint/metadata.py.
class Reader {
 public:
  explicit Reader(const OpenDataFile& open) : open_(open) {}

  void add(const Bytes& metadata) {
    refuse_failed_download(metadata);
    file_ = metadata.name;
    const pickle::Document document(metadata);
    const auto& storage = field(document.root(), "storage_data", Type::Dict).items;
    locations_.clear();
    for (size_t i = 0; i < storage.size(); i += 2) {
      const Value* offset = storage[i]->find("offset");
      const bool has_offset = offset != nullptr && offset->type != Type::None;
      locations_[{field(*storage[i], "fqn", Type::String).text,
                  has_offset ? pickle::integers_of(offset, file_) : Shape()}] = storage[i + 1];
    }
    const auto& items = field(document.root(), "state_dict_metadata", Type::Dict).items;
    for (size_t i = 0; i < items.size(); i += 2) {
      const std::string name(items[i]->text);
      if (items[i + 1]->class_name().ends_with(".BytesStorageMetadata")) {
        Contents object = parse_torch_save(locate(name, {}).saved, name);
        contents_.entries.merge(object.entries);
        contents_.roles.merge(object.roles);
      } else {
        add_tensor(name, *items[i + 1]);
      }
      require_entry_count(contents_.entries.size() + tensors_.size(), file_);
    }
  }

  Contents finish() {
    add_lazily(std::move(tensors_), contents_);
    return std::move(contents_);
  }

 private:
  const Value& field(const Value& object, std::string_view name, Type type) const {
    const Value* value = object.find(name);
    if (value == nullptr || value->type != type) {
      fail(
          "{} is damaged, or not the metadata of a distributed checkpoint: it lacks a valid \"{}\"",
          file_, name);
    }
    return *value;
  }

  std::optional<TorchType> type_of(const Value& description) const {
    const Value& properties = field(description, "properties", Type::Object);
    const Value* state = properties.state;
    const bool is_tuple = state != nullptr && state->type == Type::Tuple && !state->items.empty();
    return torch_type(is_tuple ? *state->items[0] : field(properties, "dtype", Type::Global));
  }

  void add_tensor(const std::string& name, const Value& description) {
    const std::string what = fmt::format("{}: tensor \"{}\"", file_, printable(name));
    const auto type = type_of(description);
    if (!type) {
      contents_.entries[name] = Opaque{"a tensor of an unknown dtype"};
      return;
    }
    const auto numbers = [&](const Value& object, std::string_view key, int64_t complex_part) {
      Shape values = pickle::integers_of(object.find(key), what);
      if (type->complex) values.push_back(complex_part);
      require_sane_shape(values, what);
      return values;
    };
    const Shape shape = numbers(description, "size", 2);
    ChunkedTensor& tensor =
        tensors_.try_emplace(name, ChunkedTensor{shape, type->dtype, type->packed}).first->second;
    if (tensor.shape != shape) {
      fail("{} has shape {} here, and {} on another rank", what, shape, tensor.shape);
    }
    for (const Value* box : field(description, "chunks", Type::List).items) {
      if (++chunk_count_ > pickle::kMaxValues) fail("{} lists too many chunks", file_);
      const Region region{numbers(*box, "offsets", 0), numbers(*box, "sizes", 2)};
      if (element_count(region.shape) == 0) continue;
      if (!region.lies_within(shape)) {
        fail("{} has a chunk of shape {} at {}, outside its shape {}", what, region.shape,
             region.origin, shape);
      }
      tensor.chunks.push_back(locate(name, pickle::integers_of(box->find("offsets"), what)));
      tensor.chunks.back().region = region;
    }
  }

  Chunk locate(const std::string& name, const Shape& offset) {
    const std::string what = fmt::format("tensor \"{}\"", printable(name));
    const auto found = locations_.find({name, offset});
    if (found == locations_.end()) {
      fail("{} is damaged: it does not say where the chunk at {} of {} is", file_, offset, what);
    }
    const Value& location = *found->second;
    if (const Value* transforms = location.find("transform_descriptors");
        transforms != nullptr && !transforms->items.empty()) {
      fail("{}: {} was saved through the extension {}: save it without", file_, what,
           printable(transforms->items[0]->text));
    }
    const std::string_view file_name = field(location, "relative_path", Type::String).text;
    const DataFile& file = data_file(file_name);
    Chunk chunk{.rank = number_in(file_name), .saved = {.name = file.bytes.name}};
    if (!file.safetensors) {
      chunk.saved = file.bytes.slice(field(location, "offset", Type::Int).integer,
                                     field(location, "length", Type::Int).integer, what);
    } else if (file.safetensors->tensors.contains(name)) {
      chunk.values = file.safetensors->tensors.at(name);
    } else {
      fail("{} lacks {}, which {} puts there", file.bytes.name, what, file_);
    }
    chunk.saved.name += fmt::format(" ({})", what);
    return chunk;
  }

  struct DataFile {
    Bytes bytes;
    std::optional<Safetensors> safetensors;
  };

  const DataFile& data_file(std::string_view name) {
    const auto [found, added] = data_files_.try_emplace(std::string(name));
    DataFile& file = found->second;
    if (added) {
      file.bytes = open_(name);
      if (!file.bytes.data.empty()) refuse_failed_download(file.bytes);
      if (looks_like_safetensors(file.bytes.data)) file.safetensors = parse_safetensors(file.bytes);
    }
    return file;
  }

  const OpenDataFile& open_;
  /// The metadata that is being read, and where it puts each name's chunk at an offset.
  std::string file_;
  std::map<std::pair<std::string_view, Shape>, const Value*> locations_;

  std::map<std::string, DataFile> data_files_;
  std::map<std::string, ChunkedTensor> tensors_;
  int64_t chunk_count_ = 0;
  Contents contents_;
};

/// HuggingFaceStorageWriter leaves no metadata: each rank's files say where their tensors lie, and
/// a tensor ends where its last chunk does.
Contents read_rank_safetensors(const fs::path& folder, const std::vector<std::string>& files) {
  using Kind = nlohmann::json::value_t;
  Contents contents;
  std::map<std::string, ChunkedTensor> tensors;
  for (const std::string& file_name : files) {
    const Bytes bytes = map_file(folder / file_name);
    Safetensors file = parse_safetensors(bytes);
    const std::string what = "DCP_SHARDING_INFO in " + bytes.name;
    const auto origins = parse_json(file.metadata["DCP_SHARDING_INFO"], what);
    for (const auto& [name, dtype] : file.unsupported) {
      contents.entries[name] = Opaque{"a tensor of the packed dtype " + dtype};
    }
    for (const auto& [name, values] : file.tensors) {
      const auto& place = member(origins, name, Kind::object, what);
      const Shape origin = counts_of(member(place, "saved_offsets", Kind::array, what), what);
      require_sane_shape(origin, what);
      auto& tensor =
          tensors.try_emplace(name, ChunkedTensor{values.shape, values.dtype}).first->second;
      if (origin.size() != values.shape.size() || origin.size() != tensor.shape.size()) {
        fail("{} gives tensor \"{}\" other dimensions than it has", what, printable(name));
      }
      if (values.numel() == 0) continue;
      for (size_t d = 0; d < origin.size(); ++d) {
        tensor.shape[d] = std::max(tensor.shape[d], origin[d] + values.shape[d]);
      }
      require_sane_shape(tensor.shape, what);
      tensor.chunks.push_back({number_in(file_name) - 1, {origin, values.shape}, bytes, values});
    }
  }
  add_lazily(std::move(tensors), contents);
  return contents;
}

}  // namespace

Contents parse_distributed(const std::vector<Bytes>& metadata, const OpenDataFile& open) {
  Reader reader(open);
  for (const Bytes& file : metadata) reader.add(file);
  return reader.finish();
}

std::optional<Contents> read_distributed(const fs::path& folder) {
  const std::vector<std::string> names = names_in(folder);
  const auto named = [&](std::string_view start, std::string_view end) {
    std::vector<std::string> found = names;
    std::erase_if(found,
                  [&](auto& name) { return !name.starts_with(start) || !name.ends_with(end); });
    return found;
  };
  std::vector<Bytes> metadata;
  const bool has_one = std::ranges::binary_search(names, ".metadata");
  for (const std::string& name :
       has_one ? std::vector<std::string>{".metadata"} : named("__", ".metadata")) {
    metadata.push_back(map_file(folder / name));
  }
  if (!metadata.empty()) {
    return parse_distributed(metadata, [&](std::string_view name) {
      return map_file(file_within(folder, name, "the checkpoint's metadata"));
    });
  }
  if (!named("", ".distcp").empty()) {
    fail(
        "{} has .distcp files but no .metadata: the save did not finish, or a copy left that "
        "hidden file out",
        printable(folder.string()));
  }
  const auto of_ranks = named("shard-", ".safetensors");
  if (of_ranks.empty() ||
      !read_safetensors(folder / of_ranks[0]).metadata.contains("DCP_SHARDING_INFO")) {
    return std::nullopt;
  }
  return read_rank_safetensors(folder, of_ranks);
}

}  // namespace rankwise
