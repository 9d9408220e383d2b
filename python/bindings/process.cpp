#include "abi.h"
#include "common/launcher/job.h"

namespace rankwise::abi {
extern "C" {

Reply rankwise_version() { return {.text = RANKWISE_VERSION}; }

/// [rank, world size], or null.
Reply rankwise_launched_rank() {
  return guarded([] {
    const auto job = current_job();
    return json_reply(job ? nlohmann::json{job->rank, job->size} : nlohmann::json());
  });
}
}
}  // namespace rankwise::abi
