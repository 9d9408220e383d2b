#pragma once

#include <optional>
#include <string>

namespace rankwise {

struct Failure {
  /// Ready to show: it names the rank.
  std::string message;
  /// Whether it came from waiting for other ranks, so that a trace may tell more.
  bool in_transport = false;
};

/// How a rank's body, or a whole launch, ended.
struct Outcome {
  std::string result;
  std::optional<Failure> failure;
};

}  // namespace rankwise
