#include <algorithm>
#include <cerrno>
#include <mutex>
#include <set>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/checkpoint/checkpoint.h"
#include "common/checkpoint/checkpoint_manifest.h"
#include "common/files/json_file.h"
#include "common/weights/safetensors.h"

namespace rankwise {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kRemedy = "Restore it from a copy, or use an earlier checkpoint";

bool meet(const Shard& a, const Shard& b) {
  for (size_t d = 0; d < a.ranges.size(); ++d) {
    const auto meets_b = [&](const Range& mine) {
      return std::ranges::any_of(b.ranges[d], [&](const Range& theirs) {
        return std::max(mine.begin, theirs.begin) < std::min(mine.end, theirs.end);
      });
    };
    if (std::ranges::none_of(a.ranges[d], meets_b)) return false;
  }
  return true;
}

}  // namespace

struct Checkpoint::Files {
  fs::path folder;
  Manifest manifest;

  std::mutex mutex;
  std::map<int, Safetensors> mapped;
  std::set<const Manifest::Part*> verified;

  std::string path_of(int rank) const {
    return printable((folder / rank_file_name(rank)).string());
  }

  const Safetensors& file_of(int rank) {
    if (const auto found = mapped.find(rank); found != mapped.end()) return found->second;
    const Bytes file =
        map_file(file_within(folder, rank_file_name(rank), std::string(kManifestName)));
    refuse_failed_download(file);
    const auto header = manifest.headers.find(rank);
    if (header == manifest.headers.end() || header->second != header_checksum_of(file)) {
      fail("{} is damaged: its header does not match its checksum. {}", file.name, kRemedy);
    }
    return mapped.emplace(rank, parse_safetensors(file)).first->second;
  }

  TensorView values_of(const std::string& name, DType dtype, const Manifest::Part& part) {
    std::unique_lock lock(mutex);
    const auto& tensors = file_of(part.rank).tensors;
    const auto found = tensors.find(part.key);
    if (found == tensors.end() || found->second.dtype != dtype ||
        found->second.shape != part.shard.local_shape()) {
      fail("{} does not hold tensor \"{}\" as the manifest describes it. {}", path_of(part.rank),
           printable(name), kRemedy);
    }
    if (!verified.contains(&part)) {
      lock.unlock();
      if (checksum_of(found->second) != part.checksum) {
        fail("{} is damaged: tensor \"{}\" does not match its checksum. {}", path_of(part.rank),
             printable(name), kRemedy);
      }
      lock.lock();
      verified.insert(&part);
    }
    return found->second;
  }

  /// `wanted` may be null, for all of it.
  ShardedTensor gather(const std::string& name, const Shard* wanted) {
    const auto found = manifest.tensors.find(name);
    if (found == manifest.tensors.end()) {
      fail("the checkpoint {} has no tensor \"{}\": it is of another model",
           printable(folder.string()), printable(name));
    }
    const auto& [dtype, parts] = found->second;
    ShardedTensor tensor{parts[0].shard.whole, dtype};
    for (const Manifest::Part& part : parts) {
      if (wanted != nullptr && wanted->whole == tensor.shape && !meet(part.shard, *wanted)) {
        continue;
      }
      tensor.add(part.rank, part.shard, values_of(name, dtype, part));
    }
    return tensor;
  }
};

const fs::path& Checkpoint::folder() const { return files_->folder; }

const nlohmann::json& Checkpoint::state() const { return files_->manifest.state; }

std::vector<std::string> Checkpoint::names() const {
  std::vector<std::string> names;
  names.reserve(files_->manifest.tensors.size());
  for (const auto& [name, tensor] : files_->manifest.tensors) names.push_back(name);
  return names;
}

bool Checkpoint::contains(const std::string& name) const {
  return files_->manifest.tensors.contains(name);
}

ShardedTensor Checkpoint::tensor(const std::string& name) const {
  return files_->gather(name, nullptr);
}

ShardedTensor Checkpoint::tensor(const std::string& name, const Shard& wanted) const {
  return files_->gather(name, &wanted);
}

Checkpoint open_checkpoint(const fs::path& path) {
  const auto folder = find_checkpoint(path);
  if (!folder) {
    std::error_code ignored;
    if (!fs::exists(path, ignored)) fail_to_read(path, ENOENT);
    fail(
        "{} holds no complete checkpoint: name the folder of a run that saved one, or one of its "
        "checkpoints/step-N",
        printable(path.string()));
  }
  const fs::path manifest = *folder / kManifestName;
  Checkpoint checkpoint;
  checkpoint.files_ = std::make_shared<Checkpoint::Files>();
  checkpoint.files_->folder = *folder;
  checkpoint.files_->manifest =
      Manifest::from_json(read_json(manifest), printable(manifest.string()));
  return checkpoint;
}

}  // namespace rankwise
