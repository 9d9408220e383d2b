#pragma once

#include <optional>
#include <string>

#include "checker/diff/checkpoint_names.h"
#include "checker/diff/checkpoint_source.h"

// What it means that only one of two checkpoints has a name.
namespace rankwise {

/// Why a name without a partner is no finding.
struct Excuse {
  /// Follows "skipped 3 tensors: ".
  std::string why;
  /// The other side may hold the same in another form, so the two are not known to be equal.
  bool leaves_doubt = false;
};

/// Unpairs the state that belongs to a rank, if the two sides divide the work differently.
void unpair_across_layouts(const Contents& reference, const Contents& candidate,
                           PairedNames& pairing);

/// For the names that one side has and the other lacks.
class Excuses {
 public:
  Excuses(const CheckpointSource& reference, const CheckpointSource& candidate,
          const PairedNames& pairing, bool of_reference);

  /// Nothing if the other side should have had `name`.
  std::optional<Excuse> of(const std::string& name) const;

  /// The other side has weights, and nothing of their training.
  bool other_is_only_a_model() const { return other_is_only_a_model_; }

 private:
  const CheckpointSource& holder_;
  const CheckpointSource& other_;
  bool other_is_only_a_model_ = false;
  /// Both sides have state of an optimizer that found no partner, as they keep it differently.
  bool optimizers_are_apart_ = false;
};

}  // namespace rankwise
