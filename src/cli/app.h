#pragma once

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <exception>
#include <functional>

#include "cli/commands.h"
#include "common/base/fail.h"

namespace rankwise::cli {

/// A command of `rankwise-engine`, which `rankwise` lists in its help.
struct EngineCommand {
  const char* name;
  const char* summary;
};

inline constexpr EngineCommand kVerify = {"verify",
                                          "Train under a layout beside a serial run, and compare"};
inline constexpr EngineCommand kTrain = {"train", "Train a language model under a layout"};
inline constexpr EngineCommand kPlan = {"plan",
                                        "Show a layout's groups, stages, schedule and memory"};

/// The exit code of `command`, which runs once `app` has taken the arguments. Prints any error.
inline int parse_and_run(CLI::App& app, int argc, char** argv,
                         const std::function<int()>& command) {
  // A write past the limit on file sizes then fails with a message, as on a full disk.
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    app.parse(argc, argv);
    const int code = command();
    // A result that never arrived must not look like success.
    if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) {
      fail("cannot write to standard output: {}", std::strerror(errno));
    }
    return code;
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? kDone : kBadInput;
  } catch (const std::exception& error) {
    fmt::print(stderr, "rankwise: {}\n", error.what());
    return kBadInput;
  }
}

}  // namespace rankwise::cli
