#include "engine/train/training.h"

#include <chrono>
#include <cmath>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "engine/kernels/product.h"
#include "engine/train/engine_core.h"
#include "engine/train/export.h"
#include "engine/train/memory.h"
#include "engine/train/run_folder.h"
#include "engine/train/workload.h"

namespace rankwise {
namespace {

using Json = nlohmann::json;

nlohmann::ordered_json number(double value) {
  if (std::isfinite(value)) return value;
  return std::isnan(value) ? "nan" : value > 0 ? "inf" : "-inf";
}

const Json& run_state(const Checkpoint& checkpoint) {
  const Json& state = checkpoint.state();
  if (state.contains("run") && state["run"].contains("settings") &&
      state["run"].contains("position")) {
    return state["run"];
  }
  fail(
      "{} was not saved by rankwise train. Load it with Engine::load, in the program that saved "
      "it.",
      printable(checkpoint.folder().string()));
}

/// Paths are saved so that they hold from any directory.
Settings anchored(Settings settings, int64_t seq_len) {
  for (std::string* path : {&settings.model, &settings.data}) {
    if (TokenFile::exists(*path)) *path = std::filesystem::absolute(*path).lexically_normal();
  }
  settings.seq_len = seq_len;
  return settings;
}

/// The user did not type a path that comes from the checkpoint, so say where it does come from.
void check_saved_paths(const Checkpoint& checkpoint, const Settings& settings) {
  const Settings saved = settings_of(checkpoint);
  for (const auto& [flag, member] :
       {std::pair{"model", &Settings::model}, std::pair{"data", &Settings::data}}) {
    const std::filesystem::path path = settings.*member;
    if (path != saved.*member || !path.is_absolute() || TokenFile::exists(path)) continue;
    fail(
        "the checkpoint was trained with {}, which is no longer there. Give its new place with "
        "--{}.",
        printable(path.string()), flag);
  }
}

/// Shapes do not show every change of architecture: the number of heads, for one.
void check_same_model(const Checkpoint& checkpoint, const Json& config) {
  const Json saved = run_state(checkpoint).value("config", config);
  Json both = saved;
  both.update(config);
  for (const auto& entry : both.items()) {
    const std::string& key = entry.key();
    const bool is_label =
        key.ends_with("dtype") || key == "transformers_version" || key.starts_with('_');
    if (is_label || saved.value(key, Json()) == config.value(key, Json())) continue;
    fail(
        "the checkpoint was trained with {} = {}, and the model's config now has {}. Give --model "
        "the folder that the run started from.",
        printable(key), printable(saved.value(key, Json()).dump()),
        printable(config.value(key, Json()).dump()));
  }
}

void check_counts(const Settings& s) {
  for (const auto& [name, count] :
       {std::pair{"steps", s.steps.value_or(0)}, std::pair{"save-every", s.save_every},
        std::pair{"keep", s.keep}, std::pair{"eval-every", s.eval_every}}) {
    if (count < 0 || count > INT32_MAX) {
      fail("{} is {}. Give a count from 0 to {}.", name, count, with_commas(INT32_MAX));
    }
  }
  if (s.epochs && !(*s.epochs >= 0 && *s.epochs <= 1e6)) {
    fail("epochs is {}. Give a number from 0 to a million.", *s.epochs);
  }
  if (s.layout.size() > 1) fail("train got {} layouts. Give one.", s.layout.size());
  if (s.eval_every > 0 && s.holdout == 0) {
    fail("eval-every is {}, but no data is held out. Give --holdout too, such as 0.01.",
         s.eval_every);
  }
}

/// One rank's loop.
class Training {
 public:
  Training(Engine& engine, const Settings& settings, const Workload& workload, RunFolder& folder,
           const TrainingListener& listener)
      : engine_(engine),
        core_(engine.core()),
        settings_(settings),
        workload_(workload),
        folder_(folder),
        listener_(listener),
        leads_(core_.rank.index() == 0) {}

  void resume(const Checkpoint& checkpoint) {
    core_.load(checkpoint);
    const Json& saved = run_state(checkpoint);
    position_ = saved["position"];
    epochs_offset_ = saved.value("epochs", epochs_in(position_)) - epochs_in(position_);
    tell(fmt::format("resuming after step {} from {}", core_.steps,
                     printable(checkpoint.folder().string())));
    const Json now = state();
    for (const char* key : {"data", "seq-len", "seed", "no-shuffle", "holdout"}) {
      if (saved["settings"].value(key, Json()) == now["settings"][key]) continue;
      tell(fmt::format(
          "note: {} has changed, so the batches are not those that the run would have had", key));
    }
    if (saved["settings"].value("same-bits", false) != settings_.same_bits) {
      tell(
          "note: same-bits has changed, so the bytes are not those of a serial run from the start");
    } else if (const std::string before = saved.value("arithmetic", arithmetic());
               settings_.same_bits && before != arithmetic()) {
      tell(
          fmt::format("note: the run has used {}, and this CPU uses {}, so the bytes are not those "
                      "that the run would have had",
                      printable(before), arithmetic()));
    }
  }

  void run() {
    const int64_t last = last_step();
    if (last < core_.steps) {
      fail(
          "steps is {}, and the checkpoint has done {}. Steps count from the start of the run: "
          "give more.",
          last, core_.steps);
    }
    if (settings_.same_bits) check_ranks_round_alike();
    if (leads_) folder_.open(core_.steps);
    if (workload_.note) tell(*workload_.note);
    const auto is_due = [&](int64_t every) {
      return core_.steps == last || (every > 0 && core_.steps % every == 0);
    };
    std::optional<double> initial_eval_loss = core_.steps == 0 ? held_out_loss() : std::nullopt;
    if (last == core_.steps && last > 0)
      tell("no step is left to take. Give more --steps or --epochs");
    if (last == 0 && initial_eval_loss) {
      report({.initial_eval_loss = initial_eval_loss, .eval_loss = initial_eval_loss}, last);
    }
    while (core_.steps < last) {
      StepMetrics metrics = step();
      metrics.initial_eval_loss = std::exchange(initial_eval_loss, std::nullopt);
      if (is_due(settings_.eval_every)) metrics.eval_loss = held_out_loss();
      report(metrics, last);
      check_is_alive(metrics, core_.steps == last);
      const bool stops =
          sum_over(core_.rank.everyone(), stop_requested() ? 1 : 0, core_.rank.device()) > 0;
      // Weights that may be broken must not push out the last good checkpoint.
      if (stops || core_.steps == last || (is_due(settings_.save_every) && lost_steps_ == 0)) {
        core_.save(folder_.path(), static_cast<int>(settings_.keep), state());
      }
      if (stops && core_.steps < last) {
        return tell(
            fmt::format("stopped by SIGTERM after step {}, and saved. Continue with --resume {}",
                        core_.steps, printable(folder_.path().string())));
      }
    }
    export_model(core_, workload_, folder_.model());
    tell("saved the model in " + printable(folder_.model().string()));
  }

 private:
  void tell(const std::string& news) const {
    if (leads_) listener_.on_news(news);
  }

  std::string arithmetic() const { return std::string(arithmetic_of(core_.options.dtype)); }

  void check_ranks_round_alike() const {
    const auto all = all_gather_text(core_.rank.everyone(), arithmetic(), core_.rank.device());
    const auto other = std::ranges::find_if(all, [&](const auto& one) { return one != all[0]; });
    if (other == all.end()) return;
    fail(
        "same-bits needs all ranks to round alike, but rank 0 uses {} and rank {} uses {}. Set "
        "ATEN_CPU_CAPABILITY=avx2 on all hosts.",
        printable(all[0]), other - all.begin(), printable(*other));
  }

  void report(const StepMetrics& metrics, int64_t last) const {
    if (!leads_) return;
    folder_.log(metrics.json());
    listener_.on_step(metrics, last);
  }

  double epochs_in(int64_t sequences) const {
    return static_cast<double>(sequences) / static_cast<double>(workload_.corpus.training_count());
  }
  double epochs_done() const { return epochs_in(position_) + epochs_offset_; }

  int64_t last_step() const {
    if (!settings_.epochs) return settings_.steps.value_or(100);
    const double steps = (*settings_.epochs - epochs_done()) / epochs_in(settings_.batch);
    return core_.steps + static_cast<int64_t>(std::ceil(std::max(steps - 1e-6, 0.0)));
  }

  Json state() const {
    Settings settings = anchored(settings_, workload_.seq_len);
    if (settings.epochs) settings.steps = last_step();
    return {{"position", position_},
            {"epochs", epochs_done()},
            {"arithmetic", arithmetic()},
            {"config", workload_.language_model.config},
            {"settings", saved_settings(settings)}};
  }

  /// An overflow in fp16 is routine while the loss scale can still back off. Others are not.
  void check_is_alive(const StepMetrics& metrics, bool is_last) {
    constexpr int kMostLostSteps = 10;
    const bool can_back_off = metrics.loss_scale.value_or(0) > core_.options.loss_scaling.least;
    lost_steps_ = metrics.result.skipped && !can_back_off ? lost_steps_ + 1 : 0;
    if (lost_steps_ < kMostLostSteps && (!is_last || std::isfinite(metrics.loss))) return;
    fail(
        "the run has broken down: at step {} the loss is {} and the gradient's norm {}. Resume "
        "from an earlier checkpoint with a lower --lr or a wider --dtype.",
        metrics.step, metrics.loss, metrics.result.grad_norm);
  }

  StepMetrics step() {
    const auto start = std::chrono::steady_clock::now();
    StepMetrics metrics{.step = core_.steps + 1};
    if (core_.options.dtype == at::kHalf) metrics.loss_scale = core_.loss_scale.value;
    engine_.zero_grad();
    metrics.loss =
        engine_.forward_backward(workload_.corpus.training_batch(position_, settings_.batch));
    metrics.result = engine_.step();
    position_ += settings_.batch;
    const Seconds elapsed = std::chrono::steady_clock::now() - start;
    metrics.tokens_per_s =
        static_cast<double>(settings_.batch * workload_.seq_len) / elapsed.count();
    return metrics;
  }

  std::optional<double> held_out_loss() {
    const Corpus& corpus = workload_.corpus;
    if (corpus.held_out_count() == 0) return std::nullopt;
    double sum = 0;
    double terms = 0;
    for (int64_t first = 0; first < corpus.held_out_count(); first += settings_.batch) {
      const Batch batch = corpus.held_out_batch(first, settings_.batch);
      if (*batch.loss_terms == 0) continue;
      sum += engine_.evaluate(batch) * *batch.loss_terms;
      terms += *batch.loss_terms;
    }
    return sum / terms;
  }

  Engine& engine_;
  EngineCore& core_;
  const Settings& settings_;
  const Workload& workload_;
  RunFolder& folder_;
  const TrainingListener& listener_;
  bool leads_;
  /// The sequences that training has seen.
  int64_t position_ = 0;
  /// Not 0 if the data, or how it is cut, has changed since the run began.
  double epochs_offset_ = 0;
  /// Skipped in a row.
  int lost_steps_ = 0;
};

}  // namespace

nlohmann::ordered_json StepMetrics::json() const {
  nlohmann::ordered_json json{{"step", step}};
  if (step > 0) {
    json.update({{"loss", number(loss)},
                 {"grad_norm", number(result.grad_norm)},
                 {"lr", result.lr},
                 {"tokens_per_s", number(std::round(tokens_per_s * 10) / 10)}});
  }
  if (result.skipped) json["skipped"] = true;
  if (loss_scale) json["loss_scale"] = *loss_scale;
  if (initial_eval_loss) json["initial_eval_loss"] = number(*initial_eval_loss);
  if (eval_loss) json["eval_loss"] = number(*eval_loss);
  return json;
}

Settings settings_of(const Checkpoint& checkpoint) {
  Settings settings;
  apply_settings(settings, run_state(checkpoint)["settings"],
                 printable(checkpoint.folder().string()));
  return settings;
}

void train(const Settings& settings, const std::optional<Checkpoint>& resumed,
           const TrainingListener& listener) {
  check_counts(settings);
  const EngineOptions options =
      settings.engine_options(Layout::parse(settings.layout.empty() ? "" : settings.layout[0]));
  LaunchOptions launch_options = settings.launch_options();
  launch_options.catch_sigterm = true;
  if (resumed) check_saved_paths(*resumed, settings);
  const LanguageModel architecture = open_architecture(settings.model);
  if (resumed) check_same_model(*resumed, architecture.config);
  check_options(architecture.model, options, launch_options.device);
  check_memory(architecture.model, options, launch_options, 0);
  RunFolder folder(settings, resumed);
  const Workload workload = open_workload(settings, !resumed);

  launch(options.layout.ranks(), launch_options, [&](World& world) {
    Engine engine(world, workload.language_model.model, options);
    Training training(engine, settings, workload, folder, listener);
    if (resumed) training.resume(*resumed);
    training.run();
    return std::string();
  });
}

}  // namespace rankwise
