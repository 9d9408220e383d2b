#pragma once

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <exception>
#include <functional>

#include "cli/commands.h"

namespace rankwise::cli {

inline constexpr const char* kDiffSummary = "Compare two recordings or two checkpoints";
inline constexpr const char* kExplainSummary = "Find the first fault in a trace of collectives";

/// The exit code of `command`, which runs once `app` has taken the arguments. Prints any error.
inline int parse_and_run(CLI::App& app, int argc, char** argv,
                         const std::function<int()>& command) {
  try {
    app.parse(argc, argv);
    return command();
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? kDone : kBadInput;
  } catch (const std::exception& error) {
    fmt::print(stderr, "rankwise: {}\n", error.what());
    return kBadInput;
  }
}

}  // namespace rankwise::cli
