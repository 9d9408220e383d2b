#include "engine/data/python_step.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

#include "common/base/environment.h"
#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/files/descriptor.h"
#include "generated/hub_script.h"

namespace rankwise {
namespace {

/// The exit status of hub.py when it lacks a library, and ours when it cannot start.
constexpr int kUnsuitable = 3;

struct Outcome {
  int status = 0;
  std::string output;
};

/// Standard error stays ours, for the progress of a download.
Outcome run(std::vector<std::string> command) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) fail("cannot make a pipe: {}", std::strerror(errno));
  const Descriptor reader(ends[0]);
  std::vector<char*> argv(command.size() + 1);
  std::ranges::transform(command, argv.begin(), [](std::string& word) { return word.data(); });
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  pid_t child = 0;
  const int error = posix_spawnp(&child, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  if (error != 0) return {kUnsuitable, std::strerror(error)};

  Outcome outcome;
  std::array<char, 4096> block{};
  while (const ssize_t count = read(reader.get(), block.data(), block.size())) {
    if (count < 0 && errno != EINTR) break;
    outcome.output.append(block.data(), std::max<ssize_t>(count, 0));
  }
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  outcome.status = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  return outcome;
}

std::vector<std::string> interpreters() {
  if (const auto chosen = environment_variable("RANKWISE_PYTHON"); !chosen.empty()) return {chosen};
  if (kBuildPython.empty()) return {"python3"};
  return {std::string(kBuildPython), "python3"};
}

}  // namespace

std::string run_python_step(const std::vector<std::string>& arguments) {
  // -c would let a json.py in the user's folder stand in for the real one.
  const auto script =
      fmt::format("import sys; sys.path[:] = filter(None, sys.path)\n{}", kHubScript);
  std::vector<std::string> refusals;
  for (const auto& python : interpreters()) {
    std::vector<std::string> command = {python, "-c", script};
    command.insert(command.end(), arguments.begin(), arguments.end());
    auto [status, output] = run(std::move(command));
    if (status == 0) return output;
    if (status == kUnsuitable) {
      refusals.push_back(printable(python + ": " + output));
    } else if (output.empty()) {
      fail("{} ended with status {} in the step '{}'", printable(python), status, arguments[0]);
    } else {
      fail("{}", printable(output));
    }
  }
  fail(
      "hub names and tokenizers need a Python with two libraries ({}): run `pip install "
      "huggingface_hub tokenizers`, or set RANKWISE_PYTHON to an interpreter that has them",
      fmt::join(refusals, "; "));
}

}  // namespace rankwise
