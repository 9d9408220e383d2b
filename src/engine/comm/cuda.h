#pragma once

#include <c10/core/Device.h>
#include <c10/util/intrusive_ptr.h>

#include <chrono>
#include <vector>

namespace c10d {
class Backend;
class Store;
}  // namespace c10d

namespace rankwise {

/// Throws unless Rankwise was built against a torch with CUDA. Leaves the driver alone, so that
/// ranks can still be forked.
void require_cuda_build();

/// The device of that type for this host's rank `local_rank`, made current on the calling thread.
c10::Device claim_device(c10::DeviceType type, int local_rank);

c10::intrusive_ptr<c10d::Backend> nccl_backend(const c10::intrusive_ptr<c10d::Store>& store,
                                               int rank, const std::vector<int>& members,
                                               c10::Device device,
                                               std::chrono::milliseconds timeout);

}  // namespace rankwise
