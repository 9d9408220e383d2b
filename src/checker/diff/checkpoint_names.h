#pragma once

#include <span>
#include <string>
#include <vector>

#include "checker/align/name_rules.h"

namespace rankwise {

struct NamePair {
  std::string reference;
  std::string candidate;
  /// The reference lacks the name, and `reference` is the tensor that stands in for it.
  bool borrowed = false;
};

/// Which names of two checkpoints mean the same thing. Ignored names are in none of the lists.
struct PairedNames {
  std::vector<NamePair> pairs;
  std::vector<std::string> only_reference;
  std::vector<std::string> only_candidate;
  std::vector<std::string> notes;
};

/// Pairs equal names, and then those of the rest that are equal once prefixes are dropped.
PairedNames pair_names(std::vector<std::string> reference, std::vector<std::string> candidate,
                       const NameRules& rules);

/// `name` without what only says how the model was wrapped, or where in a file it was put, and in
/// one spelling where libraries have two.
std::string core_name(const std::string& name);

}  // namespace rankwise
