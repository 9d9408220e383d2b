#include "checker/diff/recording/update.h"

#include <algorithm>

#include "checker/judge/tiling.h"

namespace rankwise::recording {

Update update_in(const Run& run, const Weight& weight, int step) {
  Update update;
  const auto collect = [&](Slots<ShardedTensor>& slots, Role role, int at,
                           const std::string& slot) {
    Assembly held = assemble(run, weight, role, at, slot);
    update.is_misshapen |= held.is_misshapen;
    if (!held.entries.empty()) slots[slot] = std::move(held.tensor);
  };
  for (const auto& [slots, at] : {std::pair(&update.before, step - 1), {&update.after, step}}) {
    collect(*slots, Role::Weight, at, "");
    for (const char* slot : kStateSlots) collect(*slots, Role::State, at, slot);
  }
  Assembly gradient = assemble(run, weight, Role::Gradient, step, "", true);
  update.is_misshapen |= gradient.is_misshapen;
  update.gradient = std::move(gradient.tensor);
  if (!gradient.entries.empty() && gradient.entries[0]->optimizer) {
    update.settings = &*gradient.entries[0]->optimizer;
    update.steppers = std::move(gradient.entries);
  }
  return update;
}

bool has_optimizer(const Run& run, int step) {
  return std::ranges::any_of(run.all(Role::Gradient, step),
                             [](const Entry* entry) { return entry->optimizer.has_value(); });
}

std::optional<bool> moves_in(const Run& reference, const Weight& weight, int step) {
  const Entry* before = reference.find(Role::Weight, step - 1, 0, weight.name());
  const Entry* after = reference.find(Role::Weight, step, 0, weight.name());
  if (before == nullptr || after == nullptr) return std::nullopt;
  return !identical(reference.values(*before), reference.values(*after));
}

}  // namespace rankwise::recording
