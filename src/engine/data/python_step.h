#pragma once

#include <string>
#include <vector>

namespace rankwise {

/// Runs a step of hub.py, since downloads and tokenizers are Python libraries, with the first
/// interpreter that has them. Returns what the step printed.
std::string run_python_step(const std::vector<std::string>& arguments);

}  // namespace rankwise
