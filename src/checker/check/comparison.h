#pragma once

#include <algorithm>
#include <deque>
#include <set>

#include "checker/align/name_rules.h"
#include "checker/check/guide.h"
#include "checker/judge/checker.h"

namespace rankwise::check {

inline constexpr std::string_view kNearTheNoise =
    "that is too near the rounding noise to be sure of";

inline constexpr std::string_view kDependsOnOrder =
    "the reference's own change as well when the ranks' rows are joined in another order, and "
    "padded further if they are ragged. It reads rows by their place in the batch, or that "
    "padding, or something of theirs that was not followed. Give it the run's global batches";

/// One calibration run is one sample of the noise, from one order of summing.
inline constexpr double kNoiseMultiple = 8;

/// The reference's runs that follow one candidate.
struct References {
  References(const std::filesystem::path& own_folder, const std::filesystem::path& wider_folder)
      : own(own_folder), calibration(wider_folder) {}

  RunLog own;
  /// The same in wider types. Of weights and gradients it holds sketches.
  RunLog calibration;
  /// As `calibration`, each on the rows of one data-parallel rank. Only an alarm calls for them.
  std::deque<RunLog> shares;
  /// The reference with its weights moved by some ulps, one way and the other. Also for an alarm.
  std::deque<RunLog> jittered;
  /// With its weights moved by one ulp, each in other directions. Only for a near miss.
  std::deque<RunLog> resampled;
  /// As `calibration`, with the ranks' rows in reverse order, and any padding longer. For an alarm
  /// that still stands.
  std::optional<RunLog> reversed;
};

/// The runs of one precision, and the verdict that is being reached on them.
struct RunComparison {
  const Guide& guide;
  const References& references;
  NameRules names;
  /// Mistakes that the user means.
  std::vector<std::string> accepted;
  /// What the runs compute in.
  DType precision;
  Checker checker;
  /// Those that hold for every step.
  std::vector<Doubt> doubts;
  /// Whether the latest step's forward passes may honestly have differed.
  bool has_other_passes = false;
  /// Whether they even used other weights or noise, so that the optimizers' states have parted for
  /// good.
  bool has_other_path = false;
  std::set<std::string> followed_settings;
  /// The weights that some rank has stepped on other bits than the reference was given, with the
  /// noise of that gradient: its replicas differed by rounding, or it was a sum still to be taken.
  std::map<const WholeTensor*, Noise> inexact;

  const RunLog& candidate() const { return guide.candidate; }
  const RunLog& reference() const { return references.own; }
  TensorView own_values(const Entry& own) const { return guide.values(reference(), own); }
  bool accepts(std::string_view mistake) const { return std::ranges::count(accepted, mistake) > 0; }
  bool is_deterministic() const { return candidate().header().value("is_deterministic", false); }
  /// Between the reference's optimizer for `whole` and the candidate's, which has `theirs`.
  double settings_rounding(const WholeTensor& whole, int step, const nlohmann::json& theirs) const;
  /// Whether `judgement` failed in an update that takes more than was followed, such as noise.
  /// The check then ends, inconclusive.
  bool doubts_update(const Judgement& judgement);
  /// Whether it has a place in the candidate, and the user has not left it out.
  bool is_compared(const WholeTensor& whole) const;
  /// Whether an earlier rank of a parallel reference has this same entry.
  bool is_repeat(Role role, const Entry& own) const;
  /// How far the calibration run's sketch shows that rounding moves `own`, an entry of the
  /// reference.
  std::optional<Noise> noise_of(Role role, const Entry& own, const TensorView& values) const;
};

/// Judges what the runs begin with, and lists what cannot be compared.
void judge_start(RunComparison& runs);
/// Judges a step's data, forward pass and gradients.
void judge_passes(RunComparison& runs, int step);
/// Judges what the draws that the reference followed in those passes were drawn from.
void judge_draws(RunComparison& runs, int step);
/// Judges what the optimizers, and whatever follows them, made of those gradients.
void judge_updates(RunComparison& runs, int step);
void judge_optimizer_state(RunComparison& runs, int step);

/// Judges a candidate, step by step, until one has a fault.
Report judge_runs(const Guide& guide, const References& references, const AlignmentRules& rules,
                  const std::vector<std::string>& accepted);

/// Whether a gradient was further off than allowed, but not so far as to be a finding.
bool is_near_miss(const Report& report);
/// Whether gradients differed, and the order of the ranks' rows may be why.
bool depends_on_order(const Report& report);

/// The narrowest type that the run computed in.
DType precision_of(const RunLog& run);
inline bool is_16_bit(const RunLog& run) { return size_of(precision_of(run)) < 4; }

/// The sketch that a calibration run holds in `entry`, after any clipping.
std::vector<double> sketch_in(const RunLog& run, const Entry& entry);

}  // namespace rankwise::check
