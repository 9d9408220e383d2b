#pragma once

#include <map>
#include <string>
#include <vector>

#include "engine/train/settings.h"

namespace rankwise::cli {

/// The command line of `verify` or `train`.
struct RunArguments {
  std::string config;
  /// The words of each flag that was given, by the setting's name.
  std::map<std::string, std::vector<std::string>> flags;
  bool json = false;
  std::string html;

  /// `base`, with the config file laid over it, and the flags over that.
  Settings over(Settings base) const;
};

int run_verify(const RunArguments& arguments);
int run_train(const RunArguments& arguments);

}  // namespace rankwise::cli
