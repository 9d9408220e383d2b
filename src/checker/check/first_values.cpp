#include "checker/check/first_values.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "checker/check/augmentation.h"
#include "checker/judge/tiling.h"
#include "common/weights/names.h"

namespace rankwise::check {
namespace {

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
  const bool is_determined =
      again != nullptr && again->tensor().digest == whole.start->tensor().digest &&
      have_drawn_alike(runs.candidate(), runs.guide.probe) && !runs.guide.has_other_global_batch();
  if (is_determined && doubts_order(runs, whole, judgement)) return;
  if (judgement.passed() || (is_determined && !whole.is_guess))
    return add_statistic(runs, std::move(judgement), own);
  if (is_determined) {
    return runs.checker.inconclusive(fmt::format(
        "the first value of {} differs although both runs drew the same numbers, unless it is "
        "split otherwise than its neighbours. Say how with --place",
        subject.name));
  }
  runs.checker.unchecked("the first value of " + subject.name,
                         "random numbers went into it beside a checkpoint or data, so it was "
                         "followed, and a fault in those is not seen");
}

/// The probe stores its drawn weights only if one is split.
bool starts_alike(const RunComparison& runs, const WholeTensor& whole, const TensorView& theirs) {
  const StoredTensor& own = whole.start->tensor();
  const StoredTensor& local = whole.locations[0].local->tensor();
  if (local.dtype != own.dtype || whole.start->fields.contains("span")) return true;
  if (local.shape == own.shape) return local.digest == own.digest;
  return compare(theirs, runs.guide.probe.values(*whole.start), {.equal_nan = true}).outside == 0;
}

}  // namespace

bool may_hold_gathered_rows(const RunComparison& runs, const WholeTensor& whole) {
  const auto is_whole = [&](const Location& it) {
    return it.local->tensor().shape == whole.shape();
  };
  return runs.guide.data.replica_ratio != 1 && !whole.locations.empty() &&
         std::ranges::all_of(whole.locations, is_whole);
}

std::string rows_in_another_order(const WholeTensor& whole) {
  return fmt::format(
      "{} starts with the reference's rows in another order, as if they came of a gathered batch. "
      "Start it from rows that do not depend on the sampler",
      without_wrappers(whole.name()));
}

bool doubts_order(RunComparison& runs, const WholeTensor& whole, const Judgement& judgement) {
  if (!judgement.finding || judgement.finding->cause != Cause::Permuted ||
      !may_hold_gathered_rows(runs, whole))
    return false;
  runs.checker.inconclusive(rows_in_another_order(whole));
  return true;
}

bool doubts_first_batches(RunComparison& runs, const WholeTensor& whole,
                          const Judgement& judgement) {
  if (!judgement.finding || judgement.finding->cause == Cause::ReplicasDiffer ||
      !whole.start->is("is_of_batches") || runs.guide.data.has_same_inputs)
    return false;
  runs.checker.inconclusive(fmt::format(
      "the first value of {} differs, but comes of a DataLoader's first batches, which are not the "
      "reference's. Give it the global batch size with --reference",
      judgement.finding->name));
  return true;
}

bool doubts_plain_draws(RunComparison& runs, const WholeTensor& whole, const Judgement& judgement) {
  // Other draws have nothing in common with the reference's.
  constexpr double kUnrelated = 0.1;
  const Entries own = runs.guide.probe.facts("first_draws");
  const auto is_torchs = [](const Location& it) { return it.local->is("is_random"); };
  if (!judgement.finding || judgement.finding->cause != Cause::Unknown ||
      judgement.finding->error < kUnrelated || judgement.replicas_differ || own.empty() ||
      own.back()->fields.at("plain_count") < element_count(whole.shape()) ||
      std::ranges::any_of(whole.locations, is_torchs) ||
      std::ranges::all_of(
          runs.candidate().facts("first_draws"),
          [&](const Entry* it) {
            return it->fields.at("plain_count") == 0 ||
                   it->fields.at("plain_digest") == own.back()->fields["plain_digest"];
          }))
    return false;
  runs.checker.inconclusive(
      fmt::format("the first value of {} differs, and so do random numbers that went through "
                  "Python, NumPy or a file before. If it comes of those, keep them in torch, or "
                  "draw them from a seed of their own. If not, it is wrong",
                  judgement.finding->name));
  return true;
}

void add_statistic(RunComparison& runs, Judgement judgement, const TensorView& own) {
  const auto& finding = judgement.finding;
  if (!finding || (finding->cause != Cause::Unknown && finding->cause != Cause::Scaled))
    return runs.checker.add(std::move(judgement));
  const std::string name = "the first value of " + finding->name;
  const std::string text =
      fmt::format("differs by {:.1e}, as a sum in another order may", finding->error);
  const double size = norm_of(own) * (1 + finding->error) / std::sqrt(own.numel());
  if (finding->cause == Cause::Unknown && finding->error < kAnyOrder) {
    runs.checker.unchecked(name, fmt::format("it {}, and was followed", text));
  } else if (finding->error < kIllConditioned || size < kAllRounding) {
    runs.checker.inconclusive(fmt::format(
        "{} {} if its terms cancel. Sum in float64, or leave it out with --ignore", name, text));
  } else {
    runs.checker.add(std::move(judgement));
  }
}

void judge_beside_draws(RunComparison& runs, const Subject& subject, const WholeTensor& whole,
                        const ShardedTensor& theirs) {
  if (whole.start->is("is_mixed")) return judge_mixed(runs, subject, whole, theirs);
  if (have_drawn_alike(runs.candidate(), runs.guide.probe) &&
      !starts_alike(runs, whole, Tiling(theirs).read_all())) {
    runs.checker.unchecked("the first value of " + subject.name,
                           "it differs although both runs drew the same numbers, and was followed");
  }
}

}  // namespace rankwise::check
