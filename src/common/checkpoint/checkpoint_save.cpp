#include <algorithm>
#include <charconv>
#include <ranges>
#include <set>
#include <utility>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/checkpoint/checkpoint.h"
#include "common/checkpoint/checkpoint_manifest.h"
#include "common/files/json_file.h"
#include "common/files/output_file.h"
#include "common/weights/safetensors.h"

// A folder called step-N is always complete: it gets that name last, and loses it first.
namespace rankwise {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kStep = "step-";
constexpr std::string_view kStaging = ".staging-";
constexpr std::string_view kRemoving = ".removing-";
/// A checkpoint that makes way for another of the same step. It counts until that one is there.
constexpr std::string_view kReplaced = ".replaced";

struct Saved {
  int64_t step = 0;
  bool current = true;
  fs::path folder;
};

/// Oldest first.
std::vector<Saved> saved_in(const fs::path& checkpoints) {
  std::vector<Saved> found;
  for (const std::string& name : names_in(checkpoints)) {
    if (!name.starts_with(kStep) || !fs::is_directory(checkpoints / name)) continue;
    int64_t step = 0;
    const auto [end, error] =
        std::from_chars(name.data() + kStep.size(), name.data() + name.size(), step);
    if (error == std::errc() && (*end == '\0' || end == kReplaced)) {
      found.push_back({step, *end == '\0', checkpoints / name});
    }
  }
  std::ranges::sort(found, {}, [](const Saved& one) { return std::pair(one.step, one.current); });
  return found;
}

void remove_leftovers(const fs::path& checkpoints) {
  for (const std::string& name : names_in(checkpoints)) {
    // One that cannot go now, such as a file that is open over NFS, goes with a later save.
    std::error_code ignored;
    if (name.starts_with(kStaging) || name.starts_with(kRemoving)) {
      fs::remove_all(checkpoints / name, ignored);
    }
  }
}

void discard(const fs::path& folder) {
  std::error_code ignored;
  fs::rename(folder, folder.parent_path() / (std::string(kRemoving) + folder.filename().string()),
             ignored);
}

void prune(const fs::path& checkpoints, const fs::path& newest, int keep) {
  const std::vector<Saved> saved = saved_in(checkpoints);
  int kept = 0;
  for (size_t i = saved.size(); i-- > 0;) {
    const bool replaced =
        !saved[i].current && i + 1 < saved.size() && saved[i + 1].step == saved[i].step;
    // Counting starts at the newest: a later step is from before the run was taken back.
    if (!replaced && (kept > 0 || saved[i].folder == newest)) ++kept;
    if (replaced || (keep > 0 && kept > keep)) discard(saved[i].folder);
  }
  sync_folder(checkpoints);
  remove_leftovers(checkpoints);
}

template <typename Action>
void saving(const fs::path& folder, const Action& action) {
  try {
    action();
  } catch (const fs::filesystem_error& error) {
    fail("cannot save a checkpoint in {}: {}", printable(folder.string()), error.code().message());
  }
}

}  // namespace

fs::path stage_checkpoint(const fs::path& run_dir, int64_t step) {
  const fs::path checkpoints = run_dir / "checkpoints";
  fs::path staging = checkpoints / fmt::format("{}{}{}", kStaging, kStep, step);
  saving(checkpoints, [&] {
    if (fs::create_directories(checkpoints)) sync_folder(checkpoints / "..");
    remove_leftovers(checkpoints);
    fs::create_directory(staging);
  });
  return staging;
}

std::string write_checkpoint_shards(const fs::path& staging, int rank,
                                    const std::vector<LocalShard>& shards) {
  std::vector<TensorEntry> entries;
  std::set<std::string> keys;
  for (const auto& [name, shard, local] : shards) {
    if (local.shape != shard.local_shape()) {
      fail("cannot save \"{}\": rank {} holds shape {}, where its placement gives it {}",
           printable(name), rank, local.shape, shard.local_shape());
    }
    std::string key = name;
    while (!keys.insert(key).second) key += '+';
    entries.push_back({key, local.dtype, local.shape});
  }
  const fs::path path = staging / rank_file_name(rank);
  SafetensorsWriter writer(path, entries);
  for (size_t i = 0; i < shards.size(); ++i) writer.write(entries[i].name, shards[i].local);
  writer.finish();

  const Bytes file = map_file(path);
  const Safetensors written = parse_safetensors(file);
  Manifest manifest;
  manifest.headers[rank] = header_checksum_of(file);
  for (size_t i = 0; i < shards.size(); ++i) {
    const std::string& key = entries[i].name;
    // From memory where it can be: reading the file back would count it again as resident.
    const TensorView& local = shards[i].local;
    const TensorView& stored = written.tensors.at(key);
    const TensorView& dense = local.strides == stored.strides ? local : stored;
    Manifest one;
    one.tensors[shards[i].name] = {entries[i].dtype,
                                   {{rank, key, shards[i].shard, checksum_of(dense)}}};
    manifest.merge(one);
  }
  return manifest.text();
}

fs::path commit_checkpoint(const fs::path& staging, const std::vector<std::string>& parts,
                           const nlohmann::json& state, int keep) {
  Manifest manifest;
  manifest.state = state;
  const std::string what = "a rank's part of the manifest";
  for (const std::string& part : parts) {
    manifest.merge(Manifest::from_json(parse_json(part, what), what));
  }
  for (const auto& [rank, checksum] : manifest.headers) {
    if (fs::exists(staging / rank_file_name(rank))) continue;
    fail("the file of rank {} is not in {}: all ranks must save to one shared folder", rank,
         printable(staging.string()));
  }
  const std::string text = manifest.text();
  parse_json(text, "the checkpoint's manifest");  // What is past a limit could not be read again.
  write_file(staging / kManifestName, text);

  const fs::path checkpoints = staging.parent_path();
  fs::path folder = checkpoints / staging.filename().string().substr(kStaging.size());
  saving(checkpoints, [&] {
    if (fs::exists(folder)) {
      const fs::path aside = folder.string() + std::string(kReplaced);
      discard(aside);
      fs::rename(folder, aside);
    }
    fs::rename(staging, folder);
    sync_folder(checkpoints);
    prune(checkpoints, folder, keep);
  });
  return folder;
}

std::optional<fs::path> find_checkpoint(const fs::path& path) {
  std::error_code ignored;
  if (!fs::is_directory(path, ignored)) return std::nullopt;
  if (fs::exists(path / kManifestName, ignored) || fs::exists(path / rank_file_name(0), ignored)) {
    return path;
  }
  const bool is_run = fs::is_directory(path / "checkpoints", ignored);
  const std::vector<Saved> saved = saved_in(is_run ? path / "checkpoints" : path);
  for (const Saved& one : saved | std::views::reverse) {
    if (fs::exists(one.folder / kManifestName, ignored)) return one.folder;
  }
  return std::nullopt;
}

}  // namespace rankwise
