#include <fmt/format.h>
#include <algorithm>
#include <set>

#include "checker/check/doubts.h"
#include "checker/check/drawn_tensors.h"
#include "checker/check/first_values.h"
#include "checker/judge/tiling.h"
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

/// A weight that moves without a gradient, as an average's does.
bool trails(const RunLog& run, const Entry& start) {
  const Entry* first = run.find(Role::Weight, start.step, start.rank, start.name);
  const Entry* last = run.find(Role::Weight, run.last_step(), start.rank, start.name);
  return first != nullptr && last != nullptr && !matters(run, start) &&
         first->tensor().digest != last->tensor().digest;
}

void list_unplaced(RunComparison& runs, const RunLog& run, const Entry& start, const char* why) {
  const std::string name = without_wrappers(start.name);
  if (runs.names.ignores(name)) return runs.checker.unchecked(name, "left out by --ignore");
  const bool is_idle = start.fields.at("role") == "weight" && !matters(run, start);
  runs.checker.unchecked(name,
                         is_idle ? fmt::format("{}, and no pass trains or uses it", why) : why);
  if (!matters(run, start) || !runs.doubts.empty()) return;
  runs.doubts.push_back(
      {fmt::format("the weight {} is {}. Pair it with --rename, say how it is "
                   "split with --place, or leave it out with --ignore",
                   name, why)});
  runs.checker.inconclusive(runs.doubts.back().text);
}

/// Whether the reference loads or computes it, and no run has changed it before a late window.
bool is_as_built(const WholeTensor& whole, const Entry& own) {
  const auto as_built = [](const Entry* it) {
    return it->fields.value("as_built", nlohmann::json());
  };
  const auto is_unchanged = [&](const Entry* it) {
    return as_built(it) == nlohmann::json(it->tensor().digest);
  };
  return is_unchanged(whole.start) && !whole.start->is("is_random") &&
         as_built(&own) == as_built(whole.start) &&
         std::ranges::all_of(whole.locations, is_unchanged, &Location::local);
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
  const bool is_determined =
      own != nullptr && (step > 0 ? is_as_built(whole, *own)
                                  : own->tensor().digest == whole.start->tensor().digest &&
                                        (!own->is("is_random") || is_resumed));
  if (is_determined) {
    if (runs.is_repeat(whole.role, *own)) return;
    // Before a late window, a teacher's pass has already been given the run's.
    const TensorView values =
        step > 0 ? runs.guide.probe.values(*whole.start) : runs.reference().values(*own);
    const DType coarser = std::ranges::max(values.dtype, theirs.dtype, {}, unit_roundoff);
    const double drift =
        is_resumed ? runs.noise_of(whole.role, *own, values).value_or(Noise{}).distance : 0;
    // A checkpoint that another layout wrote has drifted from the reference by rounding.
    const double allowed =
        std::max(replay_allowance(values, nullptr, coarser), kNoiseMultiple * drift);
    Judgement judgement = judge(subject, within_span(theirs, *own), values, {.allowed = allowed});
    if (!is_resumed && doubts_order(runs, whole, judgement)) return;
    if (doubts_first_batches(runs, whole, judgement)) return;
    if (!is_resumed && doubts_plain_draws(runs, whole, judgement)) return;
    if (whole.role == Role::Buffer) return add_statistic(runs, std::move(judgement), values);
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
  if (step == 0) judge_beside_draws(runs, subject, whole, theirs);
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
      if (const std::string name = without_wrappers(whole.name());
          trails(runs.reference(), *whole.start) && !runs.names.ignores(name))
        runs.checker.inconclusive(average_not_found(name.substr(0, name.find('.'))));
    }
  }
  for (const Entry* entry : map.unplaced)
    list_unplaced(runs, runs.candidate(), *entry, "not found in the reference");
  if (const int first = runs.candidate().first_step(); first > 1) {
    runs.checker.unchecked(fmt::format("what was trained or drawn before step {}", first),
                           "it was followed, along with any fault in its first values");
  }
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
  doubt_pairing(runs);
}

}  // namespace rankwise::check
