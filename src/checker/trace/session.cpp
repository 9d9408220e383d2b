#include "checker/trace/session.h"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstring>
#include <mutex>

#include "checker/trace/listeners.h"
#include "common/base/fail.h"
#include "common/base/text.h"

namespace rankwise::collective_log {
namespace {

namespace fs = std::filesystem;

// A launcher ends the survivors of a failure with SIGTERM. Noting that, where the program would
// just die of it, tells them from the rank that caused the failure.
std::atomic<Writer*> log_to_mark = nullptr;
std::atomic<pid_t> its_process = 0;

void mark_and_die(int signal) {
  if (Writer* log = log_to_mark; log != nullptr && its_process == getpid()) {
    log->set_ending(Ending::Terminated);
  }
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

void replace_sigterm_handler(void (*expected)(int), void (*replacement)(int)) {
  struct sigaction action = {};
  sigaction(SIGTERM, nullptr, &action);
  if (action.sa_handler == expected) std::signal(SIGTERM, replacement);
}

void watch_sigterm(Writer* log) {
  its_process = getpid();
  log_to_mark = log;
  replace_sigterm_handler(SIG_DFL, mark_and_die);
}

void unwatch_sigterm(Writer* log) {
  if (log_to_mark.compare_exchange_strong(log, nullptr)) {
    replace_sigterm_handler(mark_and_die, SIG_DFL);
  }
}

fs::path writable_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error || access(folder.c_str(), W_OK) != 0) {
    fail("cannot write a trace to '{}': {}. Name a folder that can be written",
         printable(folder.string()), error ? error.message() : std::strerror(errno));
  }
  return fs::canonical(folder);
}

}  // namespace

/// One rank's log in one folder, which nested and later sessions share.
class Session::Log : public std::enable_shared_from_this<Log> {
 public:
  explicit Log(fs::path folder) : folder_(std::move(folder)) {}

  const fs::path& folder() const { return folder_; }

  void enter(std::optional<int> rank, int world) {
    const std::scoped_lock lock(mutex_);
    // Sessions that a forked child inherits never end in it.
    if (std::exchange(entered_in_, getpid()) != getpid()) inherited_ = sessions_;
    if (is_open() && (writer_->is_orphaned() || rank.value_or(rank_) != rank_)) {
      unwatch_sigterm(writer_.get());
      writer_.reset();
    }
    if (rank && !is_open()) open(*rank, world);
    if (is_open()) resume();
    if (sessions_++ > 0) return;
    subscription_.emplace([self = shared_from_this()](const Call& call, TracedCall& traced_call) {
      self->write(call, traced_call);
    });
  }

  void end(Ending ending) {
    const std::scoped_lock lock(mutex_);
    if (sessions_ <= inherited_ + 1 && is_open()) writer_->set_ending(ending);
  }

  void leave() {
    const std::scoped_lock lock(mutex_);
    if (--sessions_ > 0) return;
    subscription_.reset();
    unwatch_sigterm(writer_.get());
  }

 private:
  bool is_open() const { return writer_ && process_ == getpid(); }

  void open(int rank, int world) {
    writer_ = std::make_shared<Writer>(Writer::Options{rank, world, folder_});
    rank_ = rank;
    process_ = getpid();
  }

  void resume() {
    writer_->set_ending(Ending::None);
    if (!listens_by_thread()) watch_sigterm(writer_.get());
  }

  void write(const Call& call, TracedCall& traced_call) {
    const std::scoped_lock lock(mutex_);
    if (!is_open()) {
      open(call.rank, 0);
      resume();
    }
    if (call.rank == rank_) {
      traced_call.enter(writer_, call);
    } else if (!std::exchange(warned_, true)) {
      fmt::print(stderr, "rankwise: group {} is not traced: it does not list this rank as {}\n",
                 printable(call.group->name), rank_);
    }
  }

  const fs::path folder_;
  std::mutex mutex_;
  std::shared_ptr<Writer> writer_;
  int rank_ = 0;
  pid_t process_ = 0;
  int sessions_ = 0;
  int inherited_ = 0;
  pid_t entered_in_ = 0;
  bool warned_ = false;
  std::optional<Subscription> subscription_;
};

Session::Session(const fs::path& folder, std::optional<int> rank, int world) {
  static std::mutex mutex;
  static std::shared_ptr<Log> latest_of_process;
  thread_local std::shared_ptr<Log> latest_of_thread;
  const fs::path path = writable_folder(folder);
  const std::scoped_lock lock(mutex);
  auto& latest = listens_by_thread() ? latest_of_thread : latest_of_process;
  if (!latest || latest->folder() != path) latest = std::make_shared<Log>(path);
  latest->enter(rank, world);
  log_ = latest;
}

Session::~Session() { log_->leave(); }

void Session::end(bool raised) { log_->end(raised ? Ending::Raised : Ending::Finished); }

}  // namespace rankwise::collective_log
