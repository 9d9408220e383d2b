#include "train/run_folder.h"

#include <cstring>

#include "base/fail.h"
#include "base/text.h"
#include "formats/output_file.h"

namespace rankwise {
namespace {

namespace fs = std::filesystem;

constexpr std::array kContents = {"checkpoints", "metrics.jsonl", "model"};

fs::path unused_folder() {
  fs::path path = "rankwise-run";
  for (int number = 2; fs::exists(path); ++number) path = fmt::format("rankwise-run-{}", number);
  return path;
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
    : path_(settings.out) {
  const fs::path shelf = resumed ? fs::canonical(resumed->folder()).parent_path() : fs::path();
  if (path_.empty())
    path_ =
        shelf.filename() == "checkpoints" ? shortened(shelf.parent_path()) : unused_folder();
  const std::string where = printable(path_.string());
  if (fs::exists(path_) && !fs::is_directory(path_))
    fail("--out {} is a file. Give a folder.", where);
  continues_ = resumed && is_same(shelf, path_ / "checkpoints");
  if (!holds_a_run() ||
      (continues_ && is_same(resumed->folder(), find_checkpoint(path_).value_or(""))))
    return;

  if (!settings.overwrite) {
    fail(
        "{} already holds {}. Give another --out, continue it with --resume, or replace it with "
        "--overwrite.",
        where, continues_ ? "later steps of this run" : "a run");
  }
  for (const char* name : kContents) {
    for (const std::string& input : {settings.model, settings.data}) {
      if (continues_ || input.empty() || !lies_in(input, path_ / name)) continue;
      fail("--overwrite would delete {}, which this run reads. Give another --out.",
           printable(input));
    }
  }
}

bool RunFolder::holds_a_run() const {
  return std::ranges::any_of(kContents, [&](const char* name) { return fs::exists(path_ / name); });
}

void RunFolder::open(int64_t steps_done) {
  fs::create_directories(path_);
  if (!continues_) {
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
}

void RunFolder::log(const nlohmann::ordered_json& metrics) {
  if (metrics_ << metrics.dump() << '\n' << std::flush) return;
  fail("cannot write {}: {}. Make room, and continue with --resume.",
       printable(metrics_file().string()), std::strerror(errno));
}

}  // namespace rankwise
