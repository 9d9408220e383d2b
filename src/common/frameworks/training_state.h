#pragma once

#include <string>
#include <string_view>

#include "common/weights/contents.h"

namespace rankwise {

/// "optimizer.exp_avg.NAME": what all checkpoints that know their weights' names call such state.
std::string optimizer_state_name(std::string_view key, std::string_view weight);

/// The role of state that is called `name`: each rank has random generators of its own.
Role role_of_state(std::string_view name);

/// Where a program chose the names: if an optimizer is among `contents`, tells what training needs
/// from the weights. A tensor stays a weight unless its name says otherwise.
void mark_training_state(Contents& contents);

}  // namespace rankwise
