#include "checker/diff/recording/buffers.h"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <set>

#include "checker/diff/recording/buffer_copies.h"
#include "checker/diff/recording/buffer_names.h"
#include "checker/diff/recording/flips.h"
#include "checker/diff/recording/moving_average.h"
#include "checker/judge/buffer_forms.h"
#include "checker/judge/sentinels.h"
#include "checker/judge/tiling.h"

namespace rankwise::recording {
namespace {

Entries without(Entries entries, const Entries& others) {
  std::erase_if(entries, [&](const Entry* entry) { return std::ranges::count(others, entry) > 0; });
  return entries;
}

/// One of the reference's buffers, and the candidate's copies of it.
class BufferJudge {
 public:
  BufferJudge(const Pairing& pairing, const Entry& first, Entries copies)
      : pairing_(pairing),
        first_(first),
        copies_(std::move(copies)),
        name_(pairing.reference.bare(first.name)) {
    start_ = copies_.empty() ? 0 : std::ranges::min(copies_, {}, &Entry::step)->step;
    start_ = std::max(start_, first.step);
  }

  std::optional<Judgement> run(int step) const {
    const Run& candidate = pairing_.candidate;
    const Entry& own = *at_step(pairing_.reference, &first_, step);
    if (Tiling(joined(pairing_, copies_, first_.shape, start_)).gap() != nullptr) {
      if (first_.is_weight && &own != &first_)
        pairing_.checker.inconclusive(average_not_found(name_.substr(0, name_.find('.'))));
      return unchecked(copies_.empty() ? "it was not found in the candidate"
                                       : "the ranks' parts of it could not be placed");
    }
    if (own.shape != first_.shape || is_reshaped(step)) return unchecked("its shape changes");
    if (!begins_alike()) {
      if (start_ > 0)
        return unchecked("it differs when it is first seen, and nothing shows how it was made");
      doubt_start();
      return unchecked("the runs begin with other values of it");
    }

    const Entries counted = counted_in(step);
    if (own.step != step && !has_changed(counted, step, step)) return std::nullopt;
    const Carried state = carried(counted, step);
    CarriedOutcome outcome = judge_carried(pairing_, state);
    const TensorView expected = pairing_.reference.values(own);
    // It is not known how far a step moves a model that it makes.
    const bool is_new = !state.reference_before && first_.is_weight && !outcome.is_replayed;
    list_if_blunt(pairing_, name_, outcome.judgement, is_new ? expected : state.reference_before,
                  expected);
    if (outcome.judgement.passed() && step == 1 && !outcome.is_replayed)
      list_if_past_noise(outcome, state, expected);
    if (outcome.judgement.passed())
      list_if_behind_sentinels(pairing_.checker, name_, state.after, expected,
                               state.reference_before);
    if (!outcome.judgement.passed() &&
        (is_moved_by_rounding(state) || takes_in_a_parted_bias(outcome, expected)))
      return unchecked("it follows a weight whose gradient is zero but for rounding");
    if (outcome.judgement.passed() || outcome.is_replayed || state.must_move)
      return std::move(outcome.judgement);
    if (!first_.is_weight) {
      const auto passes = [&](const Run& run) {
        return run.all(Role::Loss, step, 0, "loss").size();
      };
      if (outcome.judgement.finding->cause != Cause::ReplicasDiffer && &own != &first_ &&
          passes(candidate) != passes(pairing_.reference))
        return unchecked("it differs, but the runs fed it other passes");
      if (auto restated = judge_restated(pairing_.checker, {step, Kind::Buffer, name_},
                                         history(step), expected, outcome.allowed))
        return restated;
    }
    if (!outcome.judgement.replicas_differ &&
        may_count_flips(pairing_.reference, step, state.after, expected))
      return unchecked(
          "it differs by a few counts, and rounding may have flipped as many decisions");
    if (outcome.may_be_drift) return unchecked(kDrifted);
    return std::move(outcome.judgement);
  }

  /// Lists nothing.
  bool fits(int step) const {
    return !copies_.empty() && at_step(pairing_.reference, &first_, step)->shape == first_.shape &&
           Tiling(joined(pairing_, copies_, first_.shape, start_)).gap() == nullptr &&
           !is_reshaped(step) &&
           judge_carried(pairing_, carried(up_to_date(step), step)).judgement.passed();
  }

 private:
  /// Before the runs have drifted, little excuses that.
  void list_if_past_noise(const CarriedOutcome& outcome, const Carried& state,
                          const TensorView& expected) const {
    const double clear = kClearMultiple * pairing_.allowances.noise(state.entry).distance +
                         replay_allowance(expected, nullptr, expected.dtype);
    if (outcome.judgement.measurement.error * norm_of(expected) > clear)
      unchecked("it is off by more than its noise; rankwise check is sharper");
  }

  std::nullopt_t unchecked(const char* why) const {
    pairing_.checker.unchecked(name_, why);
    return std::nullopt;
  }

  bool is_moved_by_rounding(const Carried& state) const {
    return first_.is_weight && std::ranges::any_of(state.sources, [&](const Weight* source) {
             return pairing_.allowances.parted_by_rounding.contains(source->name()) &&
                    leaf_of(source->name()) == leaf_of(first_.name);
           });
  }

  /// As the running mean of a batch norm does, which takes the bias out of the loss.
  bool takes_in_a_parted_bias(const CarriedOutcome& outcome, const TensorView& expected) const {
    const double excess = outcome.judgement.finding->error * norm_of(expected) - outcome.allowed;
    return !first_.is_weight && !outcome.judgement.replicas_differ &&
           std::ranges::any_of(pairing_.allowances.stepped_apart, [&](const auto& bias) {
             const Entry* weight = pairing_.reference.find(Role::Weight, 0, 0, bias.first);
             return weight->shape == first_.shape && excess <= bias.second;
           });
  }

  /// As a cache is that a rank builds anew for a longer sequence.
  bool is_reshaped(int step) const {
    return std::ranges::any_of(copies_, [&](const Entry* copy) {
      const Entry* latest = at_step(pairing_.candidate, copy, step);
      return latest != nullptr && latest->shape != copy->shape;
    });
  }

  Entries up_to_date(int step) const {
    return without(copies_, stale_copies(pairing_, copies_, step));
  }

  /// Lists the stale copies that nothing shows to be in use, and returns the rest.
  Entries counted_in(int step) const {
    Entries idle = stale_copies(pairing_, copies_, step);
    std::erase_if(idle,
                  [&](const Entry* copy) { return is_in_use(pairing_.candidate, copy, step); });
    if (!idle.empty()) {
      pairing_.checker.unchecked(
          fmt::format("{} on {}", name_.substr(0, name_.find('.')), list_ranks(ranks_of(idle))),
          "it leaves some or all of the updates to other ranks, and was not seen in use there");
    }
    return without(copies_, idle);
  }

  /// In the steps from `first` to `last`.
  bool has_changed(const Entries& copies, int first, int last) const {
    return std::ranges::any_of(copies, [&](const Entry* copy) {
      const Entry* latest = at_step(pairing_.candidate, copy, last);
      return latest != nullptr && latest->step >= first;
    });
  }

  /// Values that are first seen after a step may have been made in any way, unless they replay.
  bool begins_alike() const {
    if (at_step(pairing_.reference, &first_, start_)->shape != first_.shape) return false;
    if (start_ == 0) {
      const ShardedTensor start = joined(pairing_, copies_, first_.shape, 0);
      return judge({}, start, pairing_.reference.values(first_), {}).passed();
    }
    const CarriedOutcome outcome = judge_carried(pairing_, carried(up_to_date(start_), start_));
    return outcome.is_replayed || outcome.judgement.passed();
  }

  /// A buffer may be each rank's own, as an offset is, or a sum that they took in another order.
  void doubt_start() const {
    const ShardedTensor start = joined(pairing_, copies_, first_.shape, 0);
    const auto finding = judge({}, start, pairing_.reference.values(first_), {}).finding;
    const bool is_per_rank = !judge({}, start, Tiling(start).read_all(), {}).passed();
    if (!finding || finding->error < kAnyOrder || (is_per_rank && !first_.is_weight)) return;
    pairing_.checker.inconclusive(fmt::format(
        "the runs begin with other values of {}, as when an average is copied before the weights "
        "are broadcast or loaded. If that is meant, leave it out with --ignore",
        first_.is_of_untrained_model() ? name_.substr(0, name_.find('.')) : name_));
  }

  Carried carried(const Entries& copies, int step) const {
    Carried state{.subject = {step, first_.is_weight ? Kind::Update : Kind::Buffer, first_.name},
                  .entry = *at_step(pairing_.reference, &first_, step),
                  .after = joined(pairing_, copies, first_.shape, step),
                  .sources = likely_sources(pairing_, first_),
                  .must_move = step > start_ && !has_changed(copies, start_ + 1, step)};
    const Entry* own = at_step(pairing_.reference, &first_, step - 1);
    if (step == start_ || own->shape != first_.shape) return state;
    state.reference_before = pairing_.reference.values(*own);
    state.before =
        Tiling(joined(pairing_, up_to_date(step - 1), first_.shape, step - 1)).read_all();
    return state;
  }

  BufferHistory history(int step) const {
    BufferHistory history{.world = pairing_.candidate.world()};
    for (int at = 0; at <= step; ++at)
      history.states.push_back(joined(pairing_, copies_, first_.shape, at));
    for (const Entry* input : pairing_.reference.all(Role::Input, step))
      history.rows += input->shape.empty() ? 0 : input->shape[0];
    return history;
  }

  const Pairing& pairing_;
  const Entry& first_;
  Entries copies_;
  std::string name_;
  /// The first step after which both runs have it.
  int start_;
};

/// Untrained models are paired by their classes, and several of one class by their values. Returns
/// the reason to think that `first` was paired with the wrong one, or "".
std::string doubt_about_model(const Pairing& pairing, const std::map<std::string, Entries>& by_name,
                              const Entry& first, const Finding& finding) {
  if (!first.is_of_untrained_model()) return "";
  const std::string name = pairing.reference.bare(first.name);
  const size_t dot = name.find('.');
  const std::string alike =
      fmt::format("untrained {} models", name.substr(0, name.find_first_of(".~")));
  if (std::ranges::count(pairing.candidate.unchecked(), alike, &Unchecked::name) +
          std::ranges::count(pairing.reference.unchecked(), alike, &Unchecked::name) >
      0)
    return fmt::format("several {} cannot be told apart", alike);
  const auto is_blamed = [&](const Entry* copy) {
    return std::ranges::count(finding.ranks, copy->rank) > 0;
  };
  for (const auto& [other, copies] : by_name) {
    if (other == name || copies.empty() || !copies[0]->is_of_untrained_model() ||
        other.substr(other.find('.')) != name.substr(dot))
      continue;
    Entries mixed;
    std::ranges::remove_copy_if(by_name.at(name), std::back_inserter(mixed), is_blamed);
    std::ranges::copy_if(copies, std::back_inserter(mixed), is_blamed);
    if (std::ranges::any_of(mixed, is_blamed) &&
        BufferJudge(pairing, first, mixed).fits(finding.step))
      return fmt::format("the candidate's {} fits in its place", other.substr(0, other.find('.')));
  }
  return "";
}

}  // namespace

Judgements judge_buffers(const Pairing& pairing, int step) {
  const std::map<std::string, Entries> all = copies_by_name(pairing, step);
  std::map<std::string, Entries> by_name = all;
  std::set<std::string> in_doubt;
  Judgements judgements;
  for (const Entry* first : first_buffers(pairing.reference)) {
    if (first->step > step) continue;
    Entries copies = std::exchange(by_name[pairing.reference.bare(first->name)], {});
    if (ignores(pairing.rules, pairing.reference, first->name)) continue;
    auto judgement = BufferJudge(pairing, *first, std::move(copies)).run(step);
    if (!judgement) continue;
    const std::string doubt =
        judgement->finding ? doubt_about_model(pairing, all, *first, *judgement->finding) : "";
    if (doubt.empty()) {
      judgements.push_back(std::move(*judgement));
    } else if (in_doubt.insert(first->model).second) {
      pairing.checker.inconclusive(
          fmt::format("the untrained model {} differs, but {}. Delete the models that are not "
                      "used, or use rankwise check",
                      first->model, doubt));
    }
  }
  for (const auto& [name, copies] : by_name) {
    if (!copies.empty())
      pairing.checker.unchecked(name, "it is not trained, and the reference has no such copy");
  }
  return judgements;
}

}  // namespace rankwise::recording
