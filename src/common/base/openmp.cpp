#include "common/base/openmp.h"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <exception>

namespace rankwise {
namespace {

template <typename Function>
Function* openmp_function(const char* name) {
  static void* const torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  return reinterpret_cast<Function*>(dlsym(torch != nullptr ? torch : RTLD_DEFAULT, name));
}

/// GNU's entry point, which LLVM's and Intel's runtimes have too.
using Parallel = void(void (*body)(void*), void* data, unsigned threads, unsigned flags);

struct Runtime {
  Parallel* parallel = openmp_function<Parallel>("GOMP_parallel");
  int (*max_threads)() = openmp_function<int()>("omp_get_max_threads");
  int (*team_size)() = openmp_function<int()>("omp_get_num_threads");
  int (*thread)() = openmp_function<int()>("omp_get_thread_num");
};

}  // namespace

void run_on_team(int most, const std::function<void(int, int)>& work) {
  static const Runtime runtime;
  if (most <= 1 || runtime.parallel == nullptr || runtime.max_threads() == 1) return work(0, 1);

  std::atomic_flag failed;
  std::exception_ptr error;
  auto body = [&] {
    try {
      if (const int thread = runtime.thread(); thread < most) {
        work(thread, std::min(most, runtime.team_size()));
      }
    } catch (...) {
      if (!failed.test_and_set()) error = std::current_exception();
    }
  };
  // The whole team starts, since GNU's runtime would end the threads that a smaller one leaves out.
  runtime.parallel([](void* data) { (*static_cast<decltype(body)*>(data))(); }, &body, 0, 0);
  if (error) std::rethrow_exception(error);
}

}  // namespace rankwise
