#include <fmt/format.h>
#include <algorithm>
#include <set>

#include "checker/check/comparison.h"
#include "checker/check/drawn_tensors.h"
#include "checker/check/gradients.h"
#include "checker/judge/permutation.h"
#include "checker/judge/tiling.h"
#include "common/numeric/compare.h"
#include "common/numeric/convert.h"
#include "common/weights/names.h"

namespace rankwise::check {
namespace {

bool is_trained(const RunLog& run, const Entry& start) {
  for (int step = run.first_step(); step <= run.last_step(); ++step) {
    if (run.find(Role::Gradient, step, start.rank, start.name) != nullptr) return true;
  }
  return false;
}

/// A weight of a model that runs takes part in the result, trained or not.
bool matters(const RunLog& run, const Entry& start) {
  const auto is_its_model = [&](const Entry* fact) {
    return fact->rank == start.rank && fact->fields.at("model") == start.fields.at("model");
  };
  return start.fields.at("role") == "weight" &&
         (is_trained(run, start) || std::ranges::any_of(run.facts("called"), is_its_model));
}

void list_unplaced(RunComparison& runs, const RunLog& run, const Entry& start, const char* why) {
  const std::string name = without_wrappers(start.name);
  if (runs.names.ignores(name)) return runs.checker.unchecked(name, "left out by --ignore");
  runs.checker.unchecked(
      name, matters(run, start) ? why : fmt::format("{}, and no pass trains or uses it", why));
  if (!matters(run, start) || !runs.doubts.empty()) return;
  runs.doubts.push_back(
      {fmt::format("the weight {} is {}. Pair it with --rename, say how it is "
                   "split with --place, or leave it out with --ignore",
                   name, why)});
  runs.checker.inconclusive(runs.doubts.back().text);
}

/// A constant that is cut wrongly computes the same, until its gradient comes in another order.
void doubt_blind_cuts(RunComparison& runs) {
  if (std::ranges::none_of(runs.guide.map.tensors, &WholeTensor::is_cut_blindly)) return;
  const RunLog& calibration = runs.references.calibration;
  for (int step = calibration.first_step(); step <= calibration.last_step(); ++step) {
    for (const Gradient& gradient : gradients_of(runs, step)) {
      if (!gradient.whole->is_cut_blindly || judge_gradient(runs, gradient).passed()) continue;
      const TensorView theirs = Tiling(candidate_values(runs, gradient)).read_all();
      const TensorView own = scaled(runs.own_values(*gradient.own), gradient.own->scale());
      const double allowed = allowance_of(gradient);
      if (compare(theirs, own).distance() <= allowed ||
          compare(sorted(theirs), sorted(own)).distance() > allowed)
        continue;
      runs.doubts.push_back(
          {fmt::format("that of {} only in its order, and nothing says where this weight lies, as "
                       "it starts with one value throughout. Say how it is split with --place",
                       without_wrappers(gradient.whole->name()))});
      return;
    }
  }
}

/// Layers that start out alike were paired in order, and the ranks may have dealt them otherwise.
void doubt_order_of_clones(RunComparison& runs) {
  if (std::ranges::none_of(runs.guide.map.tensors, &WholeTensor::is_guess)) return;
  const RunLog& calibration = runs.references.calibration;
  for (int step = calibration.first_step(); step <= calibration.last_step(); ++step) {
    const std::vector<Gradient> gradients = gradients_of(runs, step);
    for (const Gradient& gradient : gradients) {
      const auto is_its_place = [&](Gradient other) {
        const bool is_clone =
            other.whole != gradient.whole && !other.noise.dominates() &&
            other.whole->start->tensor().digest == gradient.whole->start->tensor().digest;
        other.whole = gradient.whole;
        return is_clone && judge_gradient(runs, other).passed();
      };
      if (!gradient.whole->is_guess || judge_gradient(runs, gradient).passed() ||
          std::ranges::none_of(gradients, is_its_place))
        continue;
      runs.doubts.push_back(
          {fmt::format("that of {} is another layer's that starts with the same values, and "
                       "nothing says which is which. Add a little noise to each for the check",
                       without_wrappers(gradient.whole->name()))});
      return;
    }
  }
}

/// Whether every rank had drawn what the reference had, when they began.
bool have_drawn_alike(const RunComparison& runs) {
  const Entries own = runs.guide.probe.facts("first_draws");
  const Entries theirs = runs.candidate().facts("first_draws");
  const auto is_alike = [&](const Entry* fact) {
    return !fact->fields.at("digest").is_null() &&
           fact->fields["digest"] == own[0]->fields["digest"];
  };
  return !own.empty() && std::ranges::all_of(theirs, is_alike);
}

/// Random numbers went into it beside a checkpoint or data. If those were the same, so must it be.
void judge_mixed(RunComparison& runs, const Subject& subject, const WholeTensor& whole,
                 const ShardedTensor& theirs) {
  const TensorView own = runs.guide.probe.values(*whole.start);
  const DType coarser = std::ranges::max(own.dtype, theirs.dtype, {}, unit_roundoff);
  const double allowed =
      std::max(kAnyOrder * norm_of(own), replay_allowance(own, nullptr, coarser));
  Judgement judgement =
      judge(subject, within_span(theirs, *whole.start), own, {.allowed = allowed});
  const Entry* again = runs.reference().find(whole.role, 0, whole.rank(), whole.name());
  // A first batch of another size gives other statistics.
  const bool is_determined = again != nullptr &&
                             again->tensor().digest == whole.start->tensor().digest &&
                             have_drawn_alike(runs) && !runs.guide.has_other_global_batch();
  if (judgement.passed() || (is_determined && !whole.is_guess))
    return runs.checker.add(std::move(judgement));
  runs.checker.unchecked("the first value of " + subject.name,
                         "random numbers went into it beside a checkpoint or data, so it was "
                         "followed, and a fault in those is not seen");
}

void judge_tensor(RunComparison& runs, const WholeTensor& whole, DrawnTensors& drawn) {
  if (runs.guide.begins_as_tally(whole)) return;
  if (whole.is_per_rank) {
    return runs.checker.unchecked(
        without_wrappers(whole.name()),
        "it differs between the ranks and no step changes it, so the reference kept its own. "
        "Unless it is meant to, as an offset is, make it the same on all");
  }
  const int step = runs.candidate().first_step() - 1;
  const Subject subject{step, whole.role == Role::Weight ? Kind::Weight : Kind::Buffer,
                        without_wrappers(whole.start->name)};
  const ShardedTensor theirs = runs.guide.map.read(whole, whole.role, step);
  const Entry* own = runs.reference().find(whole.role, step, whole.rank(), whole.name());
  // What the reference loads or computes must match, and so must what a resumed run restores. What
  // it draws, or has trained by itself up to a late window, is followed: only replicas must agree.
  const bool is_resumed = runs.reference().header().at("skipped_steps") > 0;
  const bool is_determined = step == 0 && own != nullptr &&
                             own->tensor().digest == whole.start->tensor().digest &&
                             (!own->is("is_random") || is_resumed);
  if (is_determined) {
    if (runs.is_repeat(whole.role, *own)) return;
    const TensorView values = runs.reference().values(*own);
    const DType coarser = std::ranges::max(values.dtype, theirs.dtype, {}, unit_roundoff);
    const double drift =
        is_resumed ? runs.noise_of(whole.role, *own, values).value_or(Noise{}).distance : 0;
    // A checkpoint that another layout wrote has drifted from the reference by rounding.
    const double allowed =
        std::max(replay_allowance(values, nullptr, coarser), kNoiseMultiple * drift);
    Judgement judgement = judge(subject, within_span(theirs, *own), values, {.allowed = allowed});
    if (const auto& finding = judgement.finding; finding && whole.role == Role::Buffer &&
                                                 finding->cause == Cause::Unknown &&
                                                 finding->error < kAnyOrder) {
      return runs.checker.unchecked(
          "the first value of " + subject.name,
          fmt::format("it differs by {:.1e}, as a sum in another order may, and was followed",
                      finding->error));
    }
    return runs.checker.add(std::move(judgement));
  }
  const TensorView first = Tiling(theirs).read_all();
  const bool may_drift = step > 0 && !runs.is_deterministic() && is_floating(theirs.dtype);
  const Rule rule{.allowed = may_drift ? inexact_update(DType::Float32) * norm_of(first) : 0,
                  .identical_replicas = !may_drift};
  Judgement judgement = judge(subject, theirs, first, rule);
  if (!judgement.passed()) return runs.checker.add(std::move(judgement));
  if (auto fault = step == 0 ? drawn.find_fault(subject, whole, theirs) : std::nullopt)
    return runs.checker.add(std::move(*fault));
  if (step == 0 && whole.start->is("is_mixed")) judge_mixed(runs, subject, whole, theirs);
  if (!judgement.replicas_differ) return;
  runs.inexact[&whole] = {};
  runs.doubts.push_back({fmt::format("the replicas of {} have drifted apart by rounding before "
                                     "step {}. Check earlier steps",
                                     subject.name, step + 1),
                         Proof::Gradient});
}

}  // namespace

void judge_start(RunComparison& runs) {
  const StateMap& map = runs.guide.map;
  DrawnTensors drawn(runs);
  for (const WholeTensor& whole : map.tensors) {
    if (runs.is_compared(whole)) {
      judge_tensor(runs, whole, drawn);
      if (!whole.idle_ranks.empty() && whole.role == Role::Weight) {
        runs.checker.unchecked(
            fmt::format("{} on {}", without_wrappers(whole.name()), list_ranks(whole.idle_ranks)),
            "that copy is neither used nor updated, as other ranks' are");
      }
      if (whole.start->is("requires_grad") && !is_trained(runs.guide.probe, *whole.start) &&
          runs.guide.probe.world() == 1 && matters(runs.guide.probe, *whole.start)) {
        runs.checker.unchecked("the gradient of " + without_wrappers(whole.name()),
                               "no optimizer took it in these steps");
      }
    } else {
      list_unplaced(runs, runs.guide.probe, *whole.start, "not found in the run");
    }
  }
  for (const Entry* entry : map.unplaced)
    list_unplaced(runs, runs.candidate(), *entry, "not found in the reference");
  const auto guess = std::ranges::find(map.tensors, true, &WholeTensor::is_guess);
  if (guess != map.tensors.end()) {
    runs.doubts.push_back(
        {fmt::format("its values do not say where {} lies. Say how it is split, or fused, with "
                     "--place, and what it is called with --rename",
                     without_wrappers(guess->name())),
         Proof::Forward});
  }
  for (const RunLog* run : {&runs.candidate(), &runs.reference()}) {
    for (const Entry* fact : run->facts("unchecked")) {
      const Unchecked item{fact->fields.at("what"), fact->fields.at("why")};
      runs.checker.unchecked(item.name, item.why);
      if (!fact->is("matters") || runs.names.ignores(item.name) || !runs.doubts.empty()) continue;
      runs.doubts.push_back({fmt::format("{} is not compared: {}", item.name, item.why)});
      runs.checker.inconclusive(runs.doubts.back().text);
    }
  }
  doubt_blind_cuts(runs);
  doubt_order_of_clones(runs);
}

}  // namespace rankwise::check
