#pragma once

#include <functional>
#include <string>

#include "common/launcher/job.h"
#include "engine/comm/outcome.h"
#include "rankwise/launch.h"

namespace rankwise {

using Body = std::function<std::string(World&)>;

/// A rank's place in a launch.
struct RankInfo {
  int rank;
  int size;
  /// Among the ranks that share this host's cores and devices.
  int local_rank;
  int local_size;
  /// Whether all take the first device, as threads do.
  bool shares_device = false;
};

/// What every kind of world has in common.
class LaunchedWorld : public World {
 public:
  LaunchedWorld(RankInfo info, LaunchOptions options) : info_(info), options_(std::move(options)) {}

  int rank() const override { return info_.rank; }
  int size() const override { return info_.size; }
  c10::Device device() const override { return device_; }
  Seconds timeout() const override { return options_.timeout; }

  /// Gives the calling thread, which must be a new one, this rank's cores and device, and runs
  /// `body` on it.
  Outcome run(const Body& body);

 protected:
  const LaunchOptions& options() const { return options_; }
  int local_rank_in(const std::vector<int>& members) const;

 private:
  RankInfo info_;
  LaunchOptions options_;
  c10::Device device_ = c10::kCPU;
};

/// Whether the calling thread runs the body of some launch.
bool is_inside_rank();

/// The cores that launches share out: as many as torch would use when first asked.
int core_count();

Outcome launch_threads(int ranks, const LaunchOptions& options, const Body& body);
Outcome launch_processes(int ranks, const LaunchOptions& options, const Body& body);
Outcome join_job(const Job& job, const LaunchOptions& options, const Body& body);

}  // namespace rankwise
