#include "common/frameworks/megatron.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <ranges>
#include <utility>
#include <vector>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/files/limits.h"
#include "common/files/mapped_file.h"
#include "common/frameworks/file_names.h"
#include "common/frameworks/training_state.h"
#include "common/frameworks/unnamed_masters.h"

namespace rankwise {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kShard = "/shard_";
constexpr size_t kAbsent = std::string::npos;

bool has(std::string_view name, std::string_view part) { return name.find(part) != kAbsent; }

/// `name` with `index` at the first place where a stack of layers or experts has none.
std::optional<std::string> with_index(std::string name, std::string_view index) {
  constexpr std::string_view kLayers = "coder.layers.";
  constexpr std::string_view kExperts = ".experts.experts.";
  if (const size_t at = name.find(kLayers);
      at != kAbsent && std::isdigit(static_cast<uint8_t>(name[at + kLayers.size()])) == 0) {
    return name.insert(at + kLayers.size(), fmt::format("{}.", index));
  }
  const size_t at = name.find(kExperts);
  if (at == kAbsent) return std::nullopt;
  return name.replace(at, kExperts.size(), fmt::format(".experts.local_experts.{}.", index));
}

/// Adds `tensor`, or each of its slices along the first dimension if it is a stack.
void add_unstacked(Contents& contents, const std::string& name, ShardedTensor tensor) {
  if (!with_index(name, "0") || tensor.shape.empty())
    return contents.add(name, tensor_entry(std::move(tensor)));
  require_entry_count(contents.entries.size() + tensor.shape[0],
                      fmt::format("the checkpoint with the stack \"{}\"", printable(name)));
  const auto inner = [](const Shape& numbers) { return Shape(numbers.begin() + 1, numbers.end()); };
  std::vector<ShardedTensor> slices(tensor.shape[0], {inner(tensor.shape), tensor.dtype});
  for (const Piece& piece : tensor.pieces) {
    for (int64_t i = 0; i < piece.values.shape[0]; ++i) {
      TensorView slice = piece.values.box({i}, inner(piece.values.shape));
      slice.strides = inner(slice.strides);
      slices[piece.origin[0] + i].pieces.push_back(
          {piece.rank, inner(piece.origin), std::move(slice)});
    }
  }
  for (size_t i = 0; i < slices.size(); ++i)
    add_unstacked(contents, *with_index(name, std::to_string(i)), std::move(slices[i]));
}

/// An object is stored as the list `KEY/shard_OFFSETS_SHAPE`, such as "shard_1.0_2.4" for expert 0
/// of 4 in layer 1 of 2. Returns the model's name for what is within it, unless the offsets are
/// ranks.
std::string object_name(const std::string& stored) {
  const size_t start = stored.find(kShard);
  const size_t divider = start == kAbsent ? kAbsent : stored.find('_', start + kShard.size());
  if (divider == kAbsent) return stored;
  std::string key = stored.substr(0, start);
  std::string_view offsets =
      std::string_view(stored).substr(0, divider).substr(start + kShard.size());
  std::string_view rest = std::string_view(stored).substr(divider + 1);
  const auto next = [](std::string_view& text) {
    const std::string_view part = text.substr(0, text.find('.'));
    text.remove_prefix(std::min(part.size() + 1, text.size()));
    return part;
  };
  while (!offsets.empty()) {
    const auto indexed = with_index(key, next(offsets));
    if (next(rest) != "1" && !indexed) return stored;
    key = indexed.value_or(key);
  }
  if (next(rest) != "0") return stored;
  if (key == "common_state" && !rest.empty()) return std::string(rest);
  return rest.empty() ? key : fmt::format("{}.{}", key, rest);
}

/// A chunk of a bucket is a weight, the padding up to the next, or the part of either that one
/// data-parallel rank holds.
std::vector<Range> padding_in(ShardedTensor bucket) {
  if (bucket.shape.size() != 1) return {};
  std::vector<Piece>& chunks = bucket.pieces;
  std::ranges::sort(chunks, {}, &Piece::origin);
  std::vector<Range> padding;
  for (size_t i = 1; i < chunks.size(); ++i) {
    const int64_t begin = chunks[i].origin[0];
    const int64_t end = begin + chunks[i].values.shape[0];
    const bool continues = chunks[i].rank != chunks[i - 1].rank;
    const bool follows_padding = !padding.empty() && padding.back().end == begin;
    if (begin % kMegatronAlignment == 0 || (continues && !follows_padding)) continue;
    const int64_t boundary = begin + kMegatronAlignment - begin % kMegatronAlignment;
    const bool is_cut_short = i + 1 < chunks.size() && chunks[i + 1].rank != chunks[i].rank;
    // Weights that are not aligned have no padding between them.
    if (end > boundary || (end < boundary && !is_cut_short)) return {};
    padding.push_back({begin, end});
  }
  return padding;
}

/// Optimizers that are chained, as for experts, put "chained_N." before their keys.
std::string_view unchained(std::string_view name) {
  while (name.starts_with("chained_") && has(name, ".")) name.remove_prefix(name.find('.') + 1);
  return name;
}

/// The one name for settings that each way of sharding the optimizer keeps elsewhere.
std::string with_usual_root(const std::string& name) {
  for (const std::string_view root :
       {"optimizer.optimizer.", "optimizer.distributed.dp_group_idx_0.optimizer."}) {
    if (name.starts_with(root)) return "optimizer." + name.substr(root.size());
  }
  return name;
}

class Namer {
 public:
  explicit Namer(Contents& contents) : contents_(contents) {}

  void add(const std::string& name, Stored entry, bool is_object) {
    const std::string_view bare = unchained(name);
    auto* tensor = std::get_if<LazyTensor>(&entry);
    if (has(name, "._extra_state") || (!is_object && !bare.starts_with("optimizer."))) {
      contents_.add(name, std::move(entry));
    } else if (tensor != nullptr && !is_object && has(name, ".bucket_idx_")) {
      add_bucket(name, std::move(*tensor));
    } else if (constexpr std::string_view kState = "optimizer.state.";
               tensor != nullptr && !is_object && bare.starts_with(kState)) {
      add_state(bare.substr(kState.size()), std::move(*tensor));
    } else {
      const std::string usual = with_usual_root(name);
      contents_.add(usual, std::move(entry), role_in_megatron(usual));
    }
  }

  /// After the weights have been added.
  void finish() {
    for (auto& [name, master] : masters_) contents_.add_master(name, std::move(master));
    for (auto& [bucket, master] : buckets_) {
      if (master.entry.empty()) continue;
      blank_padding(contents_, master);
      contents_.unnamed_masters.push_back(std::move(master));
    }
  }

 private:
  /// `path` is KEY.WEIGHT.
  void add_state(std::string_view path, LazyTensor tensor) {
    const std::string_view key = path.substr(0, path.find('.'));
    const std::string_view weight = path.substr(std::min(key.size() + 1, path.size()));
    // A precision-aware optimizer keeps only the bits that the weight lacks, as integers.
    if ((key == "param" || key == "fp32_param") && is_floating(tensor().dtype)) {
      masters_.emplace_back(weight, std::move(tensor));
    } else {
      contents_.add(optimizer_state_name(key, weight), std::move(tensor), Role::State);
    }
  }

  void add_bucket(const std::string& name, LazyTensor tensor) {
    const size_t dot = name.rfind('.');
    UnnamedMaster& master = buckets_[name.substr(0, dot)];
    master.alignment = kMegatronAlignment;
    if (name.ends_with(".param")) {
      master.entry = name;
      ShardedTensor bucket = tensor();
      contents_.layout += fmt::format("{} {} ", name, bucket.shape);
      master.padding = padding_in(std::move(bucket));
    } else {
      master.state[name.substr(dot + 1)] = name;
    }
    contents_.add(name, std::move(tensor), Role::PerRank);
  }

  Contents& contents_;
  std::vector<std::pair<std::string, LazyTensor>> masters_;
  std::map<std::string, UnnamedMaster> buckets_;
};

}  // namespace

std::optional<fs::path> latest_megatron_iteration(const fs::path& folder) {
  const fs::path tracker = folder / "latest_checkpointed_iteration.txt";
  std::error_code ignored;
  if (!fs::exists(tracker, ignored)) return std::nullopt;
  const std::string tag = tag_in(tracker);
  if (tag != "release" && tag.find_first_not_of("0123456789") != kAbsent) {
    fail("{} says \"{}\", and must hold a number or \"release\": name the iteration's own folder",
         printable(tracker.string()), printable(tag));
  }
  const std::string name = tag == "release" ? tag : fmt::format("iter_{:0>7}", tag);
  return file_within(folder, name, printable(tracker.string()));
}

Role role_in_megatron(const std::string& name) {
  if (name.starts_with("args.") || name == "args" || name.starts_with("content_metadata.") ||
      name == "checkpoint_version" || has(name, "per_bucket_numel") ||
      name.ends_with("param_state_sharding_type")) {
    return Role::Setting;
  }
  // Which of an optimizer's settings are kept, and where, depends on how it is sharded.
  if (unchained(name).starts_with("optimizer."))
    return has(name, ".params.") ? Role::Setting : Role::Optional;
  return has(name, kShard) || role_of_state(name) == Role::PerRank ? Role::PerRank : Role::State;
}

bool has_torch_dist_keys(const Contents& contents) {
  return std::ranges::any_of(std::views::keys(contents.entries), [](const std::string& name) {
    return has(name, "coder.layers.self_attention.linear_") ||
           name.starts_with("common_state/shard_") || has(name, "._extra_state/shard_");
  });
}

Contents from_torch_dist(Contents stored, Contents common) {
  Contents contents{.notes = stored.notes,
                    .unread = stored.unread,
                    .framework = std::string(kMegatron),
                    .drops_ties = stored.drops_ties};
  Contents unstacked;
  Namer namer(contents);
  for (auto& [name, entry] : stored.entries) {
    const auto* tensor = std::get_if<LazyTensor>(&entry);
    if (has(name, kShard)) {
      namer.add(object_name(name), std::move(entry), true);
    } else if (tensor != nullptr && with_index(name, "0")) {
      add_unstacked(unstacked, name, (*tensor)());
    } else {
      namer.add(name, std::move(entry), false);
    }
  }
  for (auto& [name, entry] : unstacked.entries) namer.add(name, std::move(entry), false);
  for (auto& [name, entry] : common.entries) namer.add(name, std::move(entry), true);
  namer.finish();
  // The generators' keys tell how many ranks there are of each kind.
  for (const std::string& name : contents.names_under("rng_state")) {
    if (name.ends_with(".torch_rng_state")) contents.layout += name;
  }
  return contents;
}

}  // namespace rankwise
