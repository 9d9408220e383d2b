#include "engine/data/tokenizer.h"

#include <fcntl.h>
#include <sys/file.h>
#include <xxhash.h>

#include <cerrno>
#include <cstring>
#include <string>
#include <vector>

#include "common/base/environment.h"
#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/files/descriptor.h"
#include "common/files/mapped_file.h"
#include "engine/data/python_step.h"
#include "generated/python_steps.h"

namespace rankwise {
namespace {

namespace fs = std::filesystem;

std::vector<std::string> tokenizer_files(const fs::path& folder) {
  std::vector<std::string> names;
  if (folder.empty()) return names;
  for (const char* name : kTokenizerFiles) {
    std::error_code error;  // a broken link counts, and fails when it is read
    if (fs::exists(fs::symlink_status(folder / name, error))) names.emplace_back(name);
  }
  return names;
}

/// Named after everything that the ids depend on.
fs::path cache_entry(const std::string& step, const fs::path& folder, const fs::path& text_file) {
  std::string digests;
  const auto add = [&](std::string_view bytes) {
    const auto digest = XXH3_128bits(bytes.data(), bytes.size());
    digests += fmt::format("{:016x}{:016x}", digest.high64, digest.low64);
  };
  add(step);
  for (const PythonModule& module : kPythonSteps) add(module.source);
  for (const auto& name : tokenizer_files(folder)) {
    add(name);
    add(map_file(folder / name).data);
  }
  add(map_file(text_file).data);
  const auto key = XXH3_128bits(digests.data(), digests.size());
  return user_cache_folder() / "rankwise" /
         fmt::format("{:016x}{:016x}.npy", key.high64, key.low64);
}

/// Where the file system has no locks, ranks only repeat the work.
Descriptor lock_entry(const fs::path& entry) {
  std::error_code error;
  fs::create_directories(entry.parent_path(), error);
  Descriptor lock(open((entry.string() + ".lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (!lock.is_open()) {
    fail("cannot write to the cache {} ({}): set XDG_CACHE_HOME to a folder that you can write to",
         printable(entry.parent_path().string()), error ? error.message() : std::strerror(errno));
  }
  flock(lock.get(), LOCK_EX);
  return lock;
}

fs::path cached_ids(const std::string& step, std::string_view packages, const fs::path& folder,
                    const fs::path& text_file) {
  fs::path entry = cache_entry(step, folder, text_file);
  std::error_code ignored;
  if (fs::exists(entry, ignored)) return entry;
  const Descriptor lock = lock_entry(entry);
  if (!fs::exists(entry, ignored)) run_python_step({step, entry, folder, text_file}, packages);
  if (!fs::exists(entry, ignored)) {
    fail("{} was not written: is RANKWISE_PYTHON a Python?", printable(entry.string()));
  }
  return entry;
}

}  // namespace

bool has_tokenizer(const fs::path& folder) { return !tokenizer_files(folder).empty(); }

fs::path tokenize(const fs::path& folder, const fs::path& text_file) {
  return cached_ids("tokenize", "huggingface_hub tokenizers", folder, text_file);
}

fs::path tokenize_documents(const fs::path& folder, const fs::path& file) {
  return cached_ids("documents", "transformers jinja2 pyarrow", folder, file);
}

}  // namespace rankwise
