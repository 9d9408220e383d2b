#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "rankwise/engine.h"

namespace rankwise {

/// What `verify` and `train` are told, by flags, a TOML file or a checkpoint.
struct Settings {
  std::string model;
  std::string data;
  std::optional<int64_t> token_width;
  std::vector<std::string> layout;
  std::optional<int64_t> steps;
  std::optional<int64_t> seq_len;
  int64_t batch = 8;
  int64_t seed = 0;
  bool no_shuffle = false;
  std::optional<int64_t> ignore_token;
  OptimizerOptions optimizer;
  std::string device = "cpu";
  std::string dtype = "fp32";
  bool same_bits = false;
  std::string backend = "threads";
  double timeout = LaunchOptions().timeout.count();

  std::optional<int64_t> sweep;

  std::string out;
  std::string resume;
  std::string trace;
  bool overwrite = false;
  int64_t save_every = 0;
  int64_t keep = 3;
  std::optional<double> epochs;
  double holdout = 0;
  int64_t eval_every = 0;

  EngineOptions engine_options(const Layout& chosen) const;
  LaunchOptions launch_options() const;
};

enum class Command { Verify, Train };

/// A flag without its dashes, which is also a key of the TOML file.
struct Setting {
  std::string name;
  std::variant<std::string*, std::vector<std::string>*, int64_t*, std::optional<int64_t>*, double*,
               std::optional<double>*, bool*>
      value;
  std::string help;
  /// The one command that takes it, if not both.
  std::optional<Command> only;
  /// Whether a resumed run takes it from the checkpoint.
  bool saved = true;

  /// Sets it from a flag's word, or from a file's value. `source` names it in messages.
  void read_word(const std::string& word) const;
  void read_json(const nlohmann::json& json, const std::string& source) const;
};

/// Every setting, pointing into `settings`.
std::vector<Setting> table_of(Settings& settings);

/// Sets what the keys of `values` name, in which _ may stand for -. `source` names it in messages.
void apply_settings(Settings& settings, const nlohmann::json& values, const std::string& source);

/// The settings that a checkpoint keeps.
nlohmann::json saved_settings(Settings settings);

/// A TOML file's keys and values.
nlohmann::json read_toml(const std::filesystem::path& path);

}  // namespace rankwise
