#include "checker/diff/recording/modules.h"

#include <algorithm>
#include <set>

namespace rankwise::recording {
namespace {

using WeightSet = std::set<size_t>;

/// One rank's modules.
struct Tree {
  /// Those whose outputs were recorded. A module comes before those inside it.
  std::set<std::string> called;
  /// The reference's weights that each module holds some of.
  std::map<std::string, WeightSet> weights;

  Tree(const Run& run, int rank) {
    for (const Entry& entry : run.entries()) {
      if (entry.role == Role::Activation && entry.rank == rank) called.insert(entry.name);
    }
  }

  void hold(const Entry& entry, size_t weight) {
    std::vector<std::string> names = entry.aliases;
    names.push_back(entry.name);
    for (std::string& module : names) {
      do {
        // A second model, called "Class#2", is not inside the first.
        if (parent_of(module).empty() && module.find('#') != std::string::npos) break;
        module = parent_of(module);
        weights[module].insert(weight);
      } while (!module.empty());
    }
  }

  std::map<WeightSet, std::vector<std::string>> called_by_weights() const {
    std::map<WeightSet, std::vector<std::string>> modules;
    for (const auto& [module, held] : weights) {
      if (called.contains(module)) modules[held].push_back(module);
    }
    return modules;
  }
};

ModuleNames align_rank(const Run& reference, const Tree& theirs, const Run& candidate,
                       const Tree& ours, bool keeps_names) {
  ModuleNames names;
  const auto our_modules = ours.called_by_weights();
  for (const auto& [held, modules] : theirs.called_by_weights()) {
    const auto same = our_modules.find(held);
    if (same == our_modules.end()) continue;
    // Several modules hold the same weights if one wraps another, or if they are tied.
    for (const std::string& module : modules) {
      const auto namesake = std::ranges::find_if(same->second, [&](const std::string& name) {
        return leaf_of(candidate.bare(name)) == leaf_of(reference.bare(module));
      });
      const auto wraps_the_rest = [](const std::vector<std::string>& group) {
        return is_within(group.back(), group.front());
      };
      if (namesake != same->second.end()) {
        names[module] = *namesake;
      } else if (module == modules.front() && wraps_the_rest(modules) &&
                 wraps_the_rest(same->second)) {
        names[module] = same->second.front();
      }
    }
  }

  std::map<std::string, std::string> by_bare_name;
  for (const std::string& module : ours.called) {
    if (!ours.weights.contains(module)) by_bare_name.emplace(candidate.bare(module), module);
  }
  for (const std::string& module : theirs.called) {
    if (theirs.weights.contains(module)) continue;
    std::string wanted = reference.bare(module);
    std::string outer = parent_of(module);
    while (!outer.empty() && !names.contains(outer)) outer = parent_of(outer);
    if (names.contains(outer)) {
      const std::string rest =
          reference.bare(module.substr(outer.size() + (outer.empty() ? 0 : 1)));
      wanted = child_of(candidate.bare(names[outer]), rest);
    } else if (!keeps_names) {
      continue;
    }
    if (by_bare_name.contains(wanted)) names[module] = by_bare_name[wanted];
  }
  return names;
}

}  // namespace

std::vector<ModuleNames> align_modules(const Run& reference, const Run& candidate,
                                       const Alignment& alignment) {
  Tree theirs(reference, 0);
  for (size_t i = 0; i < alignment.weights.size(); ++i) {
    theirs.hold(*alignment.weights[i].reference, i);
  }
  std::vector<ModuleNames> names;
  for (int rank = 0; rank < candidate.world(); ++rank) {
    Tree ours(candidate, rank);
    bool keeps_names = true;
    for (size_t i = 0; i < alignment.weights.size(); ++i) {
      const Weight& weight = alignment.weights[i];
      for (const Holding& holding : weight.holdings) {
        if (holding.initial->rank != rank) continue;
        ours.hold(*holding.initial, i);
        keeps_names &= !weight.reference->aliases.empty() ||
                       candidate.bare(holding.initial->name) == reference.bare(weight.name());
      }
    }
    names.push_back(align_rank(reference, theirs, candidate, ours, keeps_names));
  }
  return names;
}

}  // namespace rankwise::recording
