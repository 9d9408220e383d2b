#pragma once

#include <nlohmann/json.hpp>
#include <string>

namespace rankwise::check {

/// Starts the programs of a check, with the hooks of python/rankwise/_check in every rank.
class Runner {
 public:
  virtual ~Runner() = default;

  /// Runs the candidate or the reference, as the "role" in `settings` asks, until all its ranks
  /// have finished their steps. Returns how it failed, or nothing.
  virtual std::string run(const nlohmann::json& settings) = 0;
  /// Whether the user named the reference, which may then be another program.
  virtual bool has_own_reference() const = 0;
};

}  // namespace rankwise::check
