#pragma once

#include <filesystem>
#include <memory>

namespace rankwise {

class TraceSession;

/// While it lives, logs this rank's collectives and messages in `folder`, for `rankwise explain`:
/// those of every Group and of every c10d::ProcessGroup. All ranks should begin and end theirs at
/// the same point of the program. A process group of some ranks must list them in its backend's
/// `global_ranks_in_group`. To trace a whole launch, set `LaunchOptions::trace` instead.
class Trace {
 public:
  Trace(const std::filesystem::path& folder, int rank, int world_size);
  ~Trace();
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;

 private:
  std::unique_ptr<TraceSession> session_;
  int exceptions_;
};

}  // namespace rankwise
