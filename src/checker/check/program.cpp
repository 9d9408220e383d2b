#include "checker/check/program.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>
#include <array>
#include <atomic>
#include <csignal>
#include <cstring>
#include <fstream>
#include <sstream>
#include <thread>

#include "common/base/fail.h"
#include "common/base/text.h"

namespace rankwise::check {
namespace {

constexpr std::array kSignals = {SIGINT, SIGTERM, SIGHUP};
std::array<struct sigaction, kSignals.size()> former_actions;
std::atomic<int> caught_signal = 0;

std::vector<pid_t> own_children() {
  std::vector<pid_t> children;
  std::error_code ignored;
  for (const auto& process : std::filesystem::directory_iterator("/proc", ignored)) {
    std::string status;
    std::getline(std::ifstream(process.path() / "stat"), status);
    std::istringstream after_name(status.substr(status.rfind(')') + 1));
    char state = 0;
    pid_t parent = 0;
    if (after_name >> state >> parent && parent == getpid()) children.push_back(std::stoi(status));
  }
  return children;
}

/// Launchers give ranks sessions of their own. But orphans become this process's children, so
/// ending those, generation by generation, ends all.
class Descendants {
 public:
  Descendants() { prctl(PR_SET_CHILD_SUBREAPER, 1); }
  Descendants(const Descendants&) = delete;
  Descendants& operator=(const Descendants&) = delete;

  ~Descendants() {
    for (auto children = own_children(); !children.empty(); children = own_children()) {
      for (const pid_t child : children) kill(child, SIGKILL);
      for (const pid_t child : children) waitpid(child, nullptr, 0);
    }
  }
};

std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });
  return pointers;
}

pid_t start(const Program& program, const std::filesystem::path& output) {
  std::vector<std::string> words = program.command;
  std::vector<std::string> variables;
  variables.reserve(program.environment.size());
  for (const auto& [name, value] : program.environment) variables.push_back(name + "=" + value);
  const auto arguments = pointers_to(words);
  const auto environment = pointers_to(variables);
  const pid_t child = fork();
  if (child < 0) fail("cannot start a process: {}", std::strerror(errno));
  if (child > 0) return child;

  // Ctrl-C is for the checker alone: a program that hears it may save a followed model.
  setsid();
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  dup2(open(output.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666), STDOUT_FILENO);
  dup2(STDOUT_FILENO, STDERR_FILENO);
  if (program.directory.empty() || chdir(program.directory.c_str()) == 0)
    execvpe(arguments[0], arguments.data(), environment.data());
  dprintf(STDERR_FILENO, "cannot run %s: %s\n", arguments[0], std::strerror(errno));
  _exit(127);
}

}  // namespace

std::map<std::string, std::string> current_environment() {
  std::map<std::string, std::string> variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    if (const size_t equals = text.find('='); equals != std::string::npos)
      variables.emplace(text.substr(0, equals), text.substr(equals + 1));
  }
  return variables;
}

InterruptGuard::InterruptGuard() {
  struct sigaction action = {};
  action.sa_handler = [](int signal) { caught_signal = signal; };
  action.sa_flags = SA_RESTART;
  for (size_t i = 0; i < kSignals.size(); ++i) {
    sigaction(kSignals[i], nullptr, &former_actions[i]);
    // As under nohup.
    if (former_actions[i].sa_handler != SIG_IGN) sigaction(kSignals[i], &action, nullptr);
  }
}

InterruptGuard::~InterruptGuard() {
  for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &former_actions[i], nullptr);
}

int InterruptGuard::caught() { return caught_signal; }

int run_program(const Program& program, const std::filesystem::path& output,
                const std::function<bool()>& is_done) {
  const Descendants descendants;
  const pid_t child = start(program, output);
  int status = 0;
  for (bool has_exited = false; !is_done();
       has_exited = waitpid(child, &status, WNOHANG) == child) {
    if (caught_signal != 0) fail("interrupted");
    if (has_exited) return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return 0;
}

std::string error_in(const std::filesystem::path& output) {
  constexpr size_t kMostLines = 40;
  std::ifstream file(output);
  std::vector<std::string> lines;
  // Under torchrun, the lines of a rank's traceback begin with its name.
  std::optional<std::string> prefix;
  for (std::string line; std::getline(file, line);) {
    line.erase(0, line.rfind('\r') + 1);
    if (const size_t at = line.find("Traceback (most recent call last)");
        !prefix && at != std::string::npos) {
      prefix = line.starts_with("[rank") ? line.substr(0, at) : "";
      lines.assign(1, line.substr(at));
      continue;
    }
    if (prefix && !line.starts_with(*prefix)) continue;
    lines.push_back(line.substr(prefix.value_or("").size()));
    if (prefix && !lines.back().empty() && lines.back()[0] != ' ' &&
        !lines.back().starts_with("Traceback"))
      break;
  }
  std::string text;
  for (size_t i = lines.size() - std::min(lines.size(), kMostLines); i < lines.size(); ++i)
    text += "\n    " + printable(lines[i]);
  return text;
}

}  // namespace rankwise::check
