#pragma once

#include <string>
#include <vector>

#include "checker/diff/recording/allowances.h"
#include "checker/diff/recording/modules.h"
#include "checker/judge/checker.h"

namespace rankwise::recording {

using Judgements = std::vector<Judgement>;

/// Two aligned recordings, and where remarks about them go.
struct Pairing {
  const Run& reference;
  const Run& candidate;
  /// Null without --calibrate.
  const Run* twin;
  const NameRules& rules;
  /// Without the weights that are ignored or could not be aligned.
  const std::vector<Weight>& weights;
  const std::vector<ModuleNames>& modules;
  /// Some of the candidate's weights could not be aligned.
  bool has_strangers;
  Allowances& allowances;
  Checker& checker;
};

/// The first finding, or null.
inline const Finding* root_of(const Judgements& judgements) {
  for (const Judgement& judgement : judgements) {
    if (judgement.finding) return &*judgement.finding;
  }
  return nullptr;
}

inline bool ignores(const NameRules& rules, const Run& run, const std::string& name) {
  return rules.ignores(name) || rules.ignores(run.bare(name));
}

}  // namespace rankwise::recording
