#include "engine/comm/stop_signal.h"

#include <sys/mman.h>

#include <atomic>
#include <csignal>
#include <mutex>
#include <new>

#include "rankwise/launch.h"

namespace rankwise {
namespace {

std::mutex mutex;
int catchers = 0;
struct sigaction former_action;
std::atomic<std::atomic<bool>*> flag = nullptr;

std::atomic<bool>* new_shared_flag() {
  void* page = mmap(nullptr, sizeof(std::atomic<bool>), PROT_READ | PROT_WRITE,
                    MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED) throw std::bad_alloc();
  return new (page) std::atomic<bool>(false);
}

}  // namespace

StopSignal::StopSignal() {
  const std::scoped_lock lock(mutex);
  if (flag == nullptr) flag = new_shared_flag();
  if (catchers++ > 0) return;
  struct sigaction action = {};
  action.sa_handler = [](int) { flag.load()->store(true); };
  action.sa_flags = SA_RESTART;
  sigaction(SIGTERM, &action, &former_action);
}

StopSignal::~StopSignal() {
  const std::scoped_lock lock(mutex);
  if (--catchers > 0) return;
  sigaction(SIGTERM, &former_action, nullptr);
  flag.load()->store(false);
}

bool stop_requested() { return flag != nullptr && flag.load()->load(); }

}  // namespace rankwise
