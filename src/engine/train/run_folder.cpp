#include "engine/train/run_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <chrono>
#include <cstring>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/files/output_file.h"
#include "engine/train/event_file.h"

namespace rankwise {
namespace {

namespace fs = std::filesystem;

constexpr std::array kContents = {"checkpoints", "metrics.jsonl", "tensorboard", "model"};

fs::path claim_new_folder() {
  for (int number = 1;; ++number) {
    fs::path path = number == 1 ? "rankwise-run" : fmt::format("rankwise-run-{}", number);
    if (!fs::exists(path) && fs::create_directory(path)) return path;
  }
}

bool is_same(const fs::path& a, const fs::path& b) {
  std::error_code missing;
  return fs::equivalent(a, b, missing);
}

bool lies_in(const fs::path& inner, const fs::path& outer) {
  const fs::path relative =
      fs::weakly_canonical(inner).lexically_relative(fs::weakly_canonical(outer));
  return !relative.empty() && *relative.begin() != "..";
}

fs::path shortened(const fs::path& path) { return lies_in(path, ".") ? fs::proximate(path) : path; }

}  // namespace

RunFolder::RunFolder(const Settings& settings, const std::optional<Checkpoint>& resumed)
    : path_(settings.out), overwrite_(settings.overwrite) {
  if (resumed) {
    const fs::path shelf = fs::canonical(resumed->folder()).parent_path();
    const fs::path run = shelf.parent_path();
    const bool is_in_a_run = shelf.filename() == "checkpoints" && fs::exists(run / "metrics.jsonl");
    if (is_in_a_run && path_.empty()) path_ = shortened(run);
    if (is_in_a_run && is_same(run, path_)) continued_ = resumed->folder();
  }
  if (path_.empty()) return;
  if (fs::exists(path_) && !fs::is_directory(path_)) {
    fail("--out {} is a file. Give a folder.", printable(path_.string()));
  }
  check_is_free();
  for (const char* name : kContents) {
    for (const std::string& input :
         {settings.model, settings.data, continued_ ? "" : settings.resume}) {
      if (!fs::exists(input) || !lies_in(input, path_ / name)) continue;
      fail("writing to {} would replace {}, which this run reads. Give another --out.",
           printable(path_.string()), printable(input));
    }
  }
}

RunFolder::~RunFolder() {
  if (lock_ >= 0) close(lock_);
}

std::optional<fs::path> RunFolder::later_checkpoint() const {
  const auto latest = find_checkpoint(path_);
  return latest && !is_same(*latest, *continued_) ? latest : std::nullopt;
}

void RunFolder::check_is_free() const {
  const auto is_there = [&](const char* name) { return fs::exists(path_ / name); };
  if (overwrite_ ||
      (continued_ ? !later_checkpoint() : std::ranges::none_of(kContents, is_there))) {
    return;
  }
  fail(
      "{} already holds {}. Give another --out, continue it with --resume, or replace it with "
      "--overwrite.",
      printable(path_.string()), continued_ ? "later steps of this run" : "a run");
}

void RunFolder::open(int64_t steps_done) {
  if (path_.empty()) path_ = claim_new_folder();
  fs::create_directories(path_);
  lock_ = ::open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (flock(lock_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    fail("another run is writing to {} right now. Give another --out, or wait for it.",
         printable(path_.string()));
  }
  check_is_free();
  if (continued_) {
    // Or the next --resume would take up the abandoned steps. The rename makes each go all at once.
    while (const auto later = later_checkpoint()) {
      const fs::path discarded = path_ / ".discarded";
      fs::remove_all(discarded);
      fs::rename(*later, discarded);
      fs::remove_all(discarded);
    }
  } else {
    for (const char* name : kContents) fs::remove_all(path_ / name);
  }
  std::string kept;
  std::ifstream earlier(metrics_file());
  for (std::string line; std::getline(earlier, line);) {
    const auto metrics =
        nlohmann::json::parse(line, nullptr, false);  // a killed run may leave half a line
    if (metrics.contains("step") && metrics["step"] <= steps_done) kept += line + "\n";
  }
  write_file(metrics_file(), kept, Durability::Cached);
  metrics_.open(metrics_file(), std::ios::app);

  // TensorBoard reads the files in the order of their names.
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  fs::create_directory(path_ / "tensorboard");
  events_.open(path_ / fmt::format("tensorboard/events.out.tfevents.{}", now.count()));
  events_ << opening_events(steps_done + 1);
}

void RunFolder::log(const nlohmann::ordered_json& metrics) {
  metrics_ << metrics.dump() << '\n' << std::flush;
  if (metrics_ && events_ << events_of(metrics) << std::flush) return;
  fail("cannot write {}: {}. Make room, and continue with --resume.",
       printable((metrics_ ? path_ / "tensorboard" : metrics_file()).string()),
       std::strerror(errno));
}

}  // namespace rankwise
