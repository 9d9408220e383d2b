#include "checker/diff/recording/made_good.h"

#include <fmt/format.h>

#include <algorithm>

#include "checker/diff/recording/update.h"
#include "checker/judge/tiling.h"

namespace rankwise::recording {
namespace {

/// A wrong gradient moves a weight by so many allowances, if a right weight is to prove anything.
constexpr double kClearly = 4;

/// Any other update, one by hand too, may make the same step of a gradient at any scale.
bool is_linear(const Update& update) {
  return update.settings != nullptr && update.settings->algorithm == "SGD";
}

/// Adam's first step is the same for any gradients of one sign, but its state is not.
bool has_one_state(const Pairing& pairing, const Weight& weight, int step) {
  return std::ranges::all_of(
      pairing.reference.all(Role::State, step, 0, weight.name()), [&](const Entry* own) {
        const Assembly held = assemble(pairing.candidate, weight, Role::State, step, own->slot);
        return held.entries.empty() ||
               judge({}, held.tensor, Tiling(held.tensor).read_all(), {}).passed();
      });
}

bool is_right_on_one_rank(const Pairing& pairing, const Update& ours, const Finding& finding) {
  const Entry* own = pairing.reference.find(Role::Gradient, finding.step, 0, finding.name);
  return own != nullptr && std::ranges::any_of(ours.gradient.pieces, [&](const Piece& piece) {
           return piece.values.shape == own->shape &&
                  compare(piece.values, pairing.reference.values(*own)).relative_error() <=
                      finding.allowed;
         });
}

}  // namespace

std::string doubt_from_weights(const Pairing& pairing, int step, const Judgements& judgements) {
  const bool is_overwritten = are_all_apart(judgements);
  bool is_shown = false;
  for (const Judgement& judgement : judgements) {
    if (!judgement.finding) continue;
    const Finding& finding = *judgement.finding;
    const auto weight = std::ranges::find(pairing.weights, finding.name, &Weight::name);
    if (finding.kind != Kind::Gradient || weight == pairing.weights.end()) return "";
    const Entry* entry = pairing.reference.find(Role::Weight, step, 0, finding.name);
    const Update ours = update_in(pairing.candidate, *weight, step);
    const bool is_unreduced = finding.cause == Cause::Unreduced;
    const bool fits = (is_overwritten && is_right_on_one_rank(pairing, ours, finding)) ||
                      (is_linear(ours) ? is_unreduced || finding.cause == Cause::Scaled
                                       : is_unreduced && has_one_state(pairing, *weight, step));
    if (!fits || entry == nullptr || !ours.before.contains("") || !ours.after.contains(""))
      return "";
    const TensorView before = Tiling(ours.before.at("")).read_all();
    const TensorView expected = pairing.reference.values(*entry);
    const double change = compare(before, expected).distance();
    const double allowed =
        std::max(finding.allowed * change, 8 * pairing.allowances.noise(*entry).distance) +
        replay_allowance(expected, &before, entry->dtype);
    if (!judge({}, ours.after.at(""), expected, {.allowed = allowed}).passed()) return "";
    is_shown = is_shown || std::min(finding.error, 1.0) * change > kClearly * allowed;
  }
  if (!is_shown) return "";
  const Finding& root = *root_of(judgements);
  return fmt::format(
      "the gradient of {} is {} where the update takes it, but the weights are the reference's "
      "afterwards. To check on, average the gradients before the update",
      pairing.reference.bare(root.name), root.cause == Cause::Scaled ? "scaled" : "not reduced");
}

}  // namespace rankwise::recording
