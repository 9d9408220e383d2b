#include <fstream>
#include <string_view>

#include "checker/diff/checkpoint_values.h"
#include "checker/diff/recordings.h"
#include "checker/explain/explain.h"
#include "common/checkpoint/checkpoint_manifest.h"
#include "common/files/json_file.h"
#include "common/frameworks/deepspeed.h"
#include "common/frameworks/megatron.h"
#include "common/frameworks/unnamed_masters.h"
#include "common/weights/distributed.h"
#include "common/weights/pickle.h"
#include "common/weights/weight_file.h"
#include "engine/data/tokens.h"
#include "rankwise/error.h"

namespace rankwise {
namespace {

void use(const Contents& contents) {
  constexpr int64_t kQuickToRead = 1 << 14;
  std::optional<ShardedTensor> previous;
  for (const auto& [name, stored] : contents.entries) {
    const auto* lazy = std::get_if<LazyTensor>(&stored);
    if (lazy == nullptr) continue;
    const ShardedTensor tensor = (*lazy)();
    if (element_count(tensor.shape) > kQuickToRead) continue;
    diff_tensor(name, tensor, previous.value_or(tensor), std::nullopt);
    previous = tensor;
  }
}

void use_as_any_program_saved_it(const Contents& contents) {
  use(contents);
  if (has_torch_dist_keys(contents)) use(with_named_masters(from_torch_dist(contents, {})));
}

/// The input is every file of every rank, in ZeRO 3 and in the other stages.
void as_deepspeed(const Bytes& input, const std::string& model_file) {
  int opened = 0;
  const auto open = [&](const std::string& name, const std::string&) {
    if (++opened > 8) throw Error(name + " is missing");
    return input;
  };
  use(with_named_masters(
      parse_deepspeed("input", {model_file, "zero_pp_rank_0_mp_rank_00_optim_states.pt"}, open)));
}

/// The metadata is followed by the one data file that stands for all.
void as_distributed(const Bytes& input) {
  const int64_t end = pickle::Document(input).end();
  use_as_any_program_saved_it(parse_distributed(
      {input}, [&](std::string_view) { return input.slice(end, input.size() - end, "the data"); }));
}

/// With the right checksum, which would otherwise stop every input.
void as_manifest(const Bytes& input) {
  nlohmann::json json = parse_json(input.data, input.name);
  if (!json.is_object()) return;
  json.erase("checksum");
  json["checksum"] = checksum_of(json.dump());
  for (const auto& [name, tensor] : Manifest::from_json(json, input.name).tensors) {
    for (const Manifest::Part& part : tensor.parts) part.shard.boxes();
  }
}

/// Through files in the working directory. An index of Megatron's is its own data file.
void as_tokens(const Bytes& input) {
  const std::filesystem::path path = input.data.starts_with("MMID") ? "m.bin" : "t.bin";
  std::ofstream(path, std::ios::binary) << input.data;
  if (path.stem() == "m") std::ofstream("m.idx", std::ios::binary) << input.data;
  const TokenFile tokens(path);
  std::vector<int64_t> ids(tokens.size());
  tokens.read(0, ids);
}

/// The input is the file `name` of rank 0, beside a whole one of rank 1.
void as_collectives(const Bytes& input, const std::filesystem::path& name) {
  std::ofstream(name, std::ios::binary) << input.data;
  const auto explanation = explain(collective_log::read_folder(name.parent_path()));
  render_text(explanation);
  to_json(explanation);
}

/// The input is a manifest, beside the tensors that the seed's lists.
void as_recording(const Bytes& input) {
  std::ofstream("recording/parallel/rank-0/manifest.jsonl", std::ios::binary) << input.data;
  diff_recordings("recording/serial", "recording/parallel", {});
}

/// Gives `data` to each parser that it might be meant for. They may throw nothing but `Error`.
void parse_anything(std::string_view data) {
  const Bytes input{.data = data, .name = "input"};
  const auto attempt = [](const auto& parse) {
    try {
      parse();
    } catch (const Error&) {
      return;
    }
  };
  attempt([&] { use_as_any_program_saved_it(parse_weight_file(input)); });
  if (data.find("param_shapes") != std::string_view::npos) {
    attempt([&] { as_deepspeed(input, "mp_rank_00_model_states.pt"); });
    attempt([&] { as_deepspeed(input, "zero_pp_rank_0_mp_rank_00_model_states.pt"); });
  }
  if (data.starts_with('\x80')) attempt([&] { as_distributed(input); });
  if (data.starts_with('{')) attempt([&] { as_manifest(input); });
  if (data.starts_with("RWTRACE")) attempt([&] { as_collectives(input, "trace/rank-0.trace"); });
  if (data.find("pg_config") != std::string_view::npos)
    attempt([&] { as_collectives(input, "dumps/0"); });
  if (data.find("\"role\"") != std::string_view::npos) attempt([&] { as_recording(input); });
  if (data.find_first_of("\x93M\x88\xa1") == 0) attempt([&] { as_tokens(input); });
}

}  // namespace
}  // namespace rankwise

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  rankwise::parse_anything({reinterpret_cast<const char*>(data), size});
  return 0;
}
