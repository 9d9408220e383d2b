#include "checker/diff/checkpoint_source.h"

#include <algorithm>
#include <utility>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/checkpoint/checkpoint.h"
#include "common/checkpoint/checkpoint_manifest.h"
#include "common/files/json_file.h"
#include "common/frameworks/deepspeed.h"
#include "common/frameworks/megatron.h"
#include "common/frameworks/rank_files.h"
#include "common/frameworks/trainer_folder.h"
#include "common/frameworks/training_state.h"
#include "common/weights/distributed.h"
#include "common/weights/hf_folder.h"
#include "common/weights/weight_file.h"

namespace rankwise {
namespace {

namespace fs = std::filesystem;

CheckpointSource open_own(const fs::path& path) {
  const Checkpoint checkpoint = open_checkpoint(path);
  CheckpointSource source;
  for (const std::string& name : checkpoint.names()) {
    source.contents.add(name, LazyTensor([checkpoint, name] { return checkpoint.tensor(name); }),
                        name.starts_with("optimizer.") ? Role::State : Role::Weight);
  }
  if (checkpoint.folder() != path) {
    source.contents.notes.push_back(fmt::format("read {}, the latest checkpoint there",
                                                printable(checkpoint.folder().string())));
  }
  return source;
}

CheckpointSource with_config(Contents contents, const fs::path& folder) {
  CheckpointSource source{std::move(contents)};
  if (!fs::exists(folder / "config.json")) return source;
  const nlohmann::json config = read_json(folder / "config.json");
  if (!config.is_object()) return source;
  // Left out, the key takes a default that depends on the model.
  if (const auto tie = config.value("tie_word_embeddings", nlohmann::json()); tie.is_boolean()) {
    source.ties_head = tie.get<bool>();
  } else if (config.value("model_type", nlohmann::json()) == "gpt2") {
    source.ties_head = true;
  }
  const std::string classes = config.value("architectures", nlohmann::json()).dump();
  source.has_head =
      classes.find("CausalLM") != std::string::npos || classes.find("LMHead") != std::string::npos;
  return source;
}

[[noreturn]] void fail_for_no_weights(const fs::path& folder) {
  std::vector<std::string> within = names_in(folder);
  std::erase_if(within,
                [&](auto& name) { return name[0] == '.' || !fs::is_directory(folder / name); });
  within.resize(std::min<size_t>(within.size(), 6));
  fail("{} holds no weights, checkpoint or recording{}", printable(folder.string()),
       within.empty() ? ""
                      : printable(fmt::format(": did you mean a folder in it ({})?",
                                              fmt::join(within, ", "))));
}

/// For a format in which any program may save anything. `common` is Megatron's common.pt.
CheckpointSource interpreted(Contents contents, const fs::path& common = {}) {
  if (has_torch_dist_keys(contents)) {
    return {from_torch_dist(std::move(contents),
                            fs::exists(common) ? parse_weight_file(map_file(common)) : Contents())};
  }
  mark_zero3_placeholders(contents);
  mark_training_state(contents);
  return {std::move(contents)};
}

bool holds_only_an_adapter(const fs::path& folder) {
  const std::vector<std::string> names = names_in(folder);
  const auto has = [&](std::string_view start) {
    return std::ranges::any_of(names,
                               [&](const std::string& name) { return name.starts_with(start); });
  };
  return has("adapter_model.") && !has("model") && !has("pytorch_model");
}

CheckpointSource open_folder(const fs::path& folder, const DeclaredShard& declared) {
  if (find_checkpoint(folder)) return open_own(folder);
  if (auto contents = read_distributed(folder))
    return interpreted(std::move(*contents), folder / "common.pt");
  if (auto contents = read_trainer_folder(folder)) {
    CheckpointSource source =
        with_config(std::move(*contents), has_hf_weights(folder) ? folder : folder / "model");
    source.is_adapter = holds_only_an_adapter(folder);
    return source;
  }
  if (has_megatron_ranks(folder))
    return {.contents = read_megatron_ranks(folder, declared), .takes_placements = true};
  if (const auto iteration = latest_megatron_iteration(folder)) {
    CheckpointSource source = open_folder(*iteration, declared);
    source.contents.notes.push_back(
        fmt::format("read {}, the latest checkpoint there", printable(iteration->string())));
    return source;
  }
  if (auto contents = read_rank_files(folder)) return {std::move(*contents)};
  // This names the files of weights that cannot be read, if there are any.
  read_hf_folder(folder);
  fail_for_no_weights(folder);
}

}  // namespace

CheckpointSource open_source(const fs::path& path, const DeclaredShard& declared) {
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) return open_folder(path, declared);
  const Bytes file = map_file(path);
  const fs::path folder = path.has_parent_path() ? path.parent_path() : ".";
  const std::string name = path.filename().string();
  if (name.ends_with(".index.json")) return with_config(read_hf_index(path), folder);
  if (name == ".metadata" || name == kManifestName || name.ends_with(".distcp")) {
    fail("{} is only a part of a checkpoint: name its folder", file.name);
  }
  CheckpointSource source = interpreted(parse_weight_file(file));
  source.is_adapter = name.starts_with("adapter_model.");
  return source;
}

}  // namespace rankwise
