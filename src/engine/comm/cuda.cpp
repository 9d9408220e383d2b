#include "engine/comm/cuda.h"

#include <ATen/Context.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#ifdef USE_C10D_NCCL
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using NcclBackend = c10d::ProcessGroupNCCL;
#else  // torch 2.16 has only its successor
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using NcclBackend = c10d::nccl2::ProcessGroupNCCL;
#endif
#endif

#include "common/base/fail.h"
#include "common/base/text.h"

namespace rankwise {

c10::Device claim_device(c10::DeviceType type, int local_rank) {
  if (type == c10::kCPU) return c10::kCPU;
  const c10::impl::VirtualGuardImpl devices(type);
  const int count = static_cast<uint8_t>(devices.deviceCount());
  if (count == 0)
    fail("this host shows no GPU: check its driver and CUDA_VISIBLE_DEVICES, or use the CPU");
  // Slurm can give each task a GPU of its own, which is then the only one that it sees.
  const bool bound_by_launcher = count == 1 && std::getenv("SLURM_STEP_GPUS") != nullptr;
  if (local_rank >= count && !bound_by_launcher) {
    fail(
        "local rank {} needs a GPU of its own, but this host shows {}: use fewer ranks on it, or "
        "--backend threads, whose ranks share one",
        local_rank, counted(count, "GPU"));
  }
  const c10::Device device(type, static_cast<c10::DeviceIndex>(local_rank % count));
  at::globalContext().lazyInitDevice(type);
  devices.setDevice(device);
  // Backward then stays on this thread, and its collectives in this rank's order.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  return device;
}

#ifdef USE_C10D_NCCL

void require_cuda_build() {}

c10::intrusive_ptr<c10d::Backend> nccl_backend(const c10::intrusive_ptr<c10d::Store>& store,
                                               int rank, const std::vector<int>& members,
                                               c10::Device device,
                                               std::chrono::milliseconds timeout) {
  auto options = NcclBackend::Options::create();
  options->timeout = timeout;
  options->global_ranks_in_group.assign(members.begin(), members.end());
  auto backend =
      c10::make_intrusive<NcclBackend>(store, rank, static_cast<int>(members.size()), options);
  backend->setBoundDeviceId(device);
  return backend;
}

#else

void require_cuda_build() {
  fail(
      "this Rankwise was built without CUDA: use the CPU, with threads or gloo, or build it "
      "against a torch that has CUDA");
}

c10::intrusive_ptr<c10d::Backend> nccl_backend(const c10::intrusive_ptr<c10d::Store>& /*store*/,
                                               int /*rank*/, const std::vector<int>& /*members*/,
                                               c10::Device /*device*/,
                                               std::chrono::milliseconds /*timeout*/) {
  require_cuda_build();
  return {};
}

#endif

}  // namespace rankwise
