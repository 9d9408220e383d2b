#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checker/check/hang_watch.h"
#include "checker/check/program.h"
#include "checker/check/runner.h"
#include "checker/check/workspace.h"

namespace rankwise::check {

/// Runs commands. Each Python process that they start finds the hooks through its PYTHONPATH.
class CommandRunner : public Runner {
 public:
  /// Without a `reference`, that is rank 0's own program as a world of one.
  CommandRunner(const Workspace& workspace, std::vector<std::string> command,
                std::vector<std::string> reference, Seconds timeout);

  /// Throws a `Hang` of the candidate.
  std::string run(const nlohmann::json& settings) override;
  bool has_own_reference() const override { return !reference_.empty(); }

 private:
  Program rank_zero_alone() const;

  std::filesystem::path temporary_;
  std::vector<std::string> command_;
  std::vector<std::string> reference_;
  Seconds timeout_;
};

}  // namespace rankwise::check
