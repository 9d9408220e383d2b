#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "checker/recording/recording.h"
#include "checker/recording/recording_names.h"
#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/numeric/convert.h"
#include "common/numeric/digest.h"

namespace rankwise::recording {
namespace {

namespace fs = std::filesystem;

/// Smaller tensors share a file of about this size.
constexpr int64_t kFileBytes = 4 << 20;

/// A manifest, open for appending and locked against another process of the same rank.
class Manifest {
 public:
  explicit Manifest(fs::path path) : path_(std::move(path)) {
    descriptor_ = ::open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (descriptor_ < 0) fail_to_write();
    // Other errors mean a file system without locks.
    if (::flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      ::close(descriptor_);
      fail(
          "another process is recording to {}: give each job its own folder, and start recording "
          "after the process group exists or with RANK and WORLD_SIZE set",
          printable(path_.parent_path().string()));
    }
    if (::ftruncate(descriptor_, 0) != 0) {
      ::close(descriptor_);
      fail_to_write();
    }
  }
  ~Manifest() {
    // A forked child, such as a data loader, would otherwise keep the lock.
    if (::getpid() == owner_) ::flock(descriptor_, LOCK_UN);
    ::close(descriptor_);
  }
  Manifest(const Manifest&) = delete;
  Manifest& operator=(const Manifest&) = delete;

  void append(std::string_view text) const {
    while (!text.empty()) {
      const ssize_t written = ::write(descriptor_, text.data(), text.size());
      if (written < 0 && errno != EINTR) fail_to_write();
      if (written > 0) text.remove_prefix(written);
    }
  }

 private:
  [[noreturn]] void fail_to_write() const {
    fail("cannot write {}: {}", printable(path_.string()), std::strerror(errno));
  }

  fs::path path_;
  int descriptor_ = -1;
  pid_t owner_ = ::getpid();
};

std::string line_of(const nlohmann::json& json) {
  return json.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

/// Leaves any file that a recording would not have written.
void remove_tensor_files(const fs::path& folder) {
  for (const auto& file : fs::directory_iterator(folder)) {
    const std::string name = file.path().filename().string();
    const size_t digits = name.find_first_not_of("0123456789");
    if (digits == std::string::npos || digits < 6) continue;
    const std::string_view rest = std::string_view(name).substr(digits);
    if (rest == ".safetensors" || rest == ".safetensors.partial") fs::remove(file.path());
  }
}

void remove_ranks_from(const fs::path& folder, int first) {
  for (int rank = first; fs::exists(rank_folder(folder, rank) / kManifest); ++rank) {
    remove_tensor_files(rank_folder(folder, rank));
    fs::remove(rank_folder(folder, rank) / kManifest);
    std::error_code holds_other_files;
    fs::remove(rank_folder(folder, rank), holds_other_files);
  }
}

TensorView copy_of(const TensorView& values) {
  const auto bytes =
      std::make_shared<std::vector<std::byte>>(values.numel() * size_of(values.dtype));
  to_bytes(values, *bytes);
  return TensorView::contiguous(bytes->data(), values.dtype, values.shape, bytes);
}

}  // namespace

struct RecordingWriter::State {
  fs::path folder;
  std::optional<Manifest> manifest;
  int64_t files = 0;
  // What the next file will hold.
  std::vector<TensorEntry> entries;
  std::vector<TensorView> tensors;
  std::string lines;
  int64_t bytes = 0;
};

RecordingWriter::RecordingWriter(const fs::path& folder, int rank, int world, bool filtered) try
    : state_(std::make_unique<State>()) {
  if (rank < 0 || rank >= world || world > kMostRanks) {
    fail("cannot record rank {} of {}: ranks count from 0, and there may be {} at most", rank,
         world, kMostRanks);
  }
  if (folder.empty()) fail("the folder to record to has an empty name: give one");
  // The program may change its working directory.
  state_->folder = rank_folder(fs::absolute(folder), rank);
  fs::create_directories(state_->folder);
  state_->manifest.emplace(state_->folder / kManifest);
  remove_tensor_files(state_->folder);
  if (rank == 0) remove_ranks_from(folder, world);
  state_->manifest->append(line_of({{"format", kFormat},
                                    {"version", kRecordingVersion},
                                    {"rank", rank},
                                    {"world", world},
                                    {"filtered", filtered}}));
} catch (const fs::filesystem_error& error) {
  fail("cannot record to {}: {}", printable(folder.string()), error.code().message());
}

RecordingWriter::~RecordingWriter() = default;

void RecordingWriter::add(nlohmann::json line, const TensorView& values) {
  State& state = *state_;
  if (!state.manifest) fail("the recording in {} has ended", printable(state.folder.string()));
  const int64_t bytes = values.numel() * static_cast<int64_t>(size_of(values.dtype));
  if (state.bytes + bytes > kFileBytes) flush();
  const std::string key = std::to_string(state.entries.size());
  line["file"] = state.files;
  line["key"] = key;
  line["dtype"] = safetensors_name(values.dtype);
  line["shape"] = values.shape;
  line["checksum"] = digest_of(values);
  state.lines += line_of(line);
  state.entries.push_back({key, values.dtype, values.shape});
  state.bytes += bytes;
  const bool fills_file = state.bytes > kFileBytes;
  state.tensors.push_back(fills_file ? values : copy_of(values));
  if (fills_file) flush();
}

void RecordingWriter::remark(const nlohmann::json& line) {
  if (state_->manifest) state_->manifest->append(line_of(line));
}

void RecordingWriter::flush() {
  State& state = *state_;
  if (state.entries.empty()) return;
  SafetensorsWriter file(state.folder / tensor_file(state.files), state.entries);
  for (size_t i = 0; i < state.entries.size(); ++i) {
    file.write(state.entries[i].name, state.tensors[i]);
  }
  file.finish(Durability::Cached);
  state.manifest->append(state.lines);
  ++state.files;
  state.entries.clear();
  state.tensors.clear();
  state.lines.clear();
  state.bytes = 0;
}

void RecordingWriter::finish_step(int step) {
  flush();
  if (state_->manifest) state_->manifest->append(line_of({{"finished", step}}));
}

void RecordingWriter::end(Ending ending, const std::string& reason) {
  if (!state_->manifest) return;
  flush();
  state_->manifest->append(
      line_of({{"ended", kEndings.at(static_cast<size_t>(ending))}, {"reason", reason}}));
  state_->manifest.reset();
}

}  // namespace rankwise::recording
