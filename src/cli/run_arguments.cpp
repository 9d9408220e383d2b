#include "cli/run_arguments.h"

#include "common/base/fail.h"
#include "common/base/text.h"

namespace rankwise::cli {

Settings RunArguments::over(Settings base) const {
  if (config.ends_with(".py")) {
    fail(
        "{0} is a program, and this command runs the built-in engine. To check the program:\n"
        "    rankwise check -- torchrun --nproc-per-node 2 {0}",
        printable(config));
  }
  if (!config.empty()) apply_settings(base, read_toml(config), printable(config));
  for (const Setting& setting : table_of(base)) {
    const auto words = flags.find(setting.name);
    if (words == flags.end()) continue;
    if (std::holds_alternative<bool*>(setting.value)) {
      setting.read_json(words->second.back() == "true", "--");
    } else if (std::holds_alternative<std::vector<std::string>*>(setting.value)) {
      setting.read_json(words->second, "--");
    } else {
      setting.read_word(words->second.back());
    }
  }
  return base;
}

}  // namespace rankwise::cli
