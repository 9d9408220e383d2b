#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "checker/check/comparison.h"
#include "checker/judge/coarse_update.h"
#include "checker/judge/sentinels.h"
#include "checker/judge/setting.h"
#include "checker/judge/tiling.h"
#include "common/numeric/convert.h"
#include "common/weights/names.h"

namespace rankwise::check {
namespace {

/// These choose a kernel, or are state.
constexpr std::array<std::string_view, 5> kIgnoredSettings = {"foreach", "fused", "capturable",
                                                              "differentiable", "step"};

/// Judges what became of one weight or buffer in one step.
class UpdateJudge {
 public:
  UpdateJudge(RunComparison& runs, const WholeTensor& whole, int step)
      : runs_(runs),
        map_(runs.guide.map),
        whole_(whole),
        step_(step),
        subject_{step, whole.role == Role::Weight ? Kind::Update : Kind::Buffer,
                 without_wrappers(whole.name())},
        own_gradient_(find_own(Role::Gradient)) {}

  void run() {
    const Entry* own = find_own(whole_.role);
    if (own != nullptr && runs_.is_repeat(whole_.role, *own) && find_own(Role::Master) == nullptr)
      return;
    if (!is_readable(own)) return;
    std::optional<Judgement> judgement = judge_settings();
    if (!judgement) judgement = judge_rounding(*own);
    if (!judgement) {
      const Entry* master = has(Role::Master) ? find_own(Role::Master) : nullptr;
      judgement =
          master == nullptr ? judge_values(whole_.role, *own) : judge_values(Role::Master, *master);
    }
    if (!judgement || (judgement->finding && is_excused(*judgement->finding))) return;
    if (judgement->finding && judgement->finding->mistake.empty() && may_be_exported()) return;
    if (judgement->finding && whole_.role == Role::Buffer) {
      if (auto restated = judge_other_forms(*own)) judgement = std::move(restated);
    }
    if (judgement->finding && may_depend_on_the_batch(*judgement->finding, *own)) return;
    if (judgement->finding) explain_by_step_count(*judgement->finding);
    runs_.checker.add(std::move(*judgement));
  }

 private:
  const Entry* find_own(Role role) const {
    return runs_.reference().find(role, step_, whole_.rank(), whole_.name());
  }

  /// Before the step and after it.
  bool has(Role role) const {
    return map_.has(whole_, role, step_) && map_.has(whole_, role, step_ - 1);
  }

  bool is_readable(const Entry* own) const {
    if (whole_.is_gathered_late &&
        runs_.candidate().find(Role::Fact, step_, 0, "next_pass") == nullptr) {
      runs_.checker.unchecked(fmt::format("the update of {} in step {}", subject_.name, step_),
                              "the next forward pass gathers or changes it, and none came");
      return false;
    }
    if (own != nullptr && (own->fields.contains("exceeds") || own->shape() == whole_.shape()) &&
        has(whole_.role))
      return true;
    runs_.checker.unchecked(subject_.name, "its shape changes, or it is replaced");
    if (whole_.role == Role::Weight) {
      runs_.checker.inconclusive(
          fmt::format("the weight {} could not be read after step {}", subject_.name, step_));
    }
    return false;
  }

  /// A setting that differs is a fault even where the update is too small to show it.
  std::optional<Judgement> judge_settings() {
    for (size_t back = 0; own_gradient_ != nullptr && back < own_gradient_->turns(); ++back) {
      if (auto judgement = judge_settings_of(back)) return judgement;
    }
    return std::nullopt;
  }

  std::optional<Judgement> judge_settings_of(size_t turns_back) {
    const auto& optimizer = own_gradient_->optimizer(turns_back);
    const auto followed = runs_.guide.settings(whole_, step_, turns_back);
    std::optional<Judgement> judgement;
    for (const Entry* entry : map_.entries(whole_, Role::Gradient, step_)) {
      if (turns_back >= entry->turns()) continue;
      const auto& theirs = entry->optimizer(turns_back);
      if (theirs.at("algorithm") != optimizer.at("algorithm")) continue;
      for (const auto& [key, number] : optimizer.at("numbers").items()) {
        if (!theirs.at("numbers").contains(key) || std::ranges::count(kIgnoredSettings, key) > 0)
          continue;
        const double actual = theirs["numbers"][key];
        const double expected = followed.value(key, number.get<double>());
        if (!is_same_setting(expected, number)) note_followed(key, expected, number);
        if (is_same_setting(actual, expected) || may_be_computed(key, turns_back, actual, expected))
          continue;
        if (!judgement) {
          judgement = failure(subject_, Cause::Unknown,
                              fmt::format("is made with {} = {:.9g}, where it should be {:.9g}",
                                          key, actual, expected));
          judgement->finding->mistake = "setting";
          if (expected != 0) judgement->finding->error = std::abs(actual / expected - 1);
        }
        judgement->finding->ranks.push_back(entry->rank);
        break;
      }
    }
    return judgement;
  }

  SettingNoise noise_of(const std::string& key, size_t turns_back) const {
    const RunLog& calibration = runs_.references.calibration;
    const auto setting = [&](const RunLog& run, int step) -> nlohmann::json {
      const Entry* gradient = run.find(Role::Gradient, step, whole_.rank(), whole_.name());
      if (gradient == nullptr || turns_back >= gradient->turns()) return nullptr;
      return gradient->optimizer(turns_back).at("numbers").value(key, nlohmann::json());
    };
    // No narrower run calibrates one in float64, whose settings may still be computed in fp32.
    const DType precision = std::ranges::max(runs_.precision, DType::Float32, {}, unit_roundoff);
    SettingNoise noise(precision, precision_of(calibration) != precision);
    for (int step = calibration.first_step(); step <= calibration.last_step(); ++step) {
      const auto own = setting(runs_.reference(), step);
      const auto wider = setting(calibration, step);
      if (own.is_number() && wider.is_number()) noise.add(own, wider);
      for (const RunLog& run : runs_.references.jittered) {
        if (setting(run, step) != own) noise.mark_computed();
      }
    }
    return noise;
  }

  /// Whether a setting may differ only as the tensors do that it is computed from.
  bool may_be_computed(const std::string& key, size_t turns_back, double actual,
                       double expected) const {
    const SettingNoise noise = noise_of(key, turns_back);
    const SettingNoise::Fit fit = noise.fit(actual, expected);
    if (fit == SettingNoise::Fit::Within) return true;
    if (noise.is_computed() && runs_.has_other_passes) {
      runs_.checker.unchecked("the optimizer's " + key, "it differs, but so do the runs' passes");
      return true;
    }
    if (fit == SettingNoise::Fit::Beyond) return false;
    runs_.checker.inconclusive(
        fmt::format("step {} is made with {} = {:.12g}, where the reference has {:.12g}. Rounding "
                    "may explain that, if it is computed from a tensor",
                    step_, key, actual, expected));
    return true;
  }

  void note_followed(const std::string& key, double theirs, double own) {
    if (!runs_.followed_settings.insert(key).second) return;
    if (runs_.guide.freedom(key) == Freedom::Doubtful) {
      runs_.checker.inconclusive(fmt::format(
          "the run's {} falls to zero, or is not the reference's by one factor in all groups, "
          "which the world size "
          "may or may not explain. Give the reference the global batch size with --reference, and "
          "the same {}",
          key, key));
    }
    runs_.checker.note(
        fmt::format("the reference followed the run's {}, which may depend on the world size: "
                    "{:.9g} in step {}, where its own was {:.9g}",
                    key, theirs, step_, own));
  }

  /// An optimizer that counts other steps than the reference's has lost its state, or run idle.
  void explain_by_step_count(Finding& finding) const {
    const auto count = [](const Entry& gradient) {
      return gradient.optimizer().at("numbers").value("step", 0.0);
    };
    for (const Entry* entry : map_.entries(whole_, Role::Gradient, step_)) {
      if (own_gradient_ == nullptr || count(*entry) == count(*own_gradient_) ||
          entry->optimizer()["algorithm"] != own_gradient_->optimizer()["algorithm"])
        continue;
      finding.mistake = "optimizer_state";
      finding.detail +=
          fmt::format(": rank {}'s optimizer's step count is {}, and the reference's {}. {}",
                      entry->rank, count(*entry), count(*own_gradient_),
                      count(*entry) < count(*own_gradient_) ? "Restore its state too"
                                                            : "Take no step to create its state");
      return;
    }
  }

  /// A weight must be its master, rounded: to the nearest, if the reference's is.
  std::optional<Judgement> judge_rounding(const Entry& own) const {
    if (!has(Role::Master)) return std::nullopt;
    const Tiling master(map_.read(whole_, Role::Master, step_));
    if (master.gap() != nullptr) return std::nullopt;
    const ShardedTensor weight = map_.read(whole_, Role::Weight, step_);
    Tolerance tolerance = Tolerance::rounding(weight.dtype, DType::Float32);
    const Entry* own_master = find_own(Role::Master);
    if (own_master == nullptr ||
        (!own_master->fields.contains("span") &&
         compare(runs_.own_values(own), runs_.own_values(*own_master), tolerance).outside > 0)) {
      tolerance.rtol *= 2;
      tolerance.atol *= 2;
    }
    std::set<int> ranks;
    int64_t stale = 0;
    for (const Piece& piece : weight.pieces) {
      const int64_t outside =
          compare(piece.values, master.read(piece.origin, piece.values.shape), tolerance).outside;
      if (outside > 0) ranks.insert(piece.rank);
      stale = std::max(stale, outside);
    }
    if (ranks.empty()) return std::nullopt;
    return failure(subject_, Cause::NotUpdated,
                   fmt::format("did not reach {} of its elements, which are not their master "
                               "weights, rounded",
                               stale),
                   {ranks.begin(), ranks.end()});
  }

  std::optional<Judgement> judge_values(Role role, const Entry& own) const {
    const ShardedTensor after = within_span(map_.read(whole_, role, step_), own);
    const ShardedTensor earlier = within_span(map_.read(whole_, role, step_ - 1), own);
    const TensorView before = Tiling(earlier).read_all();
    const TensorView expected = runs_.own_values(own);
    const Comparison change = compare(before, expected, {.equal_nan = true});
    if (change.outside == 0 && !map_.changes(whole_, step_) && role != Role::Master)
      return std::nullopt;

    const DType stored = std::ranges::max(expected.dtype, after.dtype, {}, unit_roundoff);
    const double moved = static_cast<double>(std::sqrt(change.difference_squares));
    const Entries gradients = map_.entries(whole_, Role::Gradient, step_);
    Rule rule{.allowed = replay_allowance(expected, &before, stored),
              .before = before,
              .must_move = role == Role::Master || !has(Role::Master)};
    if (gradients.empty() && size_of(stored) > 2 && moved <= rule.allowed && may_have_been_merged())
      rule.must_move = rule.identical_replicas = false;
    if (!gradients.empty()) {
      rule.allowed +=
          moved * runs_.settings_rounding(whole_, step_, gradients[0]->optimizer()["numbers"]);
    }
    if (const auto inexact = runs_.inexact.find(&whole_); inexact != runs_.inexact.end()) {
      allow_for_inexact_gradient(rule, earlier, moved, inexact->second.is_negligible);
      rule.identical_replicas = runs_.is_deterministic();
    }
    Judgement judgement = judge(subject_, after, expected, rule);
    if (whole_.role == Role::Weight && runs_.doubts_update(judgement)) return std::nullopt;
    if (judgement.passed() && role == Role::Weight && rule.must_move)
      doubt_misstep(after, expected, before);
    if (judgement.passed() && (own_gradient_ != nullptr || moved > 0) && size_of(stored) > 2 &&
        rule.allowed > kNotablyBlunt * moved)
      list_small_update(judgement);
    if (judgement.passed() && judgement.measurement.error > 0)
      list_if_behind_sentinels(runs_.checker, subject_.name, after, expected, before);
    const double noise = runs_.noise_of(role, own, expected).value_or(Noise{}).distance;
    if (judgement.passed() || kNoiseMultiple * noise <= rule.allowed) return judgement;

    // An optimizer that computes in 16 bits, as Muon does, is that noisy on another layout.
    rule.allowed = kNoiseMultiple * noise;
    Judgement blunt = judge(subject_, after, expected, rule);
    if (!blunt.passed() || whole_.role != Role::Weight) return blunt;
    // An error of scale lies along the change, and noise mostly does not.
    const double slope =
        compare(difference(Tiling(after).read_all(), before), difference(expected, before)).slope();
    if (std::abs(slope - 1) * moved >
        noise * std::max(1.0, kNoiseMultiple / std::sqrt(expected.numel()))) {
      judgement.finding->cause = Cause::Scaled;
      judgement.finding->factor = slope;
      judgement.finding->detail = fmt::format("is {:.7g} times the reference", slope);
      return judgement;
    }
    if (rule.allowed > kNotablyBlunt * moved) {
      runs_.checker.unchecked("the update of " + subject_.name,
                              "the optimizer rounds so coarsely that only its scale and rough "
                              "direction were compared");
    }
    return blunt;
  }

  /// It may hide an error, unless it leaves the very same bits. A warm-up's last is its sharpest.
  void list_small_update(const Judgement& judgement) const {
    if (step_ < runs_.reference().last_step() || judgement.measurement.error == 0 ||
        runs_.inexact.contains(&whole_))
      return;
    runs_.checker.unchecked("the update of " + subject_.name,
                            "it is so small that rounding the weight hides errors of over 1% in "
                            "it; for a warm-up or a slow average, check later steps");
  }

  void doubt_misstep(const ShardedTensor& after, const TensorView& expected,
                     const TensorView& before) const {
    if (const auto misstep = find_misstep(after, expected, before)) {
      runs_.checker.inconclusive(
          fmt::format("step {}: the update of {} is {:.2g} times the reference, as far as 16 bits "
                      "show. Unless it is rounded in another way, it is wrong",
                      step_, subject_.name, misstep->factor));
    }
  }

  /// The ranks of a parallel reference may each hold a part of a tally too.
  TensorView summed_over_reference(const Entry& own) const {
    ShardedTensor parts = ShardedTensor::of(runs_.own_values(own));
    for (const Entry* other : runs_.reference().all(Role::Buffer, step_)) {
      const WholeTensor* whole = map_.find(other->rank, other->name);
      if (other->name == own.name && whole != nullptr && whole->shape() == parts.shape &&
          std::ranges::equal(whole->locations, whole_.locations, {}, &Location::local,
                             &Location::local))
        parts.pieces.push_back({other->rank, Shape(parts.shape.size()), runs_.own_values(*other)});
    }
    return Tiling(sum_of_replicas(parts)).read_all();
  }

  std::optional<Judgement> judge_other_forms(const Entry& own) const {
    const TensorView expected = summed_over_reference(own);
    const BufferHistory history = runs_.guide.history(whole_, step_);
    const double noise =
        runs_.noise_of(whole_.role, own, runs_.own_values(own)).value_or(Noise{}).distance;
    const double allowed = std::max(
        replay_allowance(expected, nullptr, history.states.back().dtype), kNoiseMultiple * noise);
    return judge_restated(runs_.checker, subject_, history, expected, allowed);
  }

  /// Whether it takes no gradient, and may instead trail what does: a weight, a buffer of a model
  /// that never runs, or one that starts as the copy of a weight.
  bool may_be_moving_average() const {
    if (whole_.role == Role::Weight) return own_gradient_ == nullptr;
    const auto is_its_model = [&](const Entry* fact) {
      return fact->fields.at("model") == whole_.start->fields.at("model");
    };
    return std::ranges::none_of(runs_.guide.probe.facts("called"), is_its_model) ||
           starts_as_a_copy();
  }

  bool starts_as_a_copy() const {
    return std::ranges::any_of(map_.tensors, [&](const WholeTensor& other) {
      return other.role == Role::Weight && other.name() != whole_.name() &&
             other.start->tensor().digest == whole_.start->tensor().digest;
    });
  }

  /// Some ranks may merge an adapter into a frozen weight to evaluate, and take it out again.
  bool may_have_been_merged() const {
    return whole_.role == Role::Weight && own_gradient_ == nullptr &&
           !runs_.candidate().facts("merged").empty() && !starts_as_a_copy();
  }

  /// What the change is of the reference's. A finding gives none for a single number.
  std::optional<double> factor_in(const Finding& finding, const Entry& own) const {
    if (finding.cause != Cause::Unknown || element_count(whole_.shape()) > 1) return finding.factor;
    const auto at = [&](int step) { return *runs_.guide.joined(whole_, whole_.role, step); };
    const TensorView before = at(step_ - 1);
    return compare(difference(at(step_), before), difference(runs_.own_values(own), before))
        .slope();
  }

  /// A rate that is not in an optimizer cannot be followed.
  bool may_depend_on_the_batch(const Finding& finding, const Entry& own) const {
    if (!runs_.guide.has_other_global_batch()) return false;
    const double factor = factor_in(finding, own).value_or(NAN);
    if (own_gradient_ != nullptr && own_gradient_->is_by_hand() &&
        runs_.guide.may_scale_by(factor)) {
      runs_.checker.inconclusive(
          fmt::format("the updates by hand are {:.3g} times the reference's, as with a rate that "
                      "depends on the world size. Give both runs the same rate",
                      factor));
      return true;
    }
    if (whole_.role == Role::Weight && own_gradient_ == nullptr && starts_as_a_copy() &&
        finding.cause != Cause::ReplicasDiffer &&
        compare(*runs_.guide.joined(whole_, whole_.role, step_ - 1), runs_.own_values(own))
                .outside == 0) {
      runs_.checker.inconclusive(fmt::format(
          "the run updates its copy {} in step {}, and the reference does not, as with a period "
          "that is counted in examples. Give the reference the global batch size with --reference",
          subject_.name, step_));
      return true;
    }
    // For n times the rows, a decay of d^n moves an average between 1 and n times as far.
    const double n = std::max(runs_.guide.data.replica_ratio, 1 / runs_.guide.data.replica_ratio);
    const double rounding = std::abs(factor - 1) * finding.allowed / finding.error;
    const bool fits = factor - rounding <= n && factor + rounding >= 1 / n;
    if (!fits || !may_be_moving_average()) return false;
    runs_.checker.inconclusive(
        fmt::format("an average moves {:.3g} times as far as the reference's, as with a decay that "
                    "depends on the world size. Give the reference the global batch size with "
                    "--reference",
                    factor));
    return true;
  }

  /// A buffer depends on the data, and on how many passes it came in.
  bool is_excused(const Finding& finding) const {
    const bool must_agree =
        finding.cause == Cause::ReplicasDiffer && !runs_.accepts("batch_statistics");
    if (whole_.role == Role::Buffer && !must_agree && has_read_ahead()) {
      runs_.checker.unchecked(fmt::format("{} after step {}", subject_.name, step_),
                              "it has taken in the next batch, which was not followed");
      return true;
    }
    if (whole_.role != Role::Buffer || must_agree ||
        (!runs_.has_other_passes && runs_.guide.has_as_many_passes(step_) && !has_drawn_freely()))
      return false;
    runs_.checker.unchecked(subject_.name, "it differs, but the runs fed it other passes");
    return true;
  }

  /// A buffer that began with the first followed batch in it takes in each before its pass. So may
  /// any, where a teacher's pass comes first.
  bool has_read_ahead() const {
    const Entry* start =
        runs_.reference().find(Role::Buffer, whole_.start->step, whole_.rank(), whole_.name());
    return step_ == runs_.reference().last_step() && !runs_.guide.data.replacements.empty() &&
           ((start != nullptr && start->tensor().digest != whole_.start->tensor().digest) ||
            !runs_.reference().facts("evaluates_first").empty());
  }

  /// Whether a rank replaced its weights as it ended, or changed some as the reference did, and
  /// after no earlier step.
  bool may_be_exported() const {
    const auto only_at_exit = [&](const RunLog& run, const char* name) {
      const Entries facts = run.facts(name);
      const auto is_last = [&](const Entry* it) {
        return it->step == step_ && it->is("is_at_exit");
      };
      return !facts.empty() && std::ranges::all_of(facts, is_last) ? facts[0] : nullptr;
    };
    const Entry* fact = only_at_exit(runs_.candidate(), "replaced");
    if (fact == nullptr && step_ > runs_.candidate().first_step() &&
        only_at_exit(runs_.reference(), "touched") != nullptr)
      fact = only_at_exit(runs_.candidate(), "touched");
    if (fact != nullptr) runs_.checker.inconclusive(replaced_at_exit(fact->rank, step_));
    return fact != nullptr;
  }

  /// Whether its model drew in a pass without gradients, where draws are not followed.
  bool has_drawn_freely() const {
    return std::ranges::any_of(runs_.reference().facts("sampled"), [&](const Entry* fact) {
      // One that comes before a step's first pass is logged with the step before.
      return (fact->step == step_ || fact->step == step_ - 1) &&
             fact->fields.at("model") == whole_.start->fields.at("model");
    });
  }

  static constexpr double kNotablyBlunt = 0.01;

  RunComparison& runs_;
  const StateMap& map_;
  const WholeTensor& whole_;
  int step_;
  Subject subject_;
  const Entry* own_gradient_;
};

}  // namespace

void judge_updates(RunComparison& runs, int step) {
  for (const WholeTensor& whole : runs.guide.map.tensors) {
    if (runs.is_compared(whole) && !whole.is_per_rank) UpdateJudge(runs, whole, step).run();
  }
}

}  // namespace rankwise::check
