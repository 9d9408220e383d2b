#include "common/frameworks/deepspeed.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <utility>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/files/limits.h"
#include "common/frameworks/file_names.h"
#include "common/frameworks/training_state.h"
#include "common/frameworks/unnamed_masters.h"
#include "common/frameworks/zero.h"
#include "common/weights/torch_save.h"

namespace rankwise {
namespace {

namespace fs = std::filesystem;
using pickle::Type;
using pickle::Value;
using Names = std::vector<std::string>;

/// The keys of a model file that the reader takes in by itself.
constexpr std::array<std::string_view, 7> kConsumed = {
    "module",        "optimizer",   "param_shapes", "frozen_param_shapes", "frozen_param_fragments",
    "shared_params", "buffer_names"};
constexpr std::array<std::string_view, 7> kSettings = {"ds_config",
                                                       "ds_version",
                                                       "dp_world_size",
                                                       "mp_world_size",
                                                       "checkpoint_parallel_dimensions",
                                                       "universal_checkpoint_info",
                                                       "args"};

bool is_deepspeed_file(const std::string& name) {
  return name[0] != '.' &&
         (name.ends_with("model_states.pt") || name.ends_with("_optim_states.pt"));
}

bool is_placeholder(const Stored& entry) {
  const auto view = view_of(entry);
  return view && view->shape == Shape{0};
}

/// Null for None too.
const Value* member(const TorchSave& saved, std::string_view key) {
  const Value* value = saved.root().at(key);
  return value == nullptr || value->type == Type::None ? nullptr : value;
}

class Reader {
 public:
  Reader(std::string folder, const Names& names, const OpenRankFile& open)
      : folder_(std::move(folder)),
        names_(names),
        open_(open),
        unread_(names.begin(), names.end()) {}

  Contents read() {
    for (const std::string& name : names_) {
      if (name.find("expert_") != std::string::npos) refuse("experts, such as " + printable(name));
      is_zero3_ |= numbers_in(name, "zero_pp_rank_#_mp_rank_#_model_states.pt").has_value();
      has_optimizer_files_ |= name.ends_with("_optim_states.pt");
      if (name.starts_with("bf16_")) optimizer_prefix_ = "bf16_";
    }
    const TorchSave first(model_file(0, 0, "every DeepSpeed checkpoint has one"));
    const Value* count = member(first, "mp_world_size");
    const int64_t stages = count == nullptr ? 1 : count->integer;
    is_pipeline_ = member(first, "module") == nullptr;
    if (stages > 1 && !is_pipeline_)
      refuse(fmt::format("a model that {} tensor-parallel ranks share", stages));
    if (is_pipeline_) add_layers();
    add_stage(first, 0, stages);
    for (int stage = 1; stage < stages; ++stage) {
      add_stage(TorchSave(model_file(0, stage, fmt::format("the pipeline has {} stages", stages))),
                stage, stages);
    }
    contents_.framework = "DeepSpeed";
    contents_.layout =
        fmt::format("{} stages, {} partitions, ZeRO 3: {}", stages, partitions_, is_zero3_);
    contents_.unread.assign(unread_.begin(), unread_.end());
    return std::move(contents_);
  }

 private:
  [[noreturn]] void refuse(const std::string& what) const {
    fail(
        "{} holds {}, and its files do not say where their parts lie: compare them singly, or "
        "convert them first",
        folder_, what);
  }

  Bytes take(const std::string& name, const std::string& reason) {
    unread_.erase(name);
    return open_(name, reason);
  }

  Bytes model_file(int rank, int stage, const std::string& reason) {
    const std::string prefix = is_zero3_ ? fmt::format("zero_pp_rank_{}_", rank) : "";
    return take(fmt::format("{}mp_rank_{:02}_model_states.pt", prefix, stage), reason);
  }

  /// A layer's file has the names that are local to it.
  void add_layers() {
    for (const std::string& name : names_) {
      auto numbers = numbers_in(name, "layer_#-model_states.pt");
      if (!numbers) numbers = numbers_in(name, "layer_#-model_#-model_states.pt");
      if (!numbers) continue;
      if (numbers->size() > 1 && numbers->back() > 0)
        refuse("tensor-parallel layers, such as " + name);
      layers_.insert(numbers->front());
      contents_.add_all(parse_torch_save(take(name, "it was listed")),
                        fmt::format("{}.", numbers->front()));
    }
    if (layers_.empty())
      fail(
          "{} is a pipeline's checkpoint without a layer_NN-model_states.pt: copy those from the "
          "hosts that saved them",
          folder_);
    Names absent;
    for (int layer = 0; layer < *layers_.rbegin(); ++layer) {
      if (!layers_.contains(layer)) absent.push_back(layer_file(layer));
    }
    if (absent.empty()) return;
    contents_.notes.push_back(
        fmt::format("{} has no {}: such a layer is a function, or its file was lost", folder_,
                    fmt::join(absent, ", ")));
  }

  static std::string layer_file(int layer) {
    return fmt::format("layer_{:02}-model_states.pt", layer);
  }

  void add_stage(const TorchSave& saved, int stage, int64_t stages) {
    if (const Value* module = member(saved, "module")) contents_.add_all(saved.contents(*module));
    add_bookkeeping(saved, stage);
    if (const Value* optimizer = member(saved, "optimizer"))
      add_whole_optimizer(saved.contents(*optimizer), stage, stages);
    const Value* shapes = member(saved, "param_shapes");
    if (shapes != nullptr && (has_optimizer_files_ || is_zero3_)) {
      add_partitions(saved, *shapes, stage);
    } else if (shapes != nullptr && stage == 0) {
      contents_.notes.push_back(
          folder_ + " has no *_optim_states.pt: read the module's weights, and not their masters");
    }
    if (!is_zero3_) return;
    const std::set<std::string> buffers = buffers_of(saved);
    for (auto& [name, entry] : contents_.entries) {
      if (contents_.role_of(name) == Role::Weight && !partitioned_.contains(name) &&
          !buffers.contains(name) && is_placeholder(entry)) {
        entry = Opaque{"a ZeRO 3 placeholder whose values were not saved"};
      }
    }
  }

  static std::set<std::string> buffers_of(const TorchSave& saved) {
    std::set<std::string> names;
    if (const Value* list = member(saved, "buffer_names")) {
      for (const Value* name : list->items) names.emplace(name->text);
    }
    return names;
  }

  /// Step counts, the scheduler, and what the program added.
  void add_bookkeeping(const TorchSave& saved, int rank) {
    const auto pairs = saved.root().pairs();
    for (size_t i = 0; i < pairs.size(); i += 2) {
      const std::string key(pairs[i]->text);
      if (std::ranges::count(kConsumed, key) > 0) continue;
      const Role role = std::ranges::count(kSettings, key) > 0 ? Role::Setting : role_of_state(key);
      for (auto& [name, entry] : saved.contents(*pairs[i + 1], key).entries) {
        contents_.add_from_rank(rank, name, std::move(entry), role);
      }
    }
  }

  /// Without ZeRO, the state is torch's, which numbers the weights of each stage.
  void add_whole_optimizer(Contents optimizer, int stage, int64_t stages) {
    constexpr std::string_view kInner = "optimizer_state_dict.";
    const std::string root = stages > 1 ? fmt::format("optimizer.stage_{}.", stage) : "optimizer.";
    for (auto& [name, entry] : optimizer.entries) {
      contents_.add(root + name.substr(name.starts_with(kInner) ? kInner.size() : 0),
                    std::move(entry), Role::PerRank);
    }
    for (const char* masters : {"fp32_groups.", "fp32_groups_flat."}) {
      find_unnamed_masters(contents_, root + masters, root, stage);
    }
  }

  void add_partitions(const TorchSave& saved, const Value& shapes, int stage) {
    std::vector<std::vector<NamedShape>> groups;
    for (const Value* group : shapes.items) {
      groups.push_back(named_shapes(*group, saved.file.name));
      weight_count_ += groups.back().size();
      require_entry_count(weight_count_, saved.file.name);
    }
    const auto optimizer_file = [&](int rank, const std::string& reason) {
      return take(fmt::format("{}zero_pp_rank_{}_mp_rank_{:02}_optim_states.pt", optimizer_prefix_,
                              rank, stage),
                  reason);
    };
    std::vector<Bytes> files = {optimizer_file(0, "it holds rank 0's part of the master weights")};
    partitions_ = zero_partition_count(files[0]);
    const std::string reason = fmt::format("{} ranks saved this checkpoint", partitions_);
    for (int rank = 1; rank < partitions_; ++rank) files.push_back(optimizer_file(rank, reason));

    for (const auto& group : groups) {
      for (const NamedShape& weight : group) prepare_for_master(weight.name);
    }
    add_zero_state(contents_, groups, files, stage * partitions_);
    if (is_zero3_) add_other_ranks(saved, reason);
    add_ties(saved);
  }

  void prepare_for_master(const std::string& name) {
    const bool is_new = partitioned_.insert(name).second;
    if (is_zero3_ && is_new && contents_.entries.contains(name) &&
        is_placeholder(contents_.entries.at(name)))
      contents_.remove(name);
    if (!is_pipeline_) return;
    // The files of the layers that use a tied module hold it under their own numbers.
    if (name.starts_with("tied_modules.")) contents_.roles[name] = Role::Optional;
    const auto layer = numbers_in(name.substr(0, name.find('.')), "#");
    if (layer && !layers_.contains(layer->front())) {
      open_(layer_file(layer->front()),
            fmt::format("the optimizer has that layer's {}", printable(name)));
    }
  }

  /// In stage 3 every rank has a model file, with its part of the frozen weights.
  void add_other_ranks(const TorchSave& first, const std::string& reason) {
    const Value* shapes = member(first, "frozen_param_shapes");
    const auto frozen =
        shapes == nullptr ? std::vector<NamedShape>() : named_shapes(*shapes, first.file.name);
    std::map<std::string, std::vector<TensorView>> parts;
    const auto add_parts = [&](const TorchSave& saved) {
      const Value* fragments = member(saved, "frozen_param_fragments");
      const Contents held = fragments == nullptr ? Contents() : saved.contents(*fragments);
      for (const NamedShape& weight : frozen) {
        const auto part = held.entries.contains(weight.name) ? view_of(held.entries.at(weight.name))
                                                             : std::nullopt;
        if (!part)
          fail("{} lacks its part of tensor \"{}\": the files are from different saves",
               saved.file.name, printable(weight.name));
        parts[weight.name].push_back(*part);
      }
    };
    add_parts(first);
    for (int rank = 1; rank < partitions_; ++rank) {
      const TorchSave saved(model_file(rank, 0, reason));
      add_parts(saved);
      add_bookkeeping(saved, rank);
      const Value* module = member(saved, "module");
      for (const std::string& name :
           module == nullptr ? std::set<std::string>() : buffers_of(saved)) {
        const Value* buffer = module->at(name);
        if (buffer == nullptr) continue;
        for (auto& [key, entry] : saved.contents(*buffer, name).entries)
          contents_.add_from_rank(rank, key, std::move(entry), Role::Weight);
      }
    }
    for (const NamedShape& weight : frozen) {
      prepare_for_master(weight.name);
      contents_.add_master(weight.name, join_zero3_parts(weight, parts.at(weight.name), folder_));
    }
  }

  /// A weight with several names has its master under the first.
  void add_ties(const TorchSave& saved) {
    const Value* shared = member(saved, "shared_params");
    const auto pairs = shared == nullptr ? std::span<const Value* const>() : shared->pairs();
    for (size_t i = 0; i < pairs.size(); i += 2) {
      const std::string alias(pairs[i]->text);
      const std::string name(pairs[i + 1]->text);
      if (!partitioned_.contains(name) || partitioned_.contains(alias)) continue;
      prepare_for_master(alias);
      contents_.add_master(alias, std::get<LazyTensor>(contents_.entries.at(name)));
    }
  }

  std::string folder_;
  const Names& names_;
  const OpenRankFile& open_;
  std::set<std::string> unread_;
  bool is_zero3_ = false;
  bool is_pipeline_ = false;
  bool has_optimizer_files_ = false;
  std::string optimizer_prefix_;
  int partitions_ = 0;
  size_t weight_count_ = 0;
  std::set<int> layers_;
  /// The weights that were joined from partitions.
  std::set<std::string> partitioned_;
  Contents contents_;
};

std::optional<Contents> read_tag(const fs::path& folder) {
  Names names = names_in(folder);
  if (std::ranges::none_of(names, is_deepspeed_file)) return std::nullopt;
  std::erase_if(names, [](const std::string& name) { return name[0] == '.'; });
  return parse_deepspeed(printable(folder.string()), names,
                         [&](const std::string& name, const std::string& reason) {
                           return map_file(rank_file(folder, name, reason));
                         });
}

}  // namespace

Contents parse_deepspeed(const std::string& folder, const Names& names, const OpenRankFile& open) {
  return Reader(folder, names, open).read();
}

std::optional<Contents> read_deepspeed(const fs::path& folder) {
  std::error_code ignored;
  if (!fs::is_regular_file(folder / "latest", ignored)) return read_tag(folder);
  const std::string latest = printable((folder / "latest").string());
  const fs::path tag = file_within(folder, tag_in(folder / "latest"), latest);
  std::optional<Contents> contents = read_tag(tag);
  if (!contents) {
    fail("{} names {}, which has no *_model_states.pt: name the checkpoint's own folder", latest,
         printable(tag.string()));
  }
  contents->notes.push_back(
      fmt::format("read {}, the latest checkpoint there", printable(tag.string())));
  return contents;
}

void mark_zero3_placeholders(Contents& file) {
  if (!file.entries.contains("ds_version") || file.names_under("param_shapes.").empty()) return;
  for (const std::string& name : file.names_under("module.")) {
    Stored& entry = file.entries.at(name);
    if (is_placeholder(entry))
      entry = Opaque{"a ZeRO 3 placeholder: name the folder that holds every rank's files"};
  }
}

}  // namespace rankwise
