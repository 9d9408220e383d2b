#include "common/checkpoint/checkpoint_manifest.h"

#include <xxhash.h>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/files/json_file.h"
#include "common/files/limits.h"
#include "common/weights/safetensors.h"

namespace rankwise {
namespace {

using Json = nlohmann::json;
using Kind = Json::value_t;

constexpr std::string_view kFormat = "rankwise-checkpoint";
constexpr uint64_t kVersion = 1;
/// Of one part, whose boxes are all combinations of its ranges.
constexpr size_t kMaxBoxes = 1 << 16;

/// Keys sorted and no spaces, so the checksum survives any editor's way of saving the file.
std::string canonical(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

/// Each dimension's ranges as begin, end, begin, end.
Json ranges_json(const Shard& shard) {
  Json dimensions = Json::array();
  for (const auto& ranges : shard.ranges) {
    Json bounds = Json::array();
    for (const Range& range : ranges) bounds.insert(bounds.end(), {range.begin, range.end});
    dimensions.push_back(bounds);
  }
  return dimensions;
}

Shard shard_from(const Json& part, const Shape& whole, const std::string& what) {
  Shard shard{.whole = whole, .term = member(part, "term", Kind::number_unsigned, what)};
  const Json& dimensions = member(part, "ranges", Kind::array, what);
  if (dimensions.size() != whole.size()) fail("{} has a shard of other dimensions", what);
  size_t boxes = 1;
  for (size_t d = 0; d < whole.size(); ++d) {
    const Shape bounds = counts_of(dimensions[d], what + "'s ranges");
    auto& ranges = shard.ranges.emplace_back();
    int64_t length = 0;
    for (size_t i = 0; i < bounds.size(); i += 2) {
      if (i + 1 == bounds.size() || bounds[i] > bounds[i + 1] || bounds[i + 1] > whole[d] ||
          bounds[i + 1] - bounds[i] > whole[d] - length) {
        fail("{} has a shard outside its shape {}", what, whole);
      }
      ranges.push_back({bounds[i], bounds[i + 1]});
      length += ranges.back().size();
    }
    boxes *= std::max<size_t>(ranges.size(), 1);
    if (boxes > kMaxBoxes) fail("{} has a shard of more than {} boxes", what, kMaxBoxes);
  }
  return shard;
}

Manifest::Tensor tensor_from(const Json& json, const std::string& what) {
  const auto dtype =
      safetensors_dtype(member(json, "dtype", Kind::string, what).get<std::string>());
  if (!dtype) fail("{} has an unknown dtype", what);
  const Shape shape = counts_of(member(json, "shape", Kind::array, what), what + "'s shape");
  require_sane_shape(shape, what);
  Manifest::Tensor tensor{*dtype};
  for (const Json& part : member(json, "shards", Kind::array, what)) {
    tensor.parts.push_back({member(part, "rank", Kind::number_unsigned, what),
                            member(part, "key", Kind::string, what), shard_from(part, shape, what),
                            member(part, "checksum", Kind::string, what)});
  }
  if (tensor.parts.empty()) fail("{} has no shards", what);
  return tensor;
}

}  // namespace

void Manifest::merge(const Manifest& other) {
  for (const auto& [rank, checksum] : other.headers) {
    if (!headers.emplace(rank, checksum).second) fail("rank {} wrote its shards twice", rank);
  }
  for (const auto& [name, theirs] : other.tensors) {
    Tensor& ours = tensors.try_emplace(name, Tensor{theirs.dtype}).first->second;
    for (const Part& part : theirs.parts) {
      ours.parts.push_back(part);
      if (theirs.dtype == ours.dtype && part.shard.whole == ours.parts[0].shard.whole) continue;
      fail("cannot save \"{}\": it is {} {} on rank {}, but {} {} on rank {}", printable(name),
           name_of(ours.dtype), ours.parts[0].shard.whole, ours.parts[0].rank,
           name_of(theirs.dtype), part.shard.whole, part.rank);
    }
  }
}

std::string Manifest::text() const {
  Json json = {{"format", kFormat},
               {"version", kVersion},
               {"state", state},
               {"files", Json::array()},
               {"tensors", Json::object()}};
  for (const auto& [rank, checksum] : headers) {
    json["files"].push_back({{"rank", rank}, {"header_checksum", checksum}});
  }
  for (const auto& [name, tensor] : tensors) {
    Json shards = Json::array();
    for (const Part& part : tensor.parts) {
      shards.push_back({{"rank", part.rank},
                        {"key", part.key},
                        {"ranges", ranges_json(part.shard)},
                        {"term", part.shard.term},
                        {"checksum", part.checksum}});
    }
    json["tensors"][name] = {{"dtype", safetensors_name(tensor.dtype)},
                             {"shape", tensor.parts[0].shard.whole},
                             {"shards", std::move(shards)}};
  }
  json["checksum"] = checksum_of(canonical(json));
  return canonical(json) + "\n";
}

Manifest Manifest::from_json(Json json, const std::string& what) {
  if (member(json, "format", Kind::string, what) != kFormat) {
    fail("{} is damaged, or not the manifest of a Rankwise checkpoint", what);
  }
  if (const uint64_t version = member(json, "version", Kind::number_unsigned, what);
      version > kVersion) {
    fail("{} has format version {}, and this Rankwise reads up to {}: upgrade it", what, version,
         kVersion);
  }
  const std::string checksum = member(json, "checksum", Kind::string, what);
  json.erase("checksum");
  if (checksum != checksum_of(canonical(json))) {
    fail("{} is damaged or was edited: it does not match its checksum. Use an earlier checkpoint",
         what);
  }
  Manifest manifest;
  manifest.state = json["state"];
  for (const Json& file : member(json, "files", Kind::array, what)) {
    manifest.headers[member(file, "rank", Kind::number_unsigned, what)] =
        member(file, "header_checksum", Kind::string, what);
  }
  for (const auto& [name, tensor] : member(json, "tensors", Kind::object, what).items()) {
    manifest.tensors[name] =
        tensor_from(tensor, fmt::format("{}: tensor \"{}\"", what, printable(name)));
  }
  return manifest;
}

std::string rank_file_name(int rank) { return fmt::format("rank-{:05}.safetensors", rank); }

std::string checksum_of(std::string_view bytes) {
  return fmt::format("{:016x}", XXH3_64bits(bytes.data(), bytes.size()));
}

std::string checksum_of(const TensorView& tensor) {
  return checksum_of(
      {reinterpret_cast<const char*>(tensor.data), tensor.numel() * size_of(tensor.dtype)});
}

std::string header_checksum_of(const Bytes& safetensors) {
  const auto length = safetensors.number<uint64_t>(0, "the length of the header");
  return checksum_of(safetensors.slice(sizeof length, length, "the header").data);
}

}  // namespace rankwise
