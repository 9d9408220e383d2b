#include "engine/data/hub.h"

#include <algorithm>
#include <cctype>
#include <optional>
#include <string_view>
#include <vector>

#include "common/base/environment.h"
#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/files/json_file.h"
#include "common/files/text_file.h"
#include "engine/data/python_step.h"
#include "engine/data/tokenizer.h"

namespace rankwise {
namespace {

namespace fs = std::filesystem;

bool present(const fs::path& path) {
  std::error_code error;
  return fs::exists(path, error);
}

bool could_be_hub_name(std::string_view name) {
  const auto letter = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  const auto allowed = [&](char c) { return letter(c) || c == '-' || c == '.' || c == '/'; };
  return !name.empty() && letter(name.front()) && letter(name.back()) &&
         std::ranges::all_of(name, allowed) && std::ranges::count(name, '/') <= 1;
}

bool has_weights(const fs::path& snapshot, const std::string& file) {
  if (present(snapshot / file)) return true;
  const fs::path index = snapshot / (file + ".index.json");
  if (!present(index)) return false;
  return std::ranges::all_of(
      read_json(index).value("weight_map", nlohmann::json()), [&](const nlohmann::json& shard) {
        return shard.is_string() && present(snapshot / shard.get<std::string>());
      });
}

/// The layout is that of huggingface_hub's guide "Understand caching".
std::optional<fs::path> cached_snapshot(std::string name, bool with_weights) {
  if (const size_t slash = name.find('/'); slash != std::string::npos) name.replace(slash, 1, "--");
  const fs::path home = environment_variable("HF_HOME", user_cache_folder() / "huggingface");
  const fs::path repository =
      fs::path(environment_variable("HF_HUB_CACHE", home / "hub")) / ("models--" + name);
  if (!present(repository / "refs/main")) return std::nullopt;
  const std::string revision = read_text(repository / "refs/main");
  const fs::path snapshot = repository / "snapshots" / revision;

  const auto has = [&](const char* file) { return present(snapshot / file); };
  const auto is_settled = [&](const char* file) {
    return has(file) || present(repository / ".no_exist" / revision / file);
  };
  // A tokenizer that was only not downloaded must not pass for none.
  const bool has_all_of_tokenizer = has("tokenizer.json") ||
                                    (has("vocab.json") && has("merges.txt")) ||
                                    std::ranges::all_of(kTokenizerFiles, is_settled);
  const bool has_all_weights = !with_weights || has_weights(snapshot, "model.safetensors") ||
                               has_weights(snapshot, "pytorch_model.bin");
  return has("config.json") && has_all_of_tokenizer && has_all_weights ? std::optional(snapshot)
                                                                       : std::nullopt;
}

}  // namespace

fs::path resolve_model(const std::string& folder_or_hub_name, bool with_weights) {
  const std::string& name = folder_or_hub_name;
  if (present(name)) {
    if (fs::is_directory(name)) return name;
    fail("the model {} is a file: give the folder that holds its config.json", printable(name));
  }
  if (!could_be_hub_name(name)) {
    fail(
        "the model folder '{}' does not exist: give a folder with a config.json, or a hub name "
        "such as distilbert/distilgpt2",
        printable(name));
  }
  if (const auto snapshot = cached_snapshot(name, with_weights)) return *snapshot;
  std::vector<std::string> arguments = {with_weights ? "download" : "download-without-weights",
                                        name};
  arguments.insert(arguments.end(), kTokenizerFiles.begin(), kTokenizerFiles.end());
  fs::path snapshot = run_python_step(arguments);
  if (!present(snapshot))
    fail("{} was not downloaded: is RANKWISE_PYTHON a Python?", printable(name));
  return snapshot;
}

}  // namespace rankwise
