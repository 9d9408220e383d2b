#include "checker/check/phase_runs.h"

#include <fmt/format.h>
#include <algorithm>
#include <sstream>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/files/mapped_file.h"
#include "common/files/text_file.h"

namespace rankwise::check {

namespace fs = std::filesystem;
using nlohmann::json;

std::string RunFailed::summary() const {
  std::istringstream lines(what());
  std::string first;
  std::string place;
  std::string last;
  std::getline(lines, first);
  for (std::string line; std::getline(lines, line);) {
    line.erase(0, line.find_first_not_of(' '));
    const bool is_library = line.find("-packages/") != std::string::npos ||
                            line.find("/rankwise/") != std::string::npos;
    if (line.starts_with("File ") && !is_library) place = line + ": ";
    last = line;
  }
  return fmt::format("{} {}{}", first, place, last);
}

fs::path PhaseRuns::folder(const std::string& run) const {
  return workspace_.folder_of((is_wide_ ? "wide-" : "") + run);
}

Guide PhaseRuns::guide_with(const DataChoice& data) const {
  return {folder("candidate"), folder("probe"), options_.rules, data};
}

void PhaseRuns::run(const std::string& name, std::string what, const json& more) {
  if (is_wide_) what += ", with fp32 for 16-bit types";
  options_.progress("running " + what);
  const fs::path run = folder(name);
  fs::remove_all(run);
  fs::create_directories(run);
  json settings = {{"folder", run},
                   {"scratch", workspace_.temporary() / ("saved-" + run.filename().string())},
                   {"widen", is_wide_},
                   {"adaptors", options_.adaptors},
                   {"first_step", options_.first_step},
                   {"last_step", options_.last_step}};
  settings.update(more);
  const std::string failure = runner_.run(settings);
  fs::remove_all(settings["scratch"].get<fs::path>());
  if (fs::exists(run / "refusal")) fail("{}", printable(read_text(run / "refusal")));
  if (!failure.empty()) {
    throw RunFailed(
        fmt::format("{}{} {}", what, what.find(',') == std::string::npos ? "" : ",", failure));
  }
}

void PhaseRuns::require_steps(const std::string& name, std::string_view what) const {
  const auto is_log = [](const std::string& file) { return file.ends_with(".jsonl"); };
  if (std::ranges::any_of(names_in(folder(name)), is_log) &&
      RunLog(folder(name)).last_step() >= options_.first_step)
    return;
  throw RunFailed(
      fmt::format("{} ended before step {}. A step is a backward pass and an update, so updates "
                  "without gradients do not count. It is seen only in a Python that keeps the "
                  "PYTHONPATH that it is given",
                  what, options_.first_step));
}

std::optional<RunLog> PhaseRuns::try_run(const std::string& name, const std::string& what,
                                         const json& settings) {
  try {
    run(name, what, settings);
    require_steps(name, "the reference");
  } catch (const RunFailed&) {
    return std::nullopt;
  }
  return RunLog(folder(name));
}

}  // namespace rankwise::check
