#include "common/frameworks/zero.h"

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <set>
#include <utility>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/files/limits.h"
#include "common/frameworks/flat_buffer.h"
#include "common/frameworks/training_state.h"
#include "common/weights/torch_save.h"

namespace rankwise {
namespace {

using pickle::Type;
using pickle::Value;

constexpr int kMostRanks = 1 << 20;

/// What the reader takes in by itself, or says only where values lie.
constexpr std::array<std::string_view, 11> kConsumed = {"base_optimizer_state",
                                                        "optimizer_state_dict",
                                                        "single_partition_of_fp32_groups",
                                                        "fp32_flat_groups",
                                                        "zero_stage",
                                                        "partition_count",
                                                        "group_paddings",
                                                        "param_alignment_paddings",
                                                        "param_slice_mappings",
                                                        "ds_version",
                                                        "universal_checkpoint_info"};

const Value& required(const Value& dict, std::string_view key, const std::string& file) {
  const Value* value = dict.at(key);
  if (value == nullptr) {
    fail("{} lacks \"{}\", which DeepSpeed saves in every ZeRO file: save the checkpoint again",
         file, key);
  }
  return *value;
}

const Value* item(const Value* list, size_t index) {
  return list != nullptr && list->is_sequence() && index < list->items.size() ? list->items[index]
                                                                              : nullptr;
}

int64_t padding_in(const Value* number) {
  return number == nullptr ? 0 : std::clamp<int64_t>(number->integer, 0, kMaxElements);
}

/// One rank's part of one flat buffer.
struct Partition {
  TensorView master;
  /// What the optimizer's state may have beyond the master's length.
  int64_t padding = 0;
  std::map<std::string, Stored> state;
};

/// One flat buffer, in the files of all ranks.
struct Buffer {
  std::vector<Partition> partitions;
  /// After each weight.
  std::vector<int64_t> gaps;
};

/// A buffer's values on each rank: its master weights, or one key of their state.
using Column = std::shared_ptr<const std::vector<TensorView>>;

int64_t part_size(const Shape& shape, size_t ranks) {
  return (element_count(shape) + static_cast<int64_t>(ranks) - 1) / static_cast<int64_t>(ranks);
}

/// Stage 3 splits each weight, whose parts start at `offset` on every rank. The other stages split
/// the buffer, in which the weight starts at `offset`.
LazyTensor weight_in(Column column, bool splits_weights, Shape shape, int64_t offset,
                     int first_rank) {
  return [=, column = std::move(column), shape = std::move(shape)] {
    const int64_t size = part_size(shape, column->size());
    std::vector<Segment> segments;
    segments.reserve(column->size());
    for (const TensorView& values : *column) {
      segments.push_back({first_rank + static_cast<int>(segments.size()),
                          segments.empty() ? 0 : segments.back().end(),
                          splits_weights ? values.box({offset}, {size}) : values});
    }
    ShardedTensor tensor{shape, column->front().dtype};
    add_from_buffer(tensor, Region::whole(shape), segments, splits_weights ? 0 : offset);
    return tensor;
  };
}

class Reader {
 public:
  Reader(Contents& contents, std::span<const Bytes> files, int first_rank, size_t groups)
      : contents_(contents), files_(files), first_rank_(first_rank), buffers_(groups) {
    for (size_t rank = 0; rank < files.size(); ++rank) read(TorchSave(files[rank]), rank);
  }

  void add_group(size_t group, const std::vector<NamedShape>& weights) {
    const Buffer& buffer = buffers_[group];
    const std::vector<int64_t> offsets = offsets_in(buffer, weights);
    const auto in = [&](const Column& column, size_t i) {
      return weight_in(column, splits_weights_, weights[i].shape, offsets[i], first_rank_);
    };
    const Column masters =
        column_of(buffer, [](const Partition& part) { return std::optional(part.master); });
    for (size_t i = 0; i < weights.size(); ++i)
      contents_.add_master(weights[i].name, in(masters, i));

    std::set<std::string> keys;
    for (const Partition& part : buffer.partitions) {
      for (const auto& [key, entry] : part.state) keys.insert(key);
    }
    for (const std::string& key : keys) {
      const Column values =
          column_of(buffer, [&](const Partition& part) { return elements(part, key); });
      const Column scalars =
          column_of(buffer, [&](const Partition& part) { return scalar(part, key); });
      if (!values && !scalars) {
        keep_by_rank(group, key);
        continue;
      }
      for (size_t i = 0; i < weights.size(); ++i) {
        contents_.add_pieces(optimizer_state_name(key, weights[i].name),
                             values ? in(values, i) : replicated(scalars),
                             values ? Role::State : Role::Optional);
      }
    }
  }

 private:
  void read(const TorchSave& saved, size_t rank) {
    const std::string& file = saved.file.name;
    const Value& all = required(saved.root(), "optimizer_state_dict", file);
    if (all.at("ds_zero_partition_groups") != nullptr) {
      fail("{} holds experts that only some ranks share: convert it with ds_to_universal.py", file);
    }
    if (rank == 0) splits_weights_ = all.at("fp32_flat_groups") != nullptr;
    const Value& masters = required(
        all, splits_weights_ ? "fp32_flat_groups" : "single_partition_of_fp32_groups", file);
    const Value& optimizer =
        required(all, splits_weights_ ? "optimizer_state_dict" : "base_optimizer_state", file);
    if (!masters.is_sequence() || masters.items.size() != buffers_.size()) {
      fail("{} has {} where the model's file has {}: they are from different saves", file,
           counted(std::ssize(masters.items), "flat buffer"), buffers_.size());
    }
    for (size_t group = 0; group < buffers_.size(); ++group) {
      const Contents one = saved.contents(*masters.items[group], "master");
      const auto view =
          one.entries.contains("master") ? view_of(one.entries.at("master")) : std::nullopt;
      const auto master = view ? flattened(*view) : std::nullopt;
      if (!master) fail("{} is damaged: its flat buffer {} is not a flat tensor", file, group);
      Partition part{*master, padding_in(item(all.at("group_paddings"), group))};
      if (const Value* state = state_of(optimizer, group))
        part.state = saved.contents(*state).entries;
      buffers_[group].partitions.push_back(std::move(part));
      const Value* gaps = item(all.at("param_alignment_paddings"), group);
      if (rank > 0 || gaps == nullptr) continue;
      for (const Value* gap : gaps->items) buffers_[group].gaps.push_back(padding_in(gap));
    }
    add_settings(saved, all, optimizer, first_rank_ + static_cast<int>(rank));
  }

  /// With `elastic_checkpoint`, the optimizer is a list of states.
  static const Value* state_of(const Value& optimizer, size_t group) {
    const Value* states = optimizer.at("state");
    if (states == nullptr) return item(&optimizer, group);
    const auto pairs = states->pairs();
    for (size_t i = 0; i < pairs.size(); i += 2) {
      if (pairs[i]->type == Type::Int && std::cmp_equal(pairs[i]->integer, group))
        return pairs[i + 1];
    }
    return nullptr;
  }

  void add_settings(const TorchSave& saved, const Value& all, const Value& optimizer, int rank) {
    if (const Value* groups = optimizer.at("param_groups")) {
      for (auto& [name, entry] : saved.contents(*groups, "optimizer.param_groups").entries) {
        // These number the flat buffers.
        if (name.find(".params.") == std::string::npos)
          contents_.add_from_rank(rank, name, std::move(entry), Role::State);
      }
    }
    const auto pairs = all.pairs();
    for (size_t i = 0; i < pairs.size(); i += 2) {
      if (std::ranges::count(kConsumed, pairs[i]->text) > 0) continue;
      for (auto& [name, entry] :
           saved.contents(*pairs[i + 1], fmt::format("optimizer.{}", pairs[i]->text)).entries) {
        contents_.add_from_rank(rank, name, std::move(entry), Role::Optional);
      }
    }
  }

  /// Where each weight starts. Throws unless the weights fill the buffer.
  std::vector<int64_t> offsets_in(const Buffer& buffer,
                                  const std::vector<NamedShape>& weights) const {
    std::vector<int64_t> offsets;
    int64_t needed = 0;
    for (size_t i = 0; i < weights.size(); ++i) {
      offsets.push_back(needed);
      const Shape& shape = weights[i].shape;
      needed += splits_weights_ ? part_size(shape, files_.size()) : element_count(shape);
      needed = std::min(needed + (i < buffer.gaps.size() ? buffer.gaps[i] : 0), kMaxElements);
    }
    const auto refuse = [&](const std::string& holder, int64_t held) {
      fail(
          "{} {} in a flat buffer whose weights need {}: the files are from different saves, or "
          "the values were offloaded to NVMe",
          holder, counted(held, "element"), with_commas(needed));
    };
    int64_t held = 0;
    for (size_t rank = 0; rank < files_.size(); ++rank) {
      const int64_t size = buffer.partitions[rank].master.numel();
      if (splits_weights_ && size != needed) refuse(files_[rank].name + " has", size);
      held += size;
    }
    // Stages 1 and 2 pad a buffer to a multiple of twice the ranks.
    const int64_t unit = 2 * std::ssize(files_);
    if (!splits_weights_ && (held < needed || held > (needed + unit - 1) / unit * unit)) {
      refuse(files_[0].name + " and the other ranks' files have", held);
    }
    return offsets;
  }

  /// Null unless `view` gives something for every rank.
  template <typename View>
  static Column column_of(const Buffer& buffer, const View& view) {
    std::vector<TensorView> views;
    for (const Partition& part : buffer.partitions) {
      const std::optional<TensorView> values = view(part);
      if (!values) return nullptr;
      views.push_back(*values);
    }
    return std::make_shared<std::vector<TensorView>>(std::move(views));
  }

  /// State that has an element for each of the master's.
  static std::optional<TensorView> elements(const Partition& part, const std::string& key) {
    const auto view = part.state.contains(key) ? view_of(part.state.at(key)) : std::nullopt;
    const int64_t size = part.master.numel();
    if (!view || (view->shape != Shape{size} && view->shape != Shape{size + part.padding}))
      return std::nullopt;
    return flattened(view->box({0}, {size}));
  }

  static std::optional<TensorView> scalar(const Partition& part, const std::string& key) {
    if (!part.state.contains(key)) return std::nullopt;
    const Stored& entry = part.state.at(key);
    const auto* plain = std::get_if<Plain>(&entry);
    const auto view = plain != nullptr ? plain->number : view_of(entry);
    return view && view->shape.empty() ? view : std::nullopt;
  }

  LazyTensor replicated(const Column& scalars) const {
    return [scalars, first_rank = first_rank_] {
      ShardedTensor tensor{{}, scalars->front().dtype};
      int rank = first_rank;
      for (const TensorView& value : *scalars) tensor.pieces.push_back({rank++, {}, value});
      return tensor;
    };
  }

  /// For state that is not laid out as the weights are, such as a quantized optimizer's.
  void keep_by_rank(size_t group, const std::string& key) {
    int rank = first_rank_;
    for (const Partition& part : buffers_[group].partitions) {
      const std::string name = fmt::format("optimizer.rank_{}.state.{}.{}", rank++, group, key);
      if (part.state.contains(key)) contents_.add(name, part.state.at(key), Role::PerRank);
    }
  }

  Contents& contents_;
  std::span<const Bytes> files_;
  int first_rank_;
  std::vector<Buffer> buffers_;
  bool splits_weights_ = false;
};

}  // namespace

std::vector<NamedShape> named_shapes(const Value& dict, const std::string& file) {
  std::vector<NamedShape> shapes;
  const auto pairs = dict.pairs();
  for (size_t i = 0; i < pairs.size(); i += 2) {
    const std::string what = fmt::format("{}: tensor \"{}\"", file, printable(pairs[i]->text));
    shapes.push_back({std::string(pairs[i]->text), pickle::integers_of(pairs[i + 1], what)});
    require_sane_shape(shapes.back().shape, what);
  }
  return shapes;
}

int zero_partition_count(const Bytes& file) {
  const TorchSave saved(file);
  const Value& all = required(saved.root(), "optimizer_state_dict", file.name);
  const Value& counts = required(all, "partition_count", file.name);
  const int64_t count = counts.items.empty() ? counts.integer : counts.items[0]->integer;
  if (count < 1 || count > kMostRanks) {
    fail("{} is damaged: its partition_count is {}, and must be from 1 to {}", file.name, count,
         kMostRanks);
  }
  return static_cast<int>(count);
}

void add_zero_state(Contents& contents, const std::vector<std::vector<NamedShape>>& groups,
                    std::span<const Bytes> files, int first_rank) {
  Reader reader(contents, files, first_rank, groups.size());
  for (size_t group = 0; group < groups.size(); ++group) reader.add_group(group, groups[group]);
}

LazyTensor join_zero3_parts(const NamedShape& weight, const std::vector<TensorView>& parts,
                            const std::string& folder) {
  const int64_t size = part_size(weight.shape, parts.size());
  for (size_t rank = 0; rank < parts.size(); ++rank) {
    if (parts[rank].shape == Shape{size} && parts[rank].is_contiguous()) continue;
    fail(
        "{}: rank {} holds shape {} of tensor \"{}\", and its part has {}: the files are from "
        "different saves",
        folder, rank, parts[rank].shape, printable(weight.name), counted(size, "element"));
  }
  return weight_in(std::make_shared<std::vector<TensorView>>(parts), true, weight.shape, 0, 0);
}

}  // namespace rankwise
