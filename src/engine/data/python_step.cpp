#include "engine/data/python_step.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <nlohmann/json.hpp>

#include "common/base/environment.h"
#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/files/descriptor.h"
#include "generated/python_steps.h"

namespace rankwise {
namespace {

/// The exit status of a step when it lacks a library, and ours when it cannot start.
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

/// Makes a module of each source in the first argument, and runs the last.
constexpr const char* kLoader = R"(import sys
sys.path[:] = filter(None, sys.path)  # or a json.py in the user's folder would hide the real one
import json, types
for name, source in json.loads(sys.argv.pop(1)):
    name = "__main__" if name == "main" else "python_steps." + name
    sys.modules[name] = types.ModuleType(name)
    exec(compile(source, name, "exec"), vars(sys.modules[name]))
)";

std::string sources_as_json() {
  auto sources = nlohmann::json::array();
  for (const auto& [name, source] : kPythonSteps) {
    sources.push_back(nlohmann::json::array({name, source}));
  }
  return sources.dump();
}

}  // namespace

std::string run_python_step(const std::vector<std::string>& arguments, std::string_view packages) {
  std::vector<std::string> refusals;
  for (const auto& python : interpreters()) {
    std::vector<std::string> command = {python, "-c", kLoader, sources_as_json()};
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
      "this needs Python libraries that are missing ({}): run `pip install {}`, or set "
      "RANKWISE_PYTHON to an interpreter that has them",
      fmt::join(refusals, "; "), packages);
}

}  // namespace rankwise
