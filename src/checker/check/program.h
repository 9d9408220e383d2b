#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

namespace rankwise::check {

struct Program {
  std::vector<std::string> command;
  std::map<std::string, std::string> environment;
  /// Empty for the caller's.
  std::filesystem::path directory;
};

std::map<std::string, std::string> current_environment();

/// While one exists, SIGINT, SIGTERM and SIGHUP make `run_program` end the program and throw.
class InterruptGuard {
 public:
  InterruptGuard();
  ~InterruptGuard();
  InterruptGuard(const InterruptGuard&) = delete;
  InterruptGuard& operator=(const InterruptGuard&) = delete;

  /// The signal that has come, or 0.
  static int caught();
};

/// Runs `program`, with both of its outputs in the file `output`, until it exits or `is_done`.
/// Returns its exit status, or 0 if it was done. No process that it started is left.
int run_program(const Program& program, const std::filesystem::path& output,
                const std::function<bool()>& is_done);

/// The program's own error: its first traceback, or else the end of its output.
std::string error_in(const std::filesystem::path& output);

}  // namespace rankwise::check
