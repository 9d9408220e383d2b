#include "engine/verify/verify.h"

#include "checker/report/html.h"
#include "checker/report/render.h"
#include "cli/commands.h"
#include "cli/progress.h"
#include "cli/run_arguments.h"
#include "common/base/fail.h"
#include "common/files/output_file.h"
#include "common/launcher/job.h"
#include "engine/layout/sweep.h"
#include "engine/train/engine_core.h"
#include "engine/train/memory.h"
#include "engine/train/workload.h"

namespace rankwise::cli {
namespace {

using Reports = std::vector<std::pair<std::string, Report>>;

/// Each with the text that names it in the output.
std::vector<std::pair<std::string, Layout>> layouts_of(const Settings& settings,
                                                       const Model& model) {
  std::vector<std::pair<std::string, Layout>> layouts;
  layouts.reserve(settings.layout.size());
  for (const std::string& text : settings.layout) layouts.emplace_back(text, Layout::parse(text));
  if (settings.sweep) {
    if (current_job())
      fail("--sweep starts jobs of many sizes by itself. Run it without {}.",
           current_job()->launcher);
    for (const Layout& layout :
         sweep_layouts(*settings.sweep, capacity_of(model, settings.same_bits))) {
      layouts.emplace_back(layout.text(), layout);
    }
  }
  if (layouts.empty()) {
    const Layout replicas{.dp = current_job() ? current_job()->size : 2};
    layouts.emplace_back(replicas.text(), replicas);
  }
  return layouts;
}

std::string row_of(const std::string& layout, const Report& report, const Palette& palette) {
  const std::string word = fmt::format("{:<12}", name_of(report.verdict));
  const std::string verdict = report.verdict == Verdict::Equal      ? palette.good(word)
                              : report.verdict == Verdict::Diverged ? palette.bad(word)
                                                                    : palette.unsure(word);
  return fmt::format("{} {:>7} {:>11.1e}  {}\n", verdict, with_commas(report.checked),
                     report.sensitivity, printable(layout));
}

void print_summary(const Reports& reports, const Palette& palette) {
  int64_t equal = 0;
  for (const auto& [layout, report] : reports) {
    if (report.verdict == Verdict::Equal) {
      ++equal;
    } else {
      fmt::print("\n{}\n{}", palette.bold(printable(layout)), to_text(report, palette));
    }
  }
  fmt::print("\n{} of {} equal\n", equal, counted(std::ssize(reports), "layout"));
}

int worst_exit_code(const Reports& reports) {
  Verdict worst = Verdict::Equal;
  for (const auto& [layout, report] : reports) {
    if (worst != Verdict::Diverged && report.verdict != Verdict::Equal) worst = report.verdict;
  }
  return exit_code(worst);
}

}  // namespace

int run_verify(const RunArguments& arguments) {
  const Settings settings = arguments.over({});
  const int64_t steps = settings.steps.value_or(VerifyOptions().steps);
  if (steps < 1 || steps > INT32_MAX) {
    fail("steps is {}. Verify from 1 to {}.", steps, with_commas(INT32_MAX));
  }
  VerifyOptions options{.launch = settings.launch_options(), .steps = static_cast<int>(steps)};
  const Model architecture = open_architecture(settings.model).model;
  const auto layouts = layouts_of(settings, architecture);
  for (const auto& [text, layout] : layouts) {
    check_options(architecture, settings.engine_options(layout), options.launch.device);
    check_memory(architecture, settings.engine_options(layout), options.launch,
                 settings.same_bits ? 1 : 2);
  }
  const Workload workload = open_workload(settings);
  if (workload.note) fmt::print(stderr, "{}\n", *workload.note);
  const auto batches = [&](int64_t step) {
    return workload.corpus.training_batch((step - 1) * settings.batch, settings.batch);
  };

  const bool prints = !current_job() || current_job()->rank == 0;
  const bool as_table = !arguments.json && layouts.size() > 1;
  const Palette palette(stdout);
  if (prints && as_table) {
    fmt::print("{}\n", palette.bold("verdict      tensors sensitivity  layout"));
  }
  Reports reports;
  ProgressLine progress;
  for (const auto& entry : layouts) {
    const std::string& text = entry.first;
    const auto show = [&](int step) {
      const std::string which =
          layouts.size() > 1 ? fmt::format("{}/{}  ", reports.size() + 1, layouts.size()) : "";
      progress.show(fmt::format("{}{}  step {}/{}", which, printable(text), step, steps),
                    static_cast<double>(std::ssize(reports) * steps + step - 1),
                    static_cast<double>(std::ssize(layouts) * steps));
    };
    options.engine = settings.engine_options(entry.second);
    std::fflush(stdout);
    if (prints) show(1);
    const Report& report =
        reports.emplace_back(text, verify(workload.language_model.model, batches, options, show))
            .second;
    if (!prints) continue;
    progress.clear();
    if (arguments.json) {
      nlohmann::ordered_json line{{"layout", text}};
      line.update(to_json(report));
      fmt::print("{}\n", line.dump());
    } else if (as_table) {
      fmt::print("{}", row_of(text, report, palette));
    } else {
      fmt::print("{} on {}, {} of {} x {} tokens in {}\n{}", palette.bold(printable(text)),
                 counted(entry.second.ranks(), "rank"), counted(steps, "step"), settings.batch,
                 workload.seq_len, settings.dtype, to_text(report, palette));
    }
  }
  if (prints && as_table) print_summary(reports, palette);
  if (prints && !arguments.html.empty()) {
    write_file(arguments.html, to_html(reports), Durability::Cached);
  }
  // A launcher kills rank 0 as soon as another rank fails, so only rank 0 carries the verdict.
  return prints ? worst_exit_code(reports) : kDone;
}

}  // namespace rankwise::cli
