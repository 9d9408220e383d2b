#include "common/frameworks/training_state.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <set>

namespace rankwise {
namespace {

std::string_view first_part(std::string_view name) { return name.substr(0, name.find('.')); }

bool is_generator(std::string_view name) {
  const std::string_view first = first_part(name);
  return first.find("rng") != std::string_view::npos ||
         first.find("random_state") != std::string_view::npos;
}

/// What programs, Lightning and torchtitan commonly call the rest of their state.
bool is_usual_state(std::string_view name) {
  constexpr std::array<std::string_view, 17> kNames = {
      "callbacks", "dataloader", "ema",         "epoch",         "global_step",   "grad_scaler",
      "iteration", "loops",      "loss",        "lr_scheduler",  "lr_schedulers", "scaler",
      "scheduler", "step",       "train_state", "best_val_loss", "ema_state_dict"};
  return is_generator(name) || std::ranges::count(kNames, first_part(name)) > 0;
}

}  // namespace

std::string optimizer_state_name(std::string_view key, std::string_view weight) {
  return fmt::format("optimizer.{}.{}", key, weight);
}

Role role_of_state(std::string_view name) {
  return is_generator(name) ? Role::PerRank : Role::State;
}

void mark_training_state(Contents& contents) {
  std::set<std::string> optimizers;
  for (const auto& [name, entry] : contents.entries) {
    const size_t groups = name.find(".param_groups.");
    if (groups != std::string::npos) optimizers.insert(name.substr(0, groups + 1));
    // Its wrappers keep master weights beside it.
    if (groups != std::string::npos && name.starts_with("optim")) {
      optimizers.insert(name.substr(0, name.find('.') + 1));
    }
  }
  if (optimizers.empty()) return;
  for (const std::string& optimizer : optimizers) {
    for (const std::string& name : contents.names_under(optimizer)) {
      contents.roles.emplace(name, Role::State);
    }
  }
  for (const auto& [name, entry] : contents.entries) {
    const auto* opaque = std::get_if<Opaque>(&entry);
    const bool is_object = opaque != nullptr && !opaque->may_be_tensor;
    if (std::holds_alternative<Plain>(entry) || is_object || is_usual_state(name)) {
      contents.roles.emplace(name, role_of_state(name));
    }
  }
}

}  // namespace rankwise
