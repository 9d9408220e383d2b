#include "common/frameworks/megatron_ranks.h"

#include <algorithm>
#include <array>
#include <map>
#include <utility>
#include <vector>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/frameworks/file_names.h"
#include "common/frameworks/megatron.h"
#include "common/frameworks/unnamed_masters.h"
#include "common/numeric/compare.h"
#include "common/sharding/shares.h"
#include "common/weights/torch_save.h"

namespace rankwise {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kModelFile = "model_optim_rng.pt";
constexpr std::string_view kOptimizerFile = "distrib_optim.pt";
constexpr int kReplicated = -1;

/// The dimension that tensor parallelism splits, by how a name ends.
constexpr std::array<std::pair<std::string_view, int>, 16> kSplits = {{
    {"word_embeddings.weight", 0},
    {"output_layer.weight", 0},
    {".linear_qkv.weight", 0},
    {".linear_qkv.bias", 0},
    {".linear_fc1.weight", 0},
    {".linear_fc1.bias", 0},
    {".linear_proj.weight", 1},
    {".linear_fc2.weight", 1},
    {".linear_proj.bias", kReplicated},
    {".linear_fc2.bias", kReplicated},
    {"layernorm.weight", kReplicated},
    {"layernorm.bias", kReplicated},
    {".layer_norm_weight", kReplicated},
    {".layer_norm_bias", kReplicated},
    {"position_embeddings.weight", kReplicated},
    {".router.weight", kReplicated},
}};

/// The numbers of `mp_rank_TT[_PPP][_EEE]`.
std::optional<std::vector<int>> coordinates_of(const std::string& name) {
  for (const char* pattern : {"mp_rank_#", "mp_rank_#_#", "mp_rank_#_#_#"}) {
    if (auto numbers = numbers_in(name, pattern)) return numbers;
  }
  return std::nullopt;
}

/// The number that follows `marker` in a name, such as a layer's.
struct Number {
  size_t at = 0;
  size_t length = 0;
  int value = 0;
};

std::optional<Number> number_after(const std::string& name, std::string_view marker) {
  const size_t found = name.find(marker);
  if (found == std::string::npos) return std::nullopt;
  const size_t at = found + marker.size();
  const std::string digits = name.substr(at, name.find('.', at) - at);
  const auto number = numbers_in(digits, "#");
  return number ? std::optional(Number{at, digits.size(), number->front()}) : std::nullopt;
}

int64_t count_of(const Contents& model, std::string_view marker) {
  int64_t count = 0;
  for (const auto& [name, entry] : model.entries) {
    if (const auto number = number_after(name, marker))
      count = std::max<int64_t>(count, number->value + 1);
  }
  return count;
}

std::string renumbered(std::string name, std::string_view marker, int64_t first) {
  const auto number = number_after(name, marker);
  return number ? name.replace(number->at, number->length, std::to_string(first + number->value))
                : name;
}

/// Of a decoder or an encoder.
constexpr std::string_view kLayer = "coder.layers.";
constexpr std::string_view kExpert = ".local_experts.";

struct Rank {
  std::string folder;
  int tp = 0;
  int pp = 0;
  int ep = 0;
  /// By virtual stage.
  std::map<int, Contents> models;
};

/// What one rank holds of a weight.
struct Held {
  int rank = 0;
  int tp = 0;
  TensorView values;
};

class Reader {
 public:
  Reader(fs::path folder, const DeclaredShard& declared)
      : folder_(std::move(folder)), declared_(declared) {}

  Contents read() {
    find_ranks();
    for (size_t i = 0; i < ranks_.size(); ++i) read_rank(static_cast<int>(i));
    collect_weights();
    drop_tied_head();
    for (const auto& [name, parts] : weights_) contents_.add(name, join(name, parts));
    contents_.framework = kMegatron;
    contents_.layout = fmt::format("tp={},pp={},ep={}", tp_, pp_, ep_);
    return std::move(contents_);
  }

 private:
  Contents open(const std::string& rank) const {
    return parse_torch_save(map_file(
        rank_file(folder_ / rank, std::string(kModelFile), "it holds that rank's weights")));
  }

  void find_ranks() {
    std::string first;
    std::vector<int> sizes;
    for (const std::string& name : names_in(folder_)) {
      const auto coordinates = coordinates_of(name);
      if (!coordinates) continue;
      if (first.empty()) {
        first = name;
        sizes.resize(coordinates->size());
      }
      if (coordinates->size() != sizes.size()) {
        fail("{} has both {} and {}, which are from different layouts: remove the older",
             printable(folder_.string()), first, name);
      }
      for (size_t i = 0; i < sizes.size(); ++i)
        sizes[i] = std::max(sizes[i], (*coordinates)[i] + 1);
    }
    const Contents sample = open(first);
    // A pipeline rank or an expert rank may come second. Only the last stage has the final norm.
    const bool has_only_experts = sizes.size() == 2 && count_of(sample, kExpert) > 0 &&
                                  (*coordinates_of(first))[1] == 0 &&
                                  sample.entries.contains("model.decoder.final_layernorm.weight");
    if (has_only_experts) sizes.insert(sizes.begin() + 1, 1);
    const bool names_stage = sizes.size() > 1 && !has_only_experts;
    const bool names_experts = sizes.size() == 3;
    sizes.resize(3, 1);
    // Without the arguments, nothing tells that the last rank is missing.
    tp_ = std::max(sizes[0], argument(sample, "tensor_model_parallel_size"));
    pp_ = std::max(sizes[1], names_stage ? argument(sample, "pipeline_model_parallel_size") : 1);
    ep_ = std::max(sizes[2], names_experts ? argument(sample, "expert_model_parallel_size") : 1);
    for (int pp = 0; pp < pp_; ++pp) {
      for (int ep = 0; ep < ep_; ++ep) {
        for (int tp = 0; tp < tp_; ++tp) {
          std::string name = fmt::format("mp_rank_{:02}", tp);
          if (names_stage) name += fmt::format("_{:03}", pp);
          if (names_experts) name += fmt::format("_{:03}", ep);
          rank_file(folder_, name,
                    fmt::format("the checkpoint has tp={}, pp={} and ep={}", tp_, pp_, ep_));
          ranks_.push_back({name, tp, pp, ep});
        }
      }
    }
  }

  static int argument(const Contents& file, const std::string& name) {
    const auto found = file.entries.find("args." + name);
    const auto* plain = found == file.entries.end() ? nullptr : std::get_if<Plain>(&found->second);
    const auto number = plain == nullptr ? std::nullopt : numbers_in(plain->text, "#");
    return number ? number->front() : 1;
  }

  void read_rank(int index) {
    Rank& rank = ranks_[index];
    const std::string optimizer = fmt::format("optimizer.{}.", rank.folder);
    for (auto& [name, entry] : open(rank.folder).entries) {
      const std::string key = name.substr(0, name.find('.'));
      const std::string rest = name.substr(std::min(key.size() + 1, name.size()));
      if (const auto chunk = numbers_in(key == "model" ? "model0" : key, "model#")) {
        rank.models[chunk->front()].add(rest, std::move(entry));
      } else if (key == "optimizer") {
        contents_.add(optimizer + rest, std::move(entry), Role::PerRank);
      } else {
        contents_.add_from_rank(index, name, std::move(entry), role_in_megatron(name));
      }
    }
    if (rank.models.empty()) {
      fail(
          "{} has no tensors under \"model\", where Megatron saves them: compare such files singly",
          printable((folder_ / rank.folder / kModelFile).string()));
    }
    find_unnamed_masters(contents_, optimizer + "fp32_from_fp16_params.", optimizer + "optimizer.",
                         index);
    for (const std::string& file : names_in(folder_ / rank.folder)) {
      if (file == kOptimizerFile) {
        add_distributed_optimizer(index, optimizer + "distributed.");
      } else if (file != kModelFile && file[0] != '.') {
        contents_.unread.push_back(rank.folder + "/" + file);
      }
    }
  }

  /// Its buffers are gathered over the data-parallel ranks.
  void add_distributed_optimizer(int index, const std::string& root) {
    constexpr std::string_view kMaster = ".param";
    contents_.add_all(parse_torch_save(map_file(folder_ / ranks_[index].folder / kOptimizerFile)),
                      root, Role::PerRank);
    for (const std::string& name : contents_.names_under(root)) {
      if (!name.ends_with(kMaster)) continue;
      UnnamedMaster master{.entry = name, .alignment = kMegatronAlignment, .rank = index};
      const std::string buffer = name.substr(0, name.size() - kMaster.size() + 1);
      for (const std::string& state : contents_.names_under(buffer)) {
        if (state != name) master.state[state.substr(buffer.size())] = state;
      }
      contents_.unnamed_masters.push_back(std::move(master));
    }
  }

  /// Each stage numbers its layers from 0, and each rank its experts.
  void collect_weights() {
    std::map<std::pair<int, int>, int64_t> first_layer;
    for (const Rank& rank : ranks_) {
      for (const auto& [chunk, model] : rank.models)
        first_layer[{chunk, rank.pp}] = count_of(model, kLayer);
    }
    int64_t layers = 0;
    for (auto& [stage, count] : first_layer) layers += std::exchange(count, layers);
    for (size_t i = 0; i < ranks_.size(); ++i) {
      Rank& rank = ranks_[i];
      for (auto& [chunk, model] : rank.models) {
        const int64_t first_expert = rank.ep * count_of(model, kExpert);
        for (auto& [local, entry] : model.entries) {
          const std::string name = renumbered(
              renumbered(local, kLayer, first_layer.at({chunk, rank.pp})), kExpert, first_expert);
          const auto values =
              name.find("._extra_state") == std::string::npos ? view_of(entry) : std::nullopt;
          if (values) {
            weights_[name].push_back({static_cast<int>(i), rank.tp, *values});
          } else {
            contents_.add_from_rank(static_cast<int>(i), name, std::move(entry), Role::Weight);
          }
        }
      }
    }
  }

  /// The last stage keeps a copy of a tied embedding, which the whole model does not have.
  void drop_tied_head() {
    const auto head = weights_.find("output_layer.weight");
    const auto embedding = weights_.find("embedding.word_embeddings.weight");
    if (head == weights_.end() || embedding == weights_.end() || pp_ == 1) return;
    const auto is_same = [](const Held& a, const Held& b) { return identical(a.values, b.values); };
    if (std::ranges::equal(head->second, embedding->second, is_same)) weights_.erase(head);
  }

  /// A gated MLP's first layer is two matrices, each split by itself.
  int blocks_of(const std::string& name, const TensorView& local) const {
    const size_t at = name.rfind(".linear_fc1.");
    if (at == std::string::npos) return 1;
    const auto second = weights_.find(name.substr(0, at) + ".linear_fc2.weight");
    const Shape shape = second == weights_.end() ? Shape() : second->second[0].values.shape;
    return shape.size() == 2 && local.shape[0] == 2 * shape[1] ? 2 : 1;
  }

  std::optional<Shard> shard_of(const std::string& name, const Held& part) const {
    const Shape& local = part.values.shape;
    const auto widened = [&](size_t dim) {
      Shape whole = local;
      whole[dim] *= tp_;
      return whole;
    };
    for (size_t dim = 0; dim < local.size(); ++dim) {
      if (auto shard = declared_(name, part.tp, local, widened(dim))) return shard;
    }
    const auto rule = std::ranges::find_if(
        kSplits, [&](const auto& split) { return name.ends_with(split.first); });
    if (rule == kSplits.end() || rule->second >= std::ssize(local)) return std::nullopt;
    if (rule->second == kReplicated) return whole_shard(local);
    const Split split{
        .axis = {tp_, 1}, .dim = rule->second, .blocks = blocks_of(name, part.values)};
    return narrowed(whole_shard(widened(rule->second)), split, part.tp);
  }

  Stored join(const std::string& name, const std::vector<Held>& parts) const {
    ShardedTensor tensor;
    for (const Held& part : parts) {
      if (part.values.shape != parts[0].values.shape) {
        fail("{}: tensor \"{}\" has shape {} in {} and {} in {}: they are from different saves",
             printable(folder_.string()), printable(name), parts[0].values.shape,
             ranks_[parts[0].rank].folder, part.values.shape, ranks_[part.rank].folder);
      }
      const auto shard = shard_of(name, part);
      if (!shard && !identical(part.values, parts[0].values)) {
        return Opaque{
            "a tensor that differs between ranks: say how it is split with --place GLOB=DIM"};
      }
      tensor.add(part.rank, shard.value_or(whole_shard(part.values.shape)), part.values);
    }
    return tensor_entry(std::move(tensor));
  }

  fs::path folder_;
  const DeclaredShard& declared_;
  int tp_ = 1;
  int pp_ = 1;
  int ep_ = 1;
  std::vector<Rank> ranks_;
  std::map<std::string, std::vector<Held>> weights_;
  Contents contents_;
};

}  // namespace

bool has_megatron_ranks(const fs::path& folder) {
  return std::ranges::any_of(
      names_in(folder), [](const std::string& name) { return coordinates_of(name).has_value(); });
}

Contents read_megatron_ranks(const fs::path& folder, const DeclaredShard& declared) {
  return Reader(folder, declared).read();
}

}  // namespace rankwise
