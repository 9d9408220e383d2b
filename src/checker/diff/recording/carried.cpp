#include "checker/diff/recording/carried.h"

#include <fmt/format.h>

#include <algorithm>

#include "checker/diff/recording/moving_average.h"

namespace rankwise::recording {

CarriedOutcome judge_carried(const Pairing& pairing, const Carried& state) {
  const TensorView* before = state.before ? &*state.before : nullptr;
  Rule rule{.identical_replicas = false, .before = state.before, .must_move = state.must_move};
  if (const std::optional<Replayed> replayed = replay_average(pairing, state)) {
    rule.allowed = replayed->slack + replay_allowance(replayed->values, before, state.after.dtype);
    rule.must_move = true;
    return {judge(state.subject, state.after, replayed->values, rule), true, rule.allowed};
  }
  const TensorView expected = pairing.reference.values(state.entry);
  const double norm = norm_of(expected);
  const double change = before ? compare(*before, expected, {.equal_nan = true}).distance() : norm;
  const double noise = pairing.allowances.noise(state.entry).distance;
  rule.allowed = std::max({std::min(kRoughMultiple * noise, change / 3), kClearMultiple * noise,
                           state.gradient_allowance * change}) +
                 replay_allowance(expected, before, state.entry.dtype);
  Judgement judgement = judge(state.subject, state.after, expected, rule);
  const bool may_be_drift =
      !judgement.passed() && judgement.finding->cause == Cause::Unknown &&
      (pairing.twin == nullptr || judgement.finding->error * norm < kRoughMultiple * noise);
  return {std::move(judgement), false, rule.allowed, may_be_drift};
}

void list_if_blunt(const Pairing& pairing, const std::string& name, const Judgement& judgement,
                   const std::optional<TensorView>& before, const TensorView& after) {
  constexpr double kGoodPart = 0.1;
  if (!judgement.passed()) return;
  const double norm = norm_of(after);
  const double part =
      kGoodPart * (before ? compare(*before, after, {.equal_nan = true}).distance() : norm);
  const double rounding = replay_allowance(after, before ? &*before : nullptr, after.dtype);
  if (judgement.measurement.allowed * norm <= part ||
      judgement.measurement.error * norm <= std::min(part, rounding))
    return;
  pairing.checker.unchecked(
      name, fmt::format("its change is so near its noise that a wrong one could pass; {}rankwise "
                        "check is sharper",
                        pairing.twin ? "" : "--calibrate or "));
}

}  // namespace rankwise::recording
