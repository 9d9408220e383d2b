#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace rankwise {

/// Runs a step of python_steps/, since downloads and tokenizers are Python libraries, with the
/// first interpreter that has the `packages`. Returns what the step printed.
std::string run_python_step(const std::vector<std::string>& arguments,
                            std::string_view packages = "huggingface_hub tokenizers");

}  // namespace rankwise
