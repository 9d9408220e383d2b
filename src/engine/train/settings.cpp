#include "engine/train/settings.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>
#include <ranges>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/launcher/job.h"

namespace rankwise {
namespace {

using Json = nlohmann::json;

template <typename T>
T choose(const char* name, const std::string& word, const std::map<std::string, T>& choices) {
  const auto found = choices.find(word);
  if (found != choices.end()) return found->second;
  fail("{} is '{}'. Give one of {}.", name, printable(word),
       fmt::join(std::views::keys(choices), ", "));
}

/// Each takes the value if it is of its type, and otherwise returns what it should have been.
const char* take(const Json& json, std::string& value) {
  if (!json.is_string()) return "a string";
  value = json;
  return nullptr;
}

const char* take(const Json& json, std::vector<std::string>& value) {
  const Json list = json.is_array() ? json : Json::array({json});
  if (!std::ranges::all_of(list, &Json::is_string)) return "a string, or a list of them";
  value = list;
  return nullptr;
}

const char* take(const Json& json, int64_t& value) {
  if (!json.is_number_integer()) return "a whole number";
  value = json;
  return nullptr;
}

const char* take(const Json& json, double& value) {
  if (!json.is_number()) return "a number";
  value = json;
  return nullptr;
}

const char* take(const Json& json, bool& value) {
  if (!json.is_boolean()) return "true or false";
  value = json;
  return nullptr;
}

template <typename T>
const char* take(const Json& json, std::optional<T>& value) {
  return take(json, value.emplace());
}

template <typename T>
bool parses(const std::string& word, T& number) {
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), number);
  return error == std::errc() && end == word.data() + word.size();
}

template <typename T>
Json to_json(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}
Json to_json(const auto& value) { return value; }

}  // namespace

std::vector<Setting> table_of(Settings& s) {
  constexpr auto kTrain = Command::Train;
  OptimizerOptions& o = s.optimizer;
  return {
      {"model", &s.model, "A Hugging Face folder or hub name; default: a built-in GPT-2"},
      {"data", &s.data,
       "A file of text, tokens or documents (JSONL, Parquet); default: a built-in text"},
      {"token-width", &s.token_width, "Bytes for each id in a token file without a header"},
      {"layout", &s.layout, "How to split the work, such as dp=2,pp=2,tp=2"},
      {"steps", &s.steps, "Steps in all, also on resume; default: 2 to verify, 100 to train"},
      {"seq-len", &s.seq_len, "Tokens in a sequence; default: 64"},
      {"batch", &s.batch, "Sequences in a step, over all ranks"},
      {"seed", &s.seed, "Decides initial weights, dropout and the order of the data"},
      {"no-shuffle", &s.no_shuffle, "Take the sequences in the order of the file"},
      {"ignore-token", &s.ignore_token, "Labels with this id count for nothing"},
      {"lr", &o.lr, "AdamW's learning rate"},
      {"beta1", &o.beta1, "AdamW's decay of the first moment"},
      {"beta2", &o.beta2, "AdamW's decay of the second moment"},
      {"beta2-growth", &o.beta2_growth, "With this C, beta2 after k updates is at least 1 - k^-C"},
      {"eps", &o.eps, "AdamW's epsilon"},
      {"weight-decay", &o.weight_decay, "For tensors of two or more dimensions"},
      {"clip", &o.clip, "The largest norm of the gradient; 0 is off"},
      {"warmup-steps", &o.warmup_steps, "Steps over which the rate rises linearly"},
      {"decay-steps", &o.decay_steps, "The step at which a cosine decay reaches --min-lr"},
      {"min-lr", &o.min_lr, "The rate after the decay"},
      {"dtype", &s.dtype, "fp32, fp64, bf16 or fp16"},
      {"same-bits", &s.same_bits, "Give the serial run's bytes in every layout, or refuse it"},
      {"device", &s.device, "cpu or cuda", {}, false},
      {"backend", &s.backend, "threads, gloo or nccl", {}, false},
      {"timeout", &s.timeout, "The longest wait for a peer, in seconds", {}, false},
      {"sweep", &s.sweep, "Verify every split of up to this many ranks", Command::Verify, false},
      {"out", &s.out, "The folder for checkpoints, metrics and the model; default: a new one",
       kTrain, false},
      {"overwrite", &s.overwrite, "Replace the run that is in --out", kTrain, false},
      {"resume", &s.resume, "Continue from this run or checkpoint, under any layout", kTrain,
       false},
      {"epochs", &s.epochs, "Passes over the data in all, in place of --steps", kTrain, false},
      {"save-every", &s.save_every, "Save every this many steps, and not only at the end", kTrain},
      {"keep", &s.keep, "Checkpoints to keep; 0 keeps all", kTrain},
      {"holdout", &s.holdout, "The share of the data, at its end, that is kept for evaluation",
       kTrain},
      {"eval-every", &s.eval_every, "Evaluate every this many steps, and not only at start and end",
       kTrain},
      {"trace", &s.trace, "Log every rank's collectives in this folder, for rankwise explain",
       kTrain, false}};
}

void Setting::read_json(const Json& json, const std::string& source) const {
  const char* wanted = std::visit([&](auto* target) { return take(json, *target); }, value);
  if (wanted == nullptr) return;
  fail("{}{} is {}. Give {}.", source, name,
       printable(json.dump(-1, ' ', false, Json::error_handler_t::replace).substr(0, 200)), wanted);
}

void Setting::read_word(const std::string& word) const {
  int64_t whole = 0;
  double real = 0;
  const bool is_text = std::holds_alternative<std::string*>(value);
  read_json(is_text               ? Json(word)
            : parses(word, whole) ? Json(whole)
            : parses(word, real)  ? Json(real)
                                  : Json(word),
            "--");
}

void apply_settings(Settings& settings, const Json& values, const std::string& source) {
  const auto table = table_of(settings);
  std::map<std::string, std::string> seen;
  for (const auto& entry : values.items()) {
    std::string name = entry.key();
    std::ranges::replace(name, '_', '-');
    const auto found = std::ranges::find(table, name, &Setting::name);
    if (found == table.end()) {
      std::vector<std::string> names(table.size());
      std::ranges::transform(table, names.begin(), &Setting::name);
      const auto near = nearest(name, names);
      fail("{}: there is no key '{}'. {}", source, printable(entry.key()),
           near ? fmt::format("Did you mean '{}'?", *near)
                : "The keys are the flags that --help lists, at the top level.");
    }
    if (const auto [earlier, is_new] = seen.emplace(name, entry.key()); !is_new) {
      fail("{}: '{}' and '{}' are one key. Keep one.", source, earlier->second, entry.key());
    }
    found->read_json(entry.value(), source + ": ");
  }
}

Json saved_settings(Settings settings) {
  Json json = Json::object();
  for (const Setting& setting : table_of(settings)) {
    const Json value = std::visit([](auto* target) { return to_json(*target); }, setting.value);
    if (setting.saved && !value.is_null()) json[setting.name] = value;
  }
  return json;
}

EngineOptions Settings::engine_options(const Layout& chosen) const {
  return {.layout = chosen,
          .dtype = choose<at::ScalarType>("dtype", dtype,
                                          {{"fp32", at::kFloat},
                                           {"fp64", at::kDouble},
                                           {"bf16", at::kBFloat16},
                                           {"fp16", at::kHalf}}),
          .seed = static_cast<uint64_t>(seed),
          .optimizer = optimizer,
          // Threads reduce on the cores that backward needs, so they would gain nothing.
          .reduce_in_backward = backend != "threads" || current_job().has_value(),
          .same_bits = same_bits};
}

LaunchOptions Settings::launch_options() const {
  if (!(timeout > 0 && timeout <= 1e8)) {
    fail("timeout is {}. Give a positive number of seconds, up to 1e8.", timeout);
  }
  return {
      .transport = choose<Transport>(
          "backend", backend,
          {{"threads", Transport::Threads}, {"gloo", Transport::Gloo}, {"nccl", Transport::Nccl}}),
      .device =
          choose<c10::DeviceType>("device", device, {{"cpu", c10::kCPU}, {"cuda", c10::kCUDA}}),
      .timeout = Seconds(timeout),
      .trace = trace};
}

}  // namespace rankwise
