#include "engine/data/hub.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/file.h>
#include <sys/wait.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <functional>
#include <string_view>
#include <vector>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "generated/hub_script.h"

namespace rankwise {
namespace {

namespace fs = std::filesystem;

constexpr std::array kTokenizerFiles = {
    "tokenizer.json",    "tokenizer_config.json",   "vocab.json",      "merges.txt",  "vocab.txt",
    "added_tokens.json", "special_tokens_map.json", "tokenizer.model", "spiece.model"};

/// The exit status of hub.py when it lacks a library, and ours when it cannot start.
constexpr int kUnsuitable = 3;

struct Descriptor {
  explicit Descriptor(int fd) : fd(fd) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { close(fd); }

  /// Hands everything that is left to `consume`, a block at a time. False if reading fails.
  bool drain(const std::function<void(std::string_view)>& consume) const {
    std::vector<char> block(1 << 16);
    while (const ssize_t count = read(fd, block.data(), block.size())) {
      if (count > 0) consume({block.data(), static_cast<size_t>(count)});
      if (count < 0 && errno != EINTR) return false;
    }
    return true;
  }

  const int fd;
};

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

struct Outcome {
  int status = 0;
  std::string output;
};

/// Standard error stays ours, for the progress of a download.
Outcome run(std::vector<std::string> command) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) fail("cannot make a pipe: {}", std::strerror(errno));
  const Descriptor reader(ends[0]);
  std::vector<char*> argv(command.size() + 1);
  std::ranges::transform(command, argv.begin(), [](std::string& word) { return word.data(); });
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  pid_t child = 0;
  const int error = posix_spawnp(&child, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  if (error != 0) return {kUnsuitable, std::strerror(error)};

  Outcome outcome;
  reader.drain([&](std::string_view block) { outcome.output += block; });
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  outcome.status = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  return outcome;
}

std::vector<std::string> interpreters() {
  if (const auto chosen = variable("RANKWISE_PYTHON"); !chosen.empty()) return {chosen};
  return {std::string(kBuildPython), "python3"};
}

void run_script(const std::vector<std::string>& arguments) {
  // -c would let a json.py in the user's folder stand in for the real one.
  const auto script =
      fmt::format("import sys; sys.path[:] = filter(None, sys.path)\n{}", kHubScript);
  std::vector<std::string> refusals;
  for (const auto& python : interpreters()) {
    std::vector<std::string> command = {python, "-c", script};
    command.insert(command.end(), arguments.begin(), arguments.end());
    const auto [status, output] = run(std::move(command));
    if (status == 0) return;
    if (status == kUnsuitable) {
      refusals.push_back(printable(python + ": " + output));
    } else if (output.empty()) {
      fail("{} ended with status {} in the step '{}'", printable(python), status, arguments[0]);
    } else {
      fail("{}", printable(output));
    }
  }
  fail(
      "hub names and tokenizers need a Python with two libraries ({}): run `pip install "
      "huggingface_hub tokenizers`, or set RANKWISE_PYTHON to an interpreter that has them",
      fmt::join(refusals, "; "));
}

/// Names a cache entry after everything that its content depends on.
class Key {
 public:
  Key() {
    XXH3_INITSTATE(&state_);
    XXH3_128bits_reset(&state_);
    add(kHubScript);
  }

  void add(std::string_view text) {
    XXH3_128bits_update(&state_, text.data(), text.size());
    XXH3_128bits_update(&state_, "", 1);
  }

  void add_content(const fs::path& path) {
    const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    if (file.fd >= 0 && !fs::is_regular_file(path)) {
      fail("{} is not a regular file: save its text to one", printable(path.string()));
    }
    const auto hash = [&](auto block) { XXH3_128bits_update(&state_, block.data(), block.size()); };
    if (file.fd < 0 || !file.drain(hash)) {
      fail("cannot read {}: {}", printable(path.string()), std::strerror(errno));
    }
    add("");
  }

  fs::path entry(std::string_view extension) const {
    fs::path cache = variable("XDG_CACHE_HOME");
    if (cache.empty()) cache = fs::path(variable("HOME")) / ".cache";
    const auto hash = XXH3_128bits_digest(&state_);
    return cache / "rankwise" / fmt::format("{:016x}{:016x}{}", hash.high64, hash.low64, extension);
  }

 private:
  XXH3_state_t state_;
};

/// Runs the script, which creates `entry` atomically, unless that is `ready` or becomes so while we
/// wait for another rank.
void provide(const fs::path& entry, const std::function<bool()>& ready,
             const std::vector<std::string>& arguments) {
  if (ready()) return;
  std::error_code error;
  fs::create_directories(entry.parent_path(), error);
  const Descriptor lock(
      open((entry.string() + ".lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (lock.fd < 0) {
    fail("cannot write to the cache {} ({}): set XDG_CACHE_HOME to a folder that you can write to",
         printable(entry.parent_path().string()), error ? error.message() : std::strerror(errno));
  }
  flock(lock.fd, LOCK_EX);  // where the file system has no locks, ranks only repeat the work
  if (!ready()) run_script(arguments);
  if (!ready()) fail("{} was not written: is RANKWISE_PYTHON a Python?", printable(entry.string()));
}

bool present(const fs::path& path) {
  std::error_code error;
  return fs::exists(path, error);
}

bool could_be_hub_name(std::string_view name) {
  const auto letter = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  const auto allowed = [&](char c) { return letter(c) || c == '-' || c == '.' || c == '/'; };
  return !name.empty() && letter(name.front()) && letter(name.back()) &&
         std::ranges::all_of(name, allowed) && std::ranges::count(name, '/') <= 1;
}

/// A download's entry lists its files, one a line. The hub's cache may have lost some since.
std::vector<fs::path> downloaded_files(const fs::path& entry) {
  std::vector<fs::path> files;
  std::ifstream listing(entry);
  for (std::string line; std::getline(listing, line);) files.emplace_back(line);
  return std::ranges::all_of(files, present) ? files : std::vector<fs::path>{};
}

std::vector<std::string> tokenizer_files(const fs::path& folder) {
  std::vector<std::string> names;
  for (const char* name : kTokenizerFiles) {
    std::error_code error;  // a broken link counts, and fails when it is read
    if (fs::exists(fs::symlink_status(folder / name, error))) names.emplace_back(name);
  }
  return names;
}

}  // namespace

fs::path resolve_model(const std::string& folder_or_hub_name, bool with_weights) {
  const std::string& name = folder_or_hub_name;
  if (present(name)) {
    if (fs::is_directory(name)) return name;
    fail("the model {} is a file: give the folder that holds its config.json", printable(name));
  }
  if (!could_be_hub_name(name)) {
    fail(
        "the model folder '{}' does not exist: give a folder with a config.json, or a hub name "
        "such as distilbert/distilgpt2",
        printable(name));
  }
  const std::string step = with_weights ? "download" : "download-without-weights";
  Key key;
  for (const auto& part : {step, name, variable("HF_ENDPOINT"), variable("HF_HOME")}) key.add(part);
  const auto entry = key.entry(".files");
  std::vector<std::string> arguments = {step, entry, name};
  arguments.insert(arguments.end(), kTokenizerFiles.begin(), kTokenizerFiles.end());
  std::vector<fs::path> files;
  provide(entry, [&] { return !(files = downloaded_files(entry)).empty(); }, arguments);
  return files.front().parent_path();
}

bool has_tokenizer(const fs::path& folder) { return !tokenizer_files(folder).empty(); }

fs::path tokenize(const fs::path& folder, const fs::path& text_file) {
  Key key;
  for (const auto& name : tokenizer_files(folder)) {
    key.add(name);
    key.add_content(folder / name);
  }
  key.add_content(text_file);
  auto entry = key.entry(".npy");
  provide(entry, [&] { return present(entry); }, {"tokenize", entry, folder, text_file});
  return entry;
}

}  // namespace rankwise
