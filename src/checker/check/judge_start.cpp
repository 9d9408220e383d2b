#include <fmt/format.h>
#include <algorithm>
#include <set>

#include "checker/check/comparison.h"
#include "checker/judge/tiling.h"
#include "common/base/text.h"
#include "common/numeric/compare.h"
#include "common/weights/names.h"

namespace rankwise::check {
namespace {

/// How far a sum over the data may move, when the ranks take it in another order.
constexpr double kAnyOrder = 1e-4;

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

/// Ranks that draw their shards from one seed train copies of one narrower layer.
std::optional<Judgement> find_equal_shards(const Subject& subject, const ShardedTensor& tensor) {
  for (const Piece& a : tensor.pieces) {
    for (const Piece& b : tensor.pieces) {
      if (a.rank >= b.rank || a.origin == b.origin) continue;
      // Uneven shards from one seed begin alike.
      Shape extent = common_extent(a.values.shape, b.values.shape);
      if (a.values.shape != b.values.shape) extent[0] = (extent[0] + 1) / 2;
      const TensorView first = a.values.box(Shape(extent.size()), extent);
      if (first.numel() < 4 || !identical(first, b.values.box(Shape(extent.size()), extent)) ||
          is_constant(first))
        continue;
      return failure(
          subject, Cause::Unknown,
          fmt::format(
              "has the same values in the shards of ranks {} and {}: they were drawn from one seed",
              a.rank, b.rank),
          {a.rank, b.rank});
    }
  }
  return std::nullopt;
}

/// A weight that the reference draws is followed, but not where the run has plainly not made it so.
std::optional<Judgement> find_undrawn(const RunComparison& runs, const Subject& subject,
                                      const Entry& own, const ShardedTensor& theirs,
                                      const TensorView& values) {
  if (own.is("varies") && values.numel() > 1 && is_constant(values)) {
    return failure(
        subject, Cause::Unknown,
        "has one value throughout, where the reference draws it: it was never initialised",
        holders_of(theirs));
  }
  const int64_t fixed = own.fields.value("fixed", int64_t{0});
  if (fixed == 0 || own.tensor().shape != values.shape) return std::nullopt;
  const Tolerance near{.rtol = std::max(kAnyOrder, 2 * unit_roundoff(values.dtype))};
  const int64_t same = values.numel() - compare(values, runs.guide.probe.values(own), near).outside;
  if (same >= fixed) return std::nullopt;
  return failure(subject, Cause::Unknown,
                 fmt::format("lacks what the reference loads or sets in {} of its elements",
                             with_commas(fixed)),
                 holders_of(theirs));
}

void judge_tensor(RunComparison& runs, const WholeTensor& whole) {
  if (runs.guide.begins_as_tally(whole)) return;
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
  auto equal_shards = step == 0 ? find_equal_shards(subject, theirs) : std::nullopt;
  // The reference may repeat itself on purpose.
  if (equal_shards &&
      compare(Tiling(theirs), Tiling(ShardedTensor::of(runs.guide.probe.values(*whole.start))))
              .outside == 0) {
    equal_shards.reset();
  }
  const TensorView first = Tiling(theirs).read_all();
  if (step == 0 && whole.role == Role::Weight && own != nullptr &&
      own->tensor().digest == whole.start->tensor().digest) {
    if (auto judgement = find_undrawn(runs, subject, *own, theirs, first))
      return runs.checker.add(std::move(*judgement));
  }
  const bool may_drift = step > 0 && !runs.is_deterministic() && is_floating(theirs.dtype);
  const Rule rule{.allowed = may_drift ? inexact_update(DType::Float32) * norm_of(first) : 0,
                  .identical_replicas = !may_drift};
  Judgement judgement = equal_shards ? *equal_shards : judge(subject, theirs, first, rule);
  if (!judgement.passed()) return runs.checker.add(std::move(judgement));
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
  for (const WholeTensor& whole : map.tensors) {
    if (runs.is_compared(whole)) {
      judge_tensor(runs, whole);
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
}

}  // namespace rankwise::check
