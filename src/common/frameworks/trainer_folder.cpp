#include "common/frameworks/trainer_folder.h"

#include <algorithm>
#include <array>
#include <set>
#include <utility>
#include <vector>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/files/json_file.h"
#include "common/frameworks/deepspeed.h"
#include "common/frameworks/file_names.h"
#include "common/frameworks/training_state.h"
#include "common/weights/distributed.h"
#include "common/weights/hf_folder.h"
#include "common/weights/torch_save.h"
#include "common/weights/weight_file.h"

namespace rankwise {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;
using Json = nlohmann::json;

constexpr std::array<std::string_view, 20> kStateFiles = {"optimizer.pt",
                                                          "optimizer.bin",
                                                          "optimizer_#.bin",
                                                          "scheduler.pt",
                                                          "scheduler.bin",
                                                          "scheduler_#.bin",
                                                          "scaler.pt",
                                                          "rng_state.pth",
                                                          "rng_state_#.pth",
                                                          "random_states_#.pkl",
                                                          "sampler.bin",
                                                          "sampler_#.bin",
                                                          "dl_state_dict.bin",
                                                          "dl_state_dict_#.bin",
                                                          "custom_checkpoint_#.pkl",
                                                          "model_#.safetensors",
                                                          "pytorch_model_#.bin",
                                                          "pytorch_model_fsdp_#.bin",
                                                          "lr_scheduler",
                                                          "optimizer"};
constexpr std::string_view kOptimizerIndex = "pytorch_optim.bin.index.json";

bool is_there(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

bool is_folder(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

/// Numbered models are Accelerate's further ones only if the first is there; else they are shards.
Names state_files(const fs::path& folder) {
  const bool is_accelerates = is_there(folder / "random_states_0.pkl");
  Names names = names_in(folder);
  std::erase_if(names, [&](const std::string& name) {
    return std::ranges::none_of(
               kStateFiles, [&](auto pattern) { return numbers_in(name, pattern).has_value(); }) ||
           is_folder(folder / name) || (name.find("model") != std::string::npos && !is_accelerates);
  });
  return names;
}

/// ColossalAI's index maps the numbers of the weights to the files that hold their state.
Contents read_optimizer_index(const fs::path& folder) {
  const std::string listing = printable((folder / kOptimizerIndex).string());
  const Json index = read_json(folder / kOptimizerIndex);
  const Json& metadata = member(index, "metadata", Json::value_t::object, listing);
  const auto groups =
      member(metadata, "param_groups", Json::value_t::string, listing).get<std::string>();
  Contents all = parse_torch_save(map_file(file_within(folder, groups, listing)), "param_groups");
  const Json& weight_map = member(index, "weight_map", Json::value_t::object, listing);
  std::set<std::string> files;
  for (const auto& [number, file] : weight_map.items()) {
    files.insert(member(weight_map, number, Json::value_t::string, listing).get<std::string>());
  }
  for (const std::string& file : files)
    all.add_all(parse_weight_file(map_file(file_within(folder, file, listing))), "state.");
  return all;
}

/// The rest of that file is a log, with times in it.
void add_trainer_step(const fs::path& folder, Contents& contents) {
  const Json state = read_json(folder / "trainer_state.json");
  if (const auto step = state.find("global_step");
      step != state.end() && step->is_number_integer()) {
    contents.add("trainer_state.global_step", integer_entry(step->get<int64_t>()), Role::Optional);
  }
  contents.add("trainer_state.json", Opaque{"a log, of which only global_step is read"},
               Role::Setting);
}

/// The Trainer saves the weights twice: for transformers, and in DeepSpeed's folder.
void add_deepspeed(const fs::path& folder, Contents& contents) {
  if (const std::string tag = tag_in(folder / "latest"); !is_there(folder / tag)) {
    return contents.add("latest",
                        Opaque{fmt::format("it names {}, which is not there", printable(tag))},
                        Role::Setting);
  }
  Contents deepspeed = read_deepspeed(folder).value();
  const bool has_same_names = std::ranges::all_of(contents.entries, [&](const auto& entry) {
    return std::holds_alternative<LazyTensor>(entry.second) &&
           deepspeed.entries.contains(entry.first);
  });
  if (!has_same_names) {
    contents.layout = deepspeed.layout;
    return contents.add_all(std::move(deepspeed), "deepspeed.", Role::State);
  }
  for (auto& [name, entry] : std::exchange(contents.entries, {})) {
    deepspeed.working_copies.emplace(name, std::get<LazyTensor>(std::move(entry)));
  }
  deepspeed.add_all(std::move(contents));
  contents = std::move(deepspeed);
}

void add_state(const fs::path& folder, const Names& files, Contents& contents) {
  for (const std::string& file : files) {
    const std::string root = fs::path(file).stem().string();
    const Bytes bytes = map_file(folder / file);
    if (file.ends_with(".safetensors")) {
      contents.add_all(parse_weight_file(bytes), root + ".", Role::State);
    } else {
      contents.add_all(parse_torch_save(bytes, root), "", role_of_state(root));
    }
    if (role_of_state(root) != Role::PerRank) continue;
    contents.layout += " " + file;
    const size_t number = root.find_first_of("0123456789");
    if (number == std::string::npos || root.substr(number) == "0") continue;
    const std::string earlier =
        fmt::format("{}{}{}", root.substr(0, number), std::stoi(root.substr(number)) - 1,
                    fs::path(file).extension().string());
    rank_file(folder, earlier, file + " is there");
  }
  for (const std::string& name : names_in(folder)) {
    if (!numbers_in(name, "optimizer_#") || !is_folder(folder / name)) continue;
    auto optimizer = read_distributed(folder / name);
    if (optimizer)
      contents.add_all(std::move(*optimizer), name == "optimizer_0" ? "" : name + ".", Role::State);
  }
  if (is_there(folder / "optimizer" / kOptimizerIndex)) {
    contents.add_all(read_optimizer_index(folder / "optimizer"), "optimizer.", Role::State);
  } else if (is_there(folder / kOptimizerIndex)) {
    contents.add_all(read_optimizer_index(folder), "optimizer.", Role::State);
    std::erase_if(contents.unread,
                  [](const auto& file) { return file.starts_with("pytorch_optim"); });
  }
  if (is_there(folder / "trainer_state.json")) add_trainer_step(folder, contents);
}

std::optional<Contents> read_weights(const fs::path& folder, const Names& state) {
  if (has_hf_weights(folder)) return read_hf_folder(folder, state);
  if (auto contents = read_deepspeed(folder)) return contents;
  if (is_folder(folder / "pytorch_model_fsdp_0"))
    return read_distributed(folder / "pytorch_model_fsdp_0");
  if (!is_there(folder / "optimizer")) return std::nullopt;
  for (const char* name : {"model", "modeling"}) {
    if (is_folder(folder / name)) return read_hf_folder(folder / name);
  }
  return std::nullopt;
}

}  // namespace

std::optional<Contents> read_trainer_folder(const fs::path& folder) {
  const Names files = state_files(folder);
  std::optional<Contents> contents = read_weights(folder, files);
  if (!contents)
    return is_there(folder / kOptimizerIndex) ? std::optional(read_optimizer_index(folder))
                                              : std::nullopt;
  // A model's weights are often downloaded without the rest, which must not keep them from being
  // compared.
  try {
    if (contents->framework.empty() && fs::is_regular_file(folder / "latest"))
      add_deepspeed(folder, *contents);
    add_state(folder, files, *contents);
  } catch (const Error& error) {
    contents->state_error = error.what();
  }
  return contents;
}

}  // namespace rankwise
