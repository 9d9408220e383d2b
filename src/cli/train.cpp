#include <fmt/format.h>

#include <cmath>

#include "cli/commands.h"
#include "cli/progress.h"
#include "cli/run_arguments.h"
#include "common/base/fail.h"
#include "common/base/text.h"
#include "engine/train/training.h"

namespace rankwise::cli {
namespace {

std::string line_of(const StepMetrics& m) {
  if (m.step == 0) return fmt::format("held-out loss {:.4f}", *m.eval_loss);
  std::string line = m.initial_eval_loss
                         ? fmt::format("held-out loss {:.4f} at the start\n", *m.initial_eval_loss)
                         : "";
  line += fmt::format("step {:<6} loss {:.4f}  grad norm {:<8.4g} lr {:.2e}  {} tokens/s", m.step,
                      m.loss, m.result.grad_norm, m.result.lr,
                      with_commas(std::llround(m.tokens_per_s)));
  if (m.result.skipped) line += "  skipped: the gradient is not finite";
  if (m.eval_loss) {
    line += fmt::format("\nheld-out loss {:.4f} after step {}", *m.eval_loss, m.step);
  }
  return line;
}

}  // namespace

int run_train(const RunArguments& arguments) {
  Settings settings = arguments.over({});
  if (settings.steps && settings.epochs) {
    fail("steps is {} and epochs is {}. Give one of them.", *settings.steps, *settings.epochs);
  }
  std::optional<Checkpoint> resumed;
  if (!settings.resume.empty()) {
    resumed = open_checkpoint(settings.resume);
    settings = arguments.over(settings_of(*resumed));
  }

  ProgressLine progress;
  const auto on_step = [&](const StepMetrics& metrics, int64_t total) {
    progress.clear();
    fmt::print("{}\n", arguments.json ? metrics.json().dump() : line_of(metrics));
    std::fflush(stdout);
    if (metrics.step == 0) return;
    progress.show(fmt::format("step {}/{}  loss {:.4f}  {} tokens/s", metrics.step, total,
                              metrics.loss, with_commas(std::llround(metrics.tokens_per_s))),
                  static_cast<double>(metrics.step), static_cast<double>(total));
  };
  const auto on_news = [&](const std::string& news) {
    progress.clear();
    fmt::print(stderr, "{}\n", news);
  };
  train(settings, resumed, {on_step, on_news});
  return kDone;
}

}  // namespace rankwise::cli
