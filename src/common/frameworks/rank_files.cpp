#include "common/frameworks/rank_files.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/frameworks/file_names.h"
#include "common/frameworks/training_state.h"
#include "common/weights/torch_save.h"

namespace rankwise {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kDigits = "0123456789";

/// The files whose names are the same but for the rank.
struct Series {
  std::string before;
  std::string after;
  size_t width = 0;
  std::map<int, std::string> files;

  std::string name(int rank) const { return fmt::format("{}{:0{}}{}", before, rank, width, after); }
  /// "optim" for optim_world_size_2_rank_0.pt.
  std::string first_word() const { return before.substr(0, before.find_first_of("_-.")); }
};

bool is_saved_by_torch(const std::string& name) {
  const fs::path extension = fs::path(name).extension();
  return name[0] != '.' &&
         (extension == ".pt" || extension == ".pth" || extension == ".bin" || extension == ".ckpt");
}

/// The rank is the number after "rank", or else the last one.
std::vector<Series> series_in(const std::vector<std::string>& names) {
  std::map<std::pair<std::string, std::string>, Series> found;
  for (const std::string& name : names) {
    size_t begin = name.find_first_of(kDigits, name.rfind("rank"));
    if (begin == std::string::npos)
      begin = name.find_last_not_of(kDigits, name.find_last_of(kDigits)) + 1;
    const size_t end = std::min(name.find_first_not_of(kDigits, begin), name.size());
    const auto rank = numbers_in(name.substr(begin, end - begin), "#");
    if (!rank) continue;
    const std::pair key(name.substr(0, begin), name.substr(end));
    Series& series =
        found.try_emplace(key, Series{key.first, key.second, end - begin}).first->second;
    series.width = std::min(series.width, end - begin);
    series.files[rank->front()] = name;
  }
  std::vector<Series> all;
  all.reserve(found.size());
  for (auto& [key, series] : found) all.push_back(std::move(series));
  return all;
}

/// Tensors that are not DTensors are replicas, unless they are state that each rank has for itself.
void add_rank(Contents& all, int rank, Contents file, const std::string& root, Role least) {
  for (auto& [name, entry] : file.entries) {
    Role role = file.role_of(name);
    if (role == Role::Weight) role = role_of_state(name) == Role::PerRank ? Role::PerRank : least;
    const auto shard = file.shards.find(name);
    const auto whole = view_of(entry);
    if (shard == file.shards.end() && (!whole || role != Role::Weight)) {
      all.add_from_rank(rank, root + name, std::move(entry), role);
      continue;
    }
    ShardedTensor tensor;
    if (shard != file.shards.end()) {
      tensor.add(rank, shard->second.shard, shard->second.values);
    } else {
      tensor = ShardedTensor::of(*whole);
      tensor.pieces[0].rank = rank;
    }
    all.add_pieces(root + name, tensor_entry(std::move(tensor)), role);
  }
}

Contents open(const fs::path& file) {
  Contents contents = parse_torch_save(map_file(file));
  mark_training_state(contents);
  return contents;
}

}  // namespace

std::optional<Contents> read_rank_files(const fs::path& folder) {
  std::vector<std::string> names = names_in(folder);
  std::erase_if(names, [](const std::string& name) { return !is_saved_by_torch(name); });
  std::vector<Series> series = series_in(names);
  if (series.empty()) return std::nullopt;
  std::ranges::stable_partition(
      series, [](const Series& one) { return one.before.find("model") != std::string::npos; });
  const Contents sample = open(folder / series[0].files.begin()->second);
  if (sample.shards.empty()) return std::nullopt;

  int world = series[0].files.rbegin()->first + 1;
  for (const auto& [name, shard] : sample.shards) world = std::max(world, shard.world);
  Contents all{.layout = counted(world, "file")};
  std::set<std::string> unread(names.begin(), names.end());
  std::map<std::string, std::string> roots;
  for (const Series& one : series) {
    const bool is_model = &one == series.data();
    if (!is_model && one.files.size() == 1 && world > 1 &&
        one.before.find("rank") == std::string::npos)
      continue;
    if (const auto [other, added] = roots.emplace(one.first_word(), one.name(0)); !added) {
      fail(
          "{} holds both {} and {}, which may be from different saves: give each save a folder of "
          "its own",
          printable(folder.string()), printable(other->second), printable(one.name(0)));
    }
    for (int rank = 0; rank < world; ++rank) {
      const fs::path file =
          rank_file(folder, one.name(rank), fmt::format("the job had {}", counted(world, "rank")));
      add_rank(all, rank, open(file), is_model ? "" : one.first_word() + ".",
               is_model ? Role::Weight : Role::State);
      unread.erase(one.name(rank));
    }
  }
  all.unread.assign(unread.begin(), unread.end());
  return all;
}

}  // namespace rankwise
