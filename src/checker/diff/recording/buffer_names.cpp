#include "checker/diff/recording/buffer_names.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "checker/diff/recording/buffer_copies.h"

namespace rankwise::recording {
namespace {

/// What the reference calls each weight of one rank.
using WeightNames = std::map<std::string, std::string>;

std::vector<WeightNames> weight_names(const Pairing& pairing) {
  std::vector<WeightNames> by_rank(pairing.candidate.world());
  for (const Weight& weight : pairing.weights) {
    if (!weight.reference->aliases.empty()) continue;
    for (const Holding& holding : weight.holdings) {
      by_rank[holding.initial->rank][pairing.candidate.bare(holding.initial->name)] =
          pairing.reference.bare(weight.name());
    }
  }
  return by_rank;
}

/// A stage or an expert that is numbered anew has its buffers where it has its weights.
std::optional<std::string> name_beside_weights(const WeightNames& names, const std::string& name) {
  std::string module = name;
  do {
    module = parent_of(module);
    const size_t prefix = module.empty() ? 0 : module.size() + 1;
    std::set<std::string> renamed;
    bool has_other_layers = false;
    for (const auto& [own, theirs] : names) {
      if (!is_within(own, module)) continue;
      const std::string rest = own.substr(prefix);
      if (theirs == rest || theirs.ends_with("." + rest)) {
        renamed.insert(theirs.substr(0, theirs.size() - rest.size()) + name.substr(prefix));
      } else {
        has_other_layers = true;
      }
    }
    const bool is_its_own = module == parent_of(name);
    if (renamed.size() == 1 && (is_its_own || !has_other_layers)) return *renamed.begin();
    if (has_other_layers || !renamed.empty()) break;
  } while (!module.empty());
  return std::nullopt;
}

std::optional<std::string> name_in_reference(const Pairing& pairing, const WeightNames& names,
                                             const Entry& copy) {
  std::string name = pairing.candidate.bare(copy.name);
  if (std::ranges::all_of(names, [](const auto& it) { return it.first == it.second; })) return name;
  if (!copy.is_of_untrained_model()) return name_beside_weights(names, name);
  // It may be a copy of the trained stage.
  const size_t model = name.find('.') + 1;
  if (const Weight* original = original_of(pairing, copy).first)
    return name.substr(0, model) + pairing.reference.bare(original->name());
  if (copy.is_weight) return name;
  const auto in_model = name_beside_weights(names, name.substr(model));
  return in_model ? std::optional(name.substr(0, model) + *in_model) : std::nullopt;
}

/// Whether it never changes, in a layer that its rank holds and never runs.
bool is_idle(const Pairing& pairing, const Entry& copy) {
  const Run& run = pairing.candidate;
  if (copy.is_of_untrained_model() || at_step(run, &copy, run.steps()) != &copy) return false;
  const std::string module = parent_of(copy.name);
  const auto is_run_on = [&](int rank) {
    return std::ranges::any_of(run.entries(), [&](const Entry& it) {
      return it.role == Role::Activation && it.rank == rank && it.name == module;
    });
  };
  const auto is_beside = [&](const Entry* it) {
    return it->rank == copy.rank && parent_of(it->name) == module;
  };
  if (std::ranges::any_of(pairing.weights, [&](const Weight& weight) {
        return std::ranges::any_of(weight.idle, is_beside);
      }))
    return true;
  for (int rank = 0; rank < run.world() && !is_run_on(copy.rank); ++rank) {
    if (is_run_on(rank)) return true;
  }
  return false;
}

}  // namespace

std::map<std::string, Entries> copies_by_name(const Pairing& pairing, int step) {
  const std::vector<WeightNames> names = weight_names(pairing);
  std::map<std::string, Entries> by_name;
  const auto leave_out = [&](const Entry* copy, const char* why) {
    pairing.checker.unchecked(
        fmt::format("{} on rank {}", pairing.candidate.bare(copy->name), copy->rank), why);
  };
  for (const Entry* copy : first_buffers(pairing.candidate)) {
    if (copy->step > step) continue;
    if (const auto name = name_in_reference(pairing, names[copy->rank], *copy)) {
      by_name[*name].push_back(copy);
    } else {
      leave_out(copy, "that rank numbers its layers anew, and no weight shows which this is");
    }
  }
  for (auto& [name, copies] : by_name) {
    const auto changes = [&](const Entry* it) {
      return at_step(pairing.candidate, it, step) != it;
    };
    if (std::ranges::none_of(copies, changes)) continue;
    std::erase_if(copies, [&](const Entry* copy) {
      if (!is_idle(pairing, *copy)) return false;
      leave_out(copy, "that rank never runs its layer");
      return true;
    });
  }
  return by_name;
}

}  // namespace rankwise::recording
