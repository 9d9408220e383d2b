#include "checker/diff/checkpoint_unpaired.h"

#include <algorithm>
#include <ranges>
#include <vector>

#include "common/frameworks/megatron.h"
#include "common/weights/names.h"

namespace rankwise {
namespace {

bool has(const std::string& name, std::string_view part) {
  return name.find(part) != std::string::npos;
}

bool is_training_state(Role role) { return role == Role::State || role == Role::PerRank; }

bool is_optimizer_tensor(const Contents& contents, const std::string& name) {
  return is_training_state(contents.role_of(name)) && has(name, "opt") &&
         std::holds_alternative<LazyTensor>(contents.entries.at(name));
}

/// PEFT wraps the model that it adapts, and names what it adds after the adapter.
bool is_adapted_weight(const std::string& name) {
  return has(name, "base_model.") && !has(name, ".default") && !has(name, ".lora_");
}

}  // namespace

void unpair_across_layouts(const Contents& reference, const Contents& candidate,
                           PairedNames& pairing) {
  if (reference.layout == candidate.layout) return;
  std::erase_if(pairing.pairs, [&](const NamePair& pair) {
    if (reference.role_of(pair.reference) != Role::PerRank ||
        candidate.role_of(pair.candidate) != Role::PerRank)
      return false;
    pairing.only_reference.push_back(pair.reference);
    pairing.only_candidate.push_back(pair.candidate);
    return true;
  });
}

Excuses::Excuses(const CheckpointSource& reference, const CheckpointSource& candidate,
                 const PairedNames& pairing, bool of_reference)
    : holder_(of_reference ? reference : candidate), other_(of_reference ? candidate : reference) {
  const Contents& holder = holder_.contents;
  const Contents& other = other_.contents;
  other_is_only_a_model_ =
      other.state_error.empty() &&
      std::ranges::none_of(std::views::values(other.roles), is_training_state) &&
      std::ranges::none_of(pairing.pairs, [&](const NamePair& pair) {
        const std::string& name = of_reference ? pair.reference : pair.candidate;
        return is_training_state(holder.role_of(name)) && !has(name, "._extra_state");
      });
  const auto has_unpaired = [](const Contents& contents, const std::vector<std::string>& names) {
    return std::ranges::any_of(
        names, [&](const std::string& name) { return is_optimizer_tensor(contents, name); });
  };
  optimizers_are_apart_ = (holder.framework != other.framework || holder.layout != other.layout) &&
                          has_unpaired(reference.contents, pairing.only_reference) &&
                          has_unpaired(candidate.contents, pairing.only_candidate);
}

std::optional<Excuse> Excuses::of(const std::string& name) const {
  const Contents& holder = holder_.contents;
  const Contents& other = other_.contents;
  const Role role = holder.role_of(name);
  if (role == Role::Setting || role == Role::Optional ||
      (has(name, "._extra_state") &&
       (holder.framework == kMegatron || other.framework == kMegatron))) {
    return Excuse{"state or settings that only one side stores, and neither needs"};
  }
  if (role == Role::Weight) {
    if (is_gpt2_mask(core_name(name))) {
      return Excuse{
          "GPT-2's constant masks attn.bias and attn.masked_bias, which only one side stores"};
    }
    if (other_.is_adapter && !holder_.is_adapter && is_adapted_weight(name)) {
      return Excuse{"the base model, as the other side is only an adapter"};
    }
    return std::nullopt;
  }
  if (other_is_only_a_model_) {
    return Excuse{
        "the optimizer's state and the rest of training's, as the other side is only a model"};
  }
  if (!other.state_error.empty()) return Excuse{"state that could not be read on the other side"};
  if (is_optimizer_tensor(holder, name)) {
    if (!optimizers_are_apart_) return std::nullopt;
    return Excuse{
        "optimizer state that cannot be paired, as a side keeps it by position and not by name",
        true};
  }
  if (role == Role::PerRank && holder.layout != other.layout) {
    return Excuse{"a rank's own state, as the two sides have different layouts"};
  }
  if (holder.framework != other.framework || (optimizers_are_apart_ && has(name, "opt"))) {
    return Excuse{"bookkeeping that the other side keeps in another way"};
  }
  return std::nullopt;
}

}  // namespace rankwise
