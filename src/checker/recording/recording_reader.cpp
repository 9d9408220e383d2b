#include <algorithm>
#include <limits>

#include "checker/recording/recording.h"
#include "checker/recording/recording_names.h"
#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/files/json_file.h"
#include "common/files/limits.h"
#include "common/numeric/digest.h"

namespace rankwise::recording {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

template <typename Enum, size_t kCount>
Enum parse_word(const Json& word, const std::array<std::string_view, kCount>& words,
                const std::string& where) {
  const auto found = std::ranges::find(words, word.get<std::string>());
  if (found == words.end()) fail("{} has {} where one of {} belongs", where, word.dump(), words);
  return static_cast<Enum>(found - words.begin());
}

/// JSON has no infinity, and null stands in for it.
double parse_number(const Json& json) {
  return json.is_null() ? std::numeric_limits<double>::infinity() : json.get<double>();
}

Shard parse_shard(const Json& json, const Shape& local_shape, const std::string& where) {
  Shard shard{.whole = json.at("whole").get<Shape>(), .term = json.value("term", 0)};
  require_sane_shape(shard.whole, where);
  const Json& ranges = json.at("ranges");
  for (size_t dim = 0; dim < shard.whole.size(); ++dim) {
    auto& along = shard.ranges.emplace_back();
    for (const Json& pair : ranges.at(dim)) {
      const Range range{pair.at(0).get<int64_t>(), pair.at(1).get<int64_t>()};
      if (range.begin < 0 || range.end < range.begin || range.end > shard.whole[dim]) {
        fail("{} has a shard outside its tensor of shape {}", where, shard.whole);
      }
      along.push_back(range);
    }
  }
  if (shard.local_shape() != local_shape) {
    fail("{} has a tensor of shape {} for a shard of shape {}", where, local_shape,
         shard.local_shape());
  }
  return shard;
}

OptimizerSettings parse_optimizer(const Json& json) {
  OptimizerSettings settings{json.at("algorithm").get<std::string>(), json.value("depth", 0)};
  for (const auto& [key, value] : json.at("numbers").items()) {
    settings.numbers[key] = parse_number(value);
  }
  return settings;
}

Entry parse_entry(const Json& line, int rank, const std::string& where) {
  const auto dtype = safetensors_dtype(line.at("dtype").get<std::string>());
  if (!dtype) fail("{} has the unknown dtype {}", where, line["dtype"].dump());
  Entry entry{.role = parse_word<Role>(line.at("role"), kRoles, where),
              .rank = rank,
              .step = line.at("step").get<int>(),
              .name = line.at("name").get<std::string>(),
              .dtype = *dtype,
              .shape = line.at("shape").get<Shape>(),
              .aliases = line.value("aliases", std::vector<std::string>()),
              .bypassed = line.value("bypassed", std::vector<std::string>()),
              .slot = line.value("slot", ""),
              .call = line.value("call", 0),
              .random = line.value("random", false),
              .in_eval = line.value("in_eval", false),
              .drawn = line.value("drawn", ""),
              .power = line.value("power", 1.0),
              .terms = line.value("terms", 0.0),
              .is_weight = line.value("is_weight", false),
              .model = line.value("model", ""),
              .file = line.at("file").get<int64_t>(),
              .key = line.at("key").get<std::string>(),
              .checksum = line.value("checksum", "")};
  require_sane_shape(entry.shape, where);
  if (line.contains("shard")) entry.shard = parse_shard(line["shard"], entry.shape, where);
  if (line.contains("optimizer")) entry.optimizer = parse_optimizer(line["optimizer"]);
  if (line.contains("limit")) entry.limit = parse_number(line["limit"]);
  for (const Json& kink : line.value("kinks", Json::array())) {
    entry.kinks.push_back({kink.at(0).get<int64_t>(), kink.at(1).get<int64_t>()});
  }
  return entry;
}

void require_header(const Json& line, int rank, const std::string& where) {
  if (!line.is_object() || line.value("format", "") != kFormat) {
    fail("{} does not begin a recording: record the run again", where);
  }
  if (const int version = line.at("version").get<int>(); version > kRecordingVersion) {
    fail("{} is of version {}, and this Rankwise reads up to version {}: upgrade it", where,
         version, kRecordingVersion);
  }
  const int world = line.at("world").get<int>();
  if (line.at("rank").get<int>() != rank || world <= rank || world > kMostRanks) {
    fail("{} is not rank {}'s: record the run again", where, rank);
  }
}

}  // namespace

std::string_view name_of(Role role) { return kRoles.at(static_cast<size_t>(role)); }

Recording::Recording(fs::path folder) : folder_(std::move(folder)) {
  if (!is_recording(folder_)) {
    fail("{} is not a recording: make one with python -m rankwise.run --record FOLDER SCRIPT",
         printable(folder_.string()));
  }
  for (int rank = 0; rank == 0 || rank < world_; ++rank) read_rank(rank);
}

void Recording::read_rank(int rank) {
  const fs::path path = rank_folder(folder_, rank) / kManifest;
  if (!fs::exists(path)) {
    fail("{} has no {}: copy the rank folders of every host into it", printable(folder_.string()),
         rank_folder("", rank).string());
  }
  const Bytes file = map_file(path);
  int steps = 0;
  Ending ending = Ending::Died;
  std::string reason = "it was killed, or is still running";
  int64_t number = 0;
  // A last line without its end is one that the job died in.
  for (size_t begin = 0, end = 0; (end = file.data.find('\n', begin)) != std::string_view::npos;
       begin = end + 1) {
    const std::string where = fmt::format("line {} of {}", ++number, printable(path.string()));
    const Json line = parse_json(file.data.substr(begin, end - begin), where);
    try {
      if (number == 1) {
        require_header(line, rank, where);
        if (rank == 0) world_ = line["world"].get<int>();
        if (line["world"].get<int>() != world_) {
          fail("{} is from a job of {} ranks, and rank 0 from one of {}: record the run again",
               where, line["world"].get<int>(), world_);
        }
        filtered_ = filtered_ || line.value("filtered", false);
      } else if (line.contains("finished")) {
        if (line["finished"].get<int>() != ++steps) fail("{} finishes a step out of turn", where);
      } else if (line.contains("ended")) {
        ending = parse_word<Ending>(line["ended"], kEndings, where);
        reason = line.value("reason", "");
      } else if (line.contains("unchecked")) {
        unchecked_.push_back(
            {line["unchecked"].get<std::string>(), line.at("why").get<std::string>()});
      } else if (line.contains("replaced")) {
        (line.value("in_part", false) ? retouchers_ : replacers_)
            .emplace(line["replaced"].get<int>(), rank);
      } else if (line.contains("went_on")) {
        went_on_ = went_on() || line["went_on"].get<bool>();
      } else if (line.contains("deterministic")) {
        is_deterministic_ = line["deterministic"].get<bool>();
        if (!pass_precision_) pass_precision_ = safetensors_dtype(line.value("precision", ""));
        for (const std::string& model : line.value("called", std::vector<std::string>()))
          calls_.emplace(rank, model, steps + 1);
        if (line.value("solitary", false)) solitary_[steps + 1].insert(rank);
      } else {
        entries_.push_back(parse_entry(line, rank, where));
      }
    } catch (const Json::exception& error) {
      fail("{} is damaged: {}", where, printable(error.what()));
    }
  }
  if (number == 0) fail("{} is empty: record the run again", printable(path.string()));
  steps_ = rank == 0 ? steps : std::min(steps_, steps);
  if (ending < ending_) {
    ending_ = ending;
    reason_ = fmt::format("rank {}: {}", rank, reason);
  }
}

TensorView Recording::values(const Entry& entry) const {
  // Enough that neighbouring tensors find their file open, and few enough to bound the memory.
  constexpr size_t kOpenFiles = 8;
  const fs::path path = rank_folder(folder_, entry.rank) / tensor_file(entry.file);
  auto file = std::ranges::find(recent_, path, &OpenFile::path);
  Safetensors opened;
  if (file == recent_.end()) opened = read_safetensors(path);
  const auto& tensors = file == recent_.end() ? opened.tensors : file->contents.tensors;
  const auto found = tensors.find(entry.key);
  if (found == tensors.end() || found->second.shape != entry.shape ||
      found->second.dtype != entry.dtype) {
    fail("{} does not hold \"{}\" as its manifest says: record the run again",
         printable(path.string()), printable(entry.name));
  }
  TensorView view = found->second;
  if (!entry.checksum.empty() && !verified_.contains({entry.rank, entry.file, entry.key})) {
    if (digest_of(view) != entry.checksum) {
      fail("{} is damaged: \"{}\" in it does not match its checksum. Copy or record the run again",
           printable(path.string()), printable(entry.name));
    }
    verified_.emplace(entry.rank, entry.file, entry.key);
  }
  // A large tensor has a file to itself, which nothing is gained by keeping.
  if (opened.tensors.size() > 1) {
    recent_.push_front({path, std::move(opened)});
    if (recent_.size() > kOpenFiles) recent_.pop_back();
  }
  return view;
}

}  // namespace rankwise::recording

bool rankwise::is_recording(const std::filesystem::path& path) {
  std::error_code error;
  for (std::filesystem::directory_iterator child(path, error), end; !error && child != end;
       child.increment(error)) {
    if (child->path().filename().string().starts_with("rank-") &&
        std::filesystem::exists(child->path() / recording::kManifest, error)) {
      return true;
    }
  }
  return false;
}
