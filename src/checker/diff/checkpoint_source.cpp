#include "checker/diff/checkpoint_source.h"

#include <algorithm>
#include <utility>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/checkpoint/checkpoint.h"
#include "common/checkpoint/checkpoint_manifest.h"
#include "common/files/json_file.h"
#include "common/weights/distributed.h"
#include "common/weights/hf_folder.h"
#include "common/weights/weight_file.h"

namespace rankwise {
namespace {

namespace fs = std::filesystem;

CheckpointSource open_own(const fs::path& path) {
  const Checkpoint checkpoint = open_checkpoint(path);
  CheckpointSource source{.from_training = true};
  for (const std::string& name : checkpoint.names()) {
    source.contents.entries[name] =
        LazyTensor([checkpoint, name] { return checkpoint.tensor(name); });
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

CheckpointSource open_folder(const fs::path& folder) {
  if (find_checkpoint(folder)) return open_own(folder);
  if (auto contents = read_distributed(folder)) return {std::move(*contents)};
  if (auto contents = read_hf_folder(folder)) return with_config(std::move(*contents), folder);
  fail_for_no_weights(folder);
}

}  // namespace

CheckpointSource open_source(const fs::path& path) {
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) return open_folder(path);
  const Bytes file = map_file(path);
  const fs::path folder = path.has_parent_path() ? path.parent_path() : ".";
  const std::string name = path.filename().string();
  if (name.ends_with(".index.json")) return with_config(read_hf_index(path), folder);
  if (name == ".metadata" || name == kManifestName || name.ends_with(".distcp")) {
    fail("{} is only a part of a checkpoint: name its folder", file.name);
  }
  return {parse_weight_file(file)};
}

}  // namespace rankwise
