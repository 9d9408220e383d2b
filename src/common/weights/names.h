#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace rankwise {

/// `name` without the parts that wrappers add, at any depth: `module.`, `_orig_mod.`,
/// `_checkpoint_wrapped_module.`, `_fsdp_wrapped_module.`. Its last part always stays.
std::string without_wrappers(std::string_view name);

/// The parts that `without_wrappers` drops from `name`, each with its dot.
std::vector<std::string> wrappers_in(std::string_view name);

/// `without_wrappers`, and also without a leading `transformer.` or `model.`, by which a Hugging
/// Face model with a head differs from its base model.
std::string base_model_name(std::string_view name);

/// Whether `name` is one of the causal masks that old GPT-2 checkpoints store beside the weights.
bool is_gpt2_mask(std::string_view name);

/// "a, b, c and 9 more"
std::string some_of(std::span<const std::string> names);

}  // namespace rankwise
