#include "common/weights/hf_folder.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/files/json_file.h"
#include "common/weights/weight_file.h"

namespace rankwise {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

constexpr std::string_view kIndex = ".index.json";

bool is_safetensors(const std::string& name) { return name.ends_with(".safetensors"); }

bool is_torch_model(const std::string& name) {
  return name.ends_with(".bin") && name.find("model") != std::string::npos;
}

/// Whether a file would hold weights, in whatever format.
bool is_weights(const std::string& name) {
  constexpr std::array kExtensions = {".h5",  ".msgpack", ".gguf",   ".onnx", ".ckpt",  ".pt",
                                      ".pth", ".npz",     ".distcp", ".ot",   ".tflite"};
  return name.find(".safetensors") != std::string::npos || is_torch_model(name) ||
         std::ranges::any_of(kExtensions, [&](const char* end) { return name.ends_with(end); });
}

template <typename Predicate>
Names those(Names names, const Predicate& keep) {
  std::erase_if(names, [&](const std::string& name) { return !keep(name); });
  return names;
}

std::string listed(const Names& names) {
  constexpr size_t kShown = 4;
  const std::span shown(names.data(), std::min(names.size(), kShown));
  return printable(
      fmt::format("{}{}", fmt::join(shown, ", "), names.size() > kShown ? ", ..." : ""));
}

/// Without an index, only "model-00002-of-00003.safetensors" tells which other shards there are.
void require_sibling_shards(const fs::path& folder, const std::string& name) {
  constexpr size_t kDigits = 5;
  const size_t of = name.rfind("-of-");
  if (of == std::string::npos || of < kDigits) return;
  int count = 0;
  std::from_chars(name.data() + of + 4, name.data() + name.size(), count);
  if (name.find_first_not_of("0123456789", of - kDigits) != of) return;
  // Some writers count from 0, so that the last number is one less than the count.
  const auto numbered = [&](int number) {
    return std::string(name).replace(of - kDigits, kDigits, fmt::format("{:05}", number));
  };
  const int first = fs::exists(folder / numbered(0)) ? 0 : 1;
  for (int i = 0; i < count; ++i) file_within(folder, numbered(first + i), printable(name));
}

Contents read_unindexed(const fs::path& folder, const Names& files) {
  require_sibling_shards(folder, files.front());
  Contents all;
  std::map<std::string, std::string_view> file_of;
  for (const std::string& file : files) {
    Contents part = parse_weight_file(map_file(folder / file));
    all.drops_ties = part.drops_ties;
    for (auto& [name, entry] : part.entries) {
      if (const auto [other, added] = file_of.emplace(name, file); !added) {
        fail("{} has no index, and both {} and {} in it hold \"{}\": name one file, or remove one",
             printable(folder.string()), printable(other->second), printable(file),
             printable(name));
      }
      all.add(name, std::move(entry), part.role_of(name));
    }
  }
  return all;
}

/// Reads the index, and adds the files that it names to `used`.
Contents follow_index(const fs::path& index, std::set<std::string>& used) {
  const std::string listing = printable(index.string());
  const nlohmann::json json = read_json(index);
  const auto& weight_map = member(json, "weight_map", nlohmann::json::value_t::object, listing);
  if (weight_map.empty()) fail("{} names no tensors", listing);
  std::map<std::string, Names> names_by_file;
  for (const auto& [name, file] : weight_map.items()) {
    member(weight_map, name, nlohmann::json::value_t::string, listing + "'s weight_map");
    names_by_file[file.get<std::string>()].push_back(name);
  }
  Contents all;
  for (const auto& [file, names] : names_by_file) {
    const Bytes bytes = map_file(file_within(index.parent_path(), file, listing));
    Contents shard = parse_weight_file(bytes);
    all.drops_ties = shard.drops_ties;
    for (const std::string& name : names) {
      auto entry = shard.entries.extract(name);
      if (entry.empty()) {
        fail("{} lacks tensor \"{}\", which {} puts there: the two are from different saves",
             bytes.name, printable(name), listing);
      }
      all.entries.insert(std::move(entry));
    }
    Names unlisted;
    for (const auto& [name, entry] : shard.entries) unlisted.push_back(name);
    if (!unlisted.empty()) {
      all.notes.push_back(
          fmt::format("{} also holds {}, which the index does not put there: not read", bytes.name,
                      listed(unlisted)));
    }
    used.insert(file);
  }
  return all;
}

/// Hidden files include the "._model.safetensors" that macOS leaves on foreign disks.
Names visible_files(const fs::path& folder) {
  return those(names_in(folder), [](const auto& name) { return name[0] != '.'; });
}

/// The files that hold the weights, or the one index that names them.
Names choose_files(const Names& files) {
  const std::array<std::pair<std::string, bool (*)(const std::string&)>, 2> formats = {
      {{"model.safetensors", is_safetensors}, {"pytorch_model.bin", is_torch_model}}};
  for (const auto& [usual, matches] : formats) {
    for (const std::string& name : {usual + std::string(kIndex), usual}) {
      if (std::ranges::binary_search(files, name)) return {name};
    }
  }
  for (const auto& format : formats) {
    Names indexes = those(files, [&](const std::string& name) {
      return name.ends_with(kIndex) && format.second(name.substr(0, name.size() - kIndex.size()));
    });
    if (indexes.size() == 1) return indexes;
    if (Names found = those(files, format.second); !found.empty()) return found;
  }
  return {};
}

/// Saving a model whole over a sharded one removes the shards, and leaves their index.
bool has_lost_all_shards(const fs::path& index) {
  const nlohmann::json json = read_json(index);
  const auto& weight_map =
      member(json, "weight_map", nlohmann::json::value_t::object, printable(index.string()));
  return std::all_of(weight_map.begin(), weight_map.end(), [&](const nlohmann::json& file) {
    std::error_code ignored;
    return file.is_string() && !fs::exists(index.parent_path() / file.get<std::string>(), ignored);
  });
}

}  // namespace

Contents read_hf_index(const fs::path& index) {
  std::set<std::string> used;
  return follow_index(index, used);
}

bool has_hf_weights(const fs::path& folder) { return !choose_files(visible_files(folder)).empty(); }

std::optional<Contents> read_hf_folder(const fs::path& folder, const Names& taken) {
  const Names files = those(visible_files(folder),
                            [&](const auto& name) { return std::ranges::count(taken, name) == 0; });
  Names chosen = choose_files(files);
  if (chosen.empty()) {
    const Names others = those(files, is_weights);
    if (others.empty()) return std::nullopt;
    fail(
        "{} has no model.safetensors or pytorch_model.bin, only {}: name the file to read, or "
        "convert it with transformers' save_pretrained",
        printable(folder.string()), listed(others));
  }
  const std::string first = chosen[0];
  const std::string whole = first.substr(0, first.rfind(kIndex));
  const bool is_stale = whole != first && std::ranges::binary_search(files, whole) &&
                        has_lost_all_shards(folder / first);
  if (is_stale) chosen = {whole};
  std::set<std::string> used(chosen.begin(), chosen.end());
  Contents contents = chosen[0].ends_with(kIndex) ? follow_index(folder / chosen[0], used)
                                                  : read_unindexed(folder, chosen);
  if (is_stale) {
    contents.notes.push_back(
        fmt::format("{}: read {}, as none of the shards that {} names is there",
                    printable(folder.string()), printable(whole), printable(first)));
  }
  const Names stray = those(files, [&](const std::string& name) {
    return (is_safetensors(name) || is_torch_model(name)) && !used.contains(name);
  });
  contents.unread = those(files, [&](const std::string& name) {
    const bool holds_state = is_weights(name) || name.ends_with(".bin") || name.ends_with(".pkl");
    return holds_state && !name.ends_with(kIndex) && !used.contains(name);
  });
  if (!stray.empty()) {
    contents.notes.push_back(fmt::format("{}: followed {}, and did not read {}",
                                         printable(folder.string()), listed(chosen),
                                         listed(stray)));
  }
  return contents;
}

std::map<std::string, TensorView> read_hf_weights(const fs::path& folder) {
  const auto contents = read_hf_folder(folder);
  if (!contents) return {};
  std::map<std::string, TensorView> weights;
  for (const auto& [name, entry] : contents->entries) {
    if (const auto* tensor = std::get_if<LazyTensor>(&entry)) {
      weights[name] = (*tensor)().pieces.front().values;
    }
  }
  if (weights.empty()) {
    fail("the weight files of {} hold no tensor that can be read", printable(folder.string()));
  }
  return weights;
}

}  // namespace rankwise
