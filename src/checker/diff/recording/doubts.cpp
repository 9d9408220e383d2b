#include "checker/diff/recording/doubts.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "checker/diff/recording/clips.h"
#include "checker/diff/recording/made_good.h"
#include "checker/judge/subject.h"

namespace rankwise::recording {
namespace {

bool have_parted(const Judgement& it) { return it.finding && it.replicas_differ; }

std::string doubt_from_solitary_step(const Pairing& pairing, int step, const Judgements&) {
  const Run& candidate = pairing.candidate;
  const auto found = candidate.solitary().find(step);
  if (found == candidate.solitary().end() || std::ssize(found->second) == candidate.world())
    return "";
  return fmt::format(
      "rank {} takes it by itself, as for a probe or a warm-up, so the ranks' steps cannot be "
      "paired. Turn that off for the recordings, or let all ranks take it",
      *found->second.begin());
}

/// A gradient may be zero on paper in one step only, as a bias's is for balanced classes.
std::string doubt_from_step_on_rounding(const Pairing& pairing, int step,
                                        const Judgements& judgements) {
  if (root_of(judgements)->kind == Kind::Input || std::ranges::any_of(judgements, have_parted))
    return "";
  for (const std::string& name : std::views::keys(pairing.allowances.stepped_apart)) {
    const Entry* gradient = pairing.reference.find(Role::Gradient, step, 0, name);
    if (gradient == nullptr || pairing.allowances.is_noise(*gradient)) continue;
    return fmt::format(
        "{} differs, but the optimizer has moved {} apart on a gradient that was all rounding, "
        "and the loss now depends on it. Use rankwise check, or other first batches",
        subject_of(*root_of(judgements)), pairing.reference.bare(name));
  }
  return "";
}

/// Adam makes a whole step of an element's rounding. That may be much of a matrix that began at
/// zero, as LoRA's second does, though it is little of all the weights.
std::string doubt_from_drifted_matrix(const Pairing& pairing, int, const Judgements& judgements) {
  constexpr double kFar = 0.01;
  constexpr double kMostMagnified = 4;
  const Finding& root = *root_of(judgements);
  const auto& drifts = pairing.allowances.matrix_drift;
  if (drifts.empty() || root.kind == Kind::Input || root.cause != Cause::Unknown ||
      std::ranges::any_of(judgements, have_parted))
    return "";
  const auto& [name, drift] =
      *std::ranges::max_element(drifts, {}, [](const auto& it) { return it.second; });
  const auto is_beyond = [most = kMostMagnified * drift](const Judgement& it) {
    return it.finding && it.finding->error > most;
  };
  if (drift < kFar || std::ranges::any_of(judgements, is_beyond)) return "";
  return fmt::format(
      "{} differs, but right updates have already taken {} {:.0f}% from the reference's. Use "
      "rankwise check, which does not drift",
      subject_of(root), pairing.reference.bare(name), 100 * drift);
}

/// With dropout turned off, no number shows that a rank runs a module in another mode.
std::string doubt_from_modes(const Pairing& pairing, int step) {
  if (std::ranges::count(pairing.reference.unchecked(), "dropout", &Unchecked::name) == 0)
    return "";
  for (int rank = 0; rank < pairing.candidate.world(); ++rank) {
    for (const auto& [name, theirs] : pairing.modules[rank]) {
      const Entries& own = pairing.reference.all(Role::Activation, step, 0, name);
      for (const Entry* call : pairing.candidate.all(Role::Activation, step, rank, theirs)) {
        if (name.empty() || own.empty() ||
            std::ranges::count(own, call->in_eval, &Entry::in_eval) > 0)
          continue;
        return fmt::format(
            "rank {} trains {} in {} mode, unlike the reference, which does not show with dropout "
            "turned off. Call train() again after an evaluation",
            rank, pairing.reference.bare(name), call->in_eval ? "evaluation" : "training");
      }
    }
  }
  return "";
}

/// Noise on gradients or weights excuses a difference with no cause, but not replicas that part.
std::string doubt_from_noise(const Pairing& pairing, int step, const Judgements& judgements) {
  const Finding* root = root_of(judgements);
  if (root == nullptr || (root->kind != Kind::Gradient && root->kind != Kind::Update) ||
      root->cause != Cause::Unknown || !root->mistake.empty() ||
      std::ranges::any_of(judgements, have_parted) ||
      !drew_others(pairing.candidate.all(Role::Weight, step),
                   pairing.reference.all(Role::Weight, step)))
    return "";
  return fmt::format(
      "{} differs, but the ranks drew other noise for their gradients or weights than the "
      "reference: turn it off for the recordings",
      subject_of(*root));
}

}  // namespace

std::string doubt_about_passes(const Pairing& pairing, int step, const Judgements& judgements) {
  if (root_of(judgements) == nullptr) return doubt_from_modes(pairing, step);
  for (const auto source :
       {doubt_from_solitary_step, doubt_from_weights, doubt_from_noise, doubt_from_flat_norm,
        doubt_from_step_on_rounding, doubt_from_drifted_matrix}) {
    if (std::string doubt = source(pairing, step, judgements); !doubt.empty()) return doubt;
  }
  return "";
}

std::string doubt_about_state(const Pairing& pairing, int step, const Judgements& judgements) {
  if (root_of(judgements) == nullptr) return "";
  if (std::string doubt = doubt_from_solitary_step(pairing, step, judgements); !doubt.empty())
    return doubt;
  const std::string doubt = doubt_from_noise(pairing, step, judgements);
  return doubt.empty() ? "" : "the update of " + doubt;
}

}  // namespace rankwise::recording
