#include "checker/diff/recording/update_values.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "checker/diff/recording/carried.h"
#include "checker/diff/recording/update_settings.h"
#include "checker/judge/coarse_update.h"
#include "checker/judge/subject.h"
#include "checker/judge/tiling.h"
#include "common/numeric/convert.h"

namespace rankwise::recording {
namespace {

/// So many allowances, or so many elements that all round the same way, are no chance.
constexpr int kBeyondDoubt = 16;

/// What the optimizer alone makes of one slot.
struct Expected {
  TensorView values;
  Rule rule;
};

double distance(const ShardedTensor& a, const ShardedTensor& b) {
  return compare(Tiling(a), Tiling(b)).distance();
}

class ValuesJudge {
 public:
  ValuesJudge(const Pairing& pairing, const Entry& entry, const Update& ours, const Update& theirs)
      : pairing_(pairing), entry_(entry), ours_(ours), theirs_(theirs) {}

  UpdateOutcome run() const {
    const auto is_known = [](const Update& u) { return !u.settings || is_replayable(*u.settings); };
    const bool lacks_state = !is_known(ours_) && ours_.before.size() < theirs_.before.size();
    if (!is_known(theirs_) || lacks_state) {
      pairing_.checker.note(fmt::format(
          "the updates of {} were not checked by replay, but only roughly against the reference's",
          (lacks_state ? ours_ : theirs_).settings->algorithm));
      return roughly();
    }
    const Slots<Expected> expected = expect(ours_);
    Judgements own = against(expected, ours_);
    if (!is_known(ours_) && keeps_other_state(own)) return roughly();
    const Slots<Expected> plain = expect(theirs_);
    const Judgements of_reference = against(plain, theirs_);
    if (root_of(of_reference) == nullptr) {
      UpdateOutcome outcome = with_state(std::move(own), plain);
      if (root_of(outcome.judgements) != nullptr || !outcome.doubt.empty()) return outcome;
      return coarsely(expected.at(""), plain.at("")).value_or(std::move(outcome));
    }

    // The program does more to its weights than the optimizer does, such as clamp them.
    pairing_.checker.note(
        "updates were not checked by replay where the reference's own are not those of SGD, Adam "
        "or AdamW alone, but only roughly against the reference's");
    if (root_of(own) == nullptr) {
      if (auto outcome = omission(plain)) return std::move(*outcome);
    }
    UpdateOutcome outcome = roughly();
    for (Judgement& judgement : own) {
      const Measurement& state = judgement.measurement;
      const bool replay_holds = std::ranges::any_of(of_reference, [&](const Judgement& other) {
        return other.passed() && other.measurement.name == state.name;
      });
      if (state.kind == Kind::State && replay_holds) {
        outcome.judgements.push_back(std::move(judgement));
      }
    }
    return outcome;
  }

 private:
  Subject subject(const std::string& slot = "") const {
    if (slot.empty()) return {entry_.step, Kind::Update, entry_.name};
    return {entry_.step, Kind::State, child_of(entry_.name, slot)};
  }

  /// An optimizer of another class may keep a multiple under the same name, as of the rate.
  bool keeps_other_state(const Judgements& replayed) const {
    std::set<std::string>& known = pairing_.allowances.with_other_state;
    const Finding* root = root_of(replayed);
    if (root == nullptr || root->kind != Kind::State || root->cause != Cause::Scaled)
      return known.contains(entry_.name);
    if (known.empty()) {
      pairing_.checker.inconclusive(fmt::format(
          "step {}: {} {}, but the ranks' {} may mean another thing by that name. Record the "
          "reference with the same optimizer",
          entry_.step, subject_of(*root), root->detail, ours_.settings->algorithm));
    }
    known.insert(entry_.name);
    return true;
  }

  /// Of a weight in the reference's dtype, the state must be kept as precisely as there.
  DType due_dtype(const Update& update, const std::string& slot) const {
    const DType own = update.after.at(slot).dtype;
    if (!theirs_.after.contains(slot) || update.after.at("").dtype != theirs_.after.at("").dtype)
      return own;
    return std::ranges::min(own, theirs_.after.at(slot).dtype, {}, unit_roundoff);
  }

  /// The reference's optimizer, replayed on `update`'s run. Without one, the weight stays put.
  Slots<Expected> expect(const Update& update) const {
    const Slots<Replayed> replayed =
        update.due ? replay(*update.due, update.before, update.gradient)
                   : Slots<Replayed>{{"", {Tiling(update.before.at("")).read_all()}}};
    Slots<Expected> expected;
    for (const auto& [slot, result] : replayed) {
      const auto after = update.after.find(slot);
      if (after == update.after.end()) continue;
      Rule rule{.degrees = pairing_.allowances.degrees()};
      if (update.before.contains(slot)) rule.before = Tiling(update.before.at(slot)).read_all();
      if (theirs_.settings != nullptr) {
        const TensorView* before = rule.before ? &*rule.before : nullptr;
        rule.allowed =
            result.slack + replay_allowance(result.values, before, due_dtype(update, slot));
        const double moved =
            before == nullptr ? norm_of(result.values) : compare(*before, result.values).distance();
        if (update.settings != nullptr && std::isfinite(moved))
          rule.allowed += moved * settings_rounding(update.settings->numbers);
        rule.must_move =
            slot.empty() && &update == &ours_ && moved_elements(theirs_) > 0 && !is_noise();
        if (&update == &ours_ && pairing_.allowances.inexact.contains(entry_.name)) {
          const ShardedTensor none{.dtype = after->second.dtype};
          allow_for_inexact_gradient(rule, before == nullptr ? none : update.before.at(slot), moved,
                                     is_noise());
        }
      } else if (update.settings == nullptr && rule.before && size_of(after->second.dtype) > 2 &&
                 !starts_as_a_copy()) {
        // An adapter may be merged into a frozen weight for an evaluation, and taken out again.
        // An average's whole update may be as small, and so may any in 16 bits.
        rule.allowed = replay_allowance(result.values, &*rule.before, after->second.dtype);
        rule.identical_replicas = false;
      }
      expected[slot] = {result.values, std::move(rule)};
    }
    return expected;
  }

  Judgements against(const Slots<Expected>& expected, const Update& update) const {
    Judgements judgements;
    for (const auto& [slot, one] : expected) {
      judgements.push_back(judge(subject(slot), update.after.at(slot), one.values, one.rule));
    }
    return judgements;
  }

  /// A replay starts from the state that its run has, so it passes a run that has dropped it.
  UpdateOutcome with_state(Judgements own, const Slots<Expected>& plain) const {
    const std::string settings = differences(ours_.settings, ours_.due ? &*ours_.due : nullptr);
    if (auto& finding = own.front().finding) {
      finding->detail += settings;
      if (!settings.empty() && ours_.settings && theirs_.settings) finding->mistake = "setting";
    }
    const bool are_alike =
        ours_.settings && theirs_.settings && is_replayable(*ours_.settings) && settings.empty();
    // Where the settings cannot be compared, only the values show a wrong one.
    if (!are_alike && theirs_.settings != nullptr) {
      list_if_blunt(pairing_, "the update of " + pairing_.reference.bare(entry_.name), own.front(),
                    Tiling(theirs_.before.at("")).read_all(), pairing_.reference.values(entry_));
    }
    if (root_of(own) != nullptr || !are_alike) return {std::move(own)};
    for (const auto& [slot, expected] : plain) {
      if (ours_.after.contains(slot)) continue;
      own.push_back(failure(subject(slot), Cause::Missing, "is in the reference, but on no rank"));
    }
    const bool keeps_more = ours_.after.size() > theirs_.after.size();
    return {std::move(own), keeps_more ? "leaves optimizer state that the reference lacks" : ""};
  }

  /// Nothing unless a 16-bit weight is within its rounding of the replay, and yet took another
  /// step.
  std::optional<UpdateOutcome> coarsely(const Expected& ours, const Expected& theirs) const {
    if (theirs_.settings == nullptr || pairing_.allowances.inexact.contains(entry_.name))
      return std::nullopt;
    const auto misstep = find_misstep(ours_.after.at(""), ours.values, *ours.rule.before);
    if (!misstep) return std::nullopt;
    if (find_misstep(theirs_.after.at(""), theirs.values, *theirs.rule.before)) {
      pairing_.checker.unchecked("the update of " + pairing_.reference.bare(entry_.name),
                                 "it is within the weight's rounding, which is not to the nearest");
      return std::nullopt;
    }
    const std::string detail =
        fmt::format("is {:.2g} times the reference, as far as 16 bits show", misstep->factor);
    if (misstep->may_round_otherwise)
      return UpdateOutcome{.doubt = detail + ". Unless it is rounded in another way, it is wrong"};
    Judgement judgement = failure(subject(), Cause::Scaled, detail, holders_of(ours_.after.at("")));
    judgement.finding->factor = misstep->factor;
    return UpdateOutcome{{std::move(judgement)}};
  }

  /// For a candidate that did only what the optimizer does. Nothing if the reference did so little
  /// more that it may be rounding.
  std::optional<UpdateOutcome> omission(const Slots<Expected>& plain) const {
    for (const auto& [slot, expected] : plain) {
      const auto own = ours_.after.find(slot);
      if (own == ours_.after.end()) continue;
      const ShardedTensor& reference = theirs_.after.at(slot);
      const ShardedTensor replayed = ShardedTensor::of(expected.values);
      Rule rule = expected.rule;
      rule.allowed =
          std::max(rule.allowed, replay_allowance(expected.values, nullptr, reference.dtype) / 4);
      if (distance(reference, replayed) <= kBeyondDoubt * rule.allowed) continue;
      if (reference.dtype == DType::Float16) {
        return UpdateOutcome{
            .doubt = "differs, as it may where an optimizer's fp16 state underflows in one run"};
      }
      if (4 * distance(own->second, replayed) >= distance(own->second, reference)) {
        return UpdateOutcome{.doubt = "seems to lack a change that the reference makes by hand"};
      }
      Judgement judgement = judge(subject(slot), own->second, Tiling(reference).read_all(), rule);
      if (judgement.finding) {
        judgement.finding->detail += "; only the reference changes it outside the optimizer";
      }
      return UpdateOutcome{{std::move(judgement)}};
    }
    return std::nullopt;
  }

  /// Rounding points anywhere. So a difference that lies along the weight itself, as that of
  /// another decay does, shows far below the rough allowance.
  std::optional<Judgement> other_decay(const TensorView& before, double allowed) const {
    constexpr double kMostAside = 0.3;
    const TensorView own =
        difference(pairing_.reference.values(entry_), Tiling(theirs_.before.at("")).read_all());
    const TensorView change = difference(Tiling(ours_.after.at("")).read_all(), before);
    const TensorView excess = difference(change, own);
    const double share = compare(excess, before).slope();
    if (before.numel() < kBeyondDoubt || !(norm_of(excess) > allowed) ||
        !(compare(excess, scaled(before, share)).distance() < kMostAside * norm_of(excess)))
      return std::nullopt;
    Judgement judgement =
        failure(subject(), Cause::Unknown,
                fmt::format("differs by {:.2g} times the weight itself, as with {} weight decay",
                            share, share > 0 ? "less" : "more"),
                holders_of(ours_.after.at("")));
    judgement.finding->error = judgement.measurement.error = norm_of(excess) / norm_of(before);
    judgement.finding->allowed = judgement.measurement.allowed = allowed / norm_of(before);
    return judgement;
  }

  /// The update must happen, alike on every replica, and near the reference's.
  UpdateOutcome roughly() const {
    const Allowances& allowances = pairing_.allowances;
    const TensorView reference = pairing_.reference.values(entry_);
    const TensorView before = Tiling(ours_.before.at("")).read_all();
    const double change = compare(before, reference).distance();
    const double rounding = replay_allowance(reference, &before, entry_.dtype);
    const double noise = allowances.noise(entry_).distance;
    // A weight without a gradient may be a running mean of one that rounding alone moves.
    const bool is_noise =
        gradient() ? this->is_noise() : pairing_.twin && 4 * (noise - rounding) > change;
    if (!is_noise && moved_elements(theirs_) >= kBeyondDoubt &&
        compare(Tiling(ours_.after.at("")), Tiling(ours_.before.at(""))).outside == 0) {
      return {{failure(subject(), Cause::NotUpdated,
                       "did not happen, though the reference's weight moves")}};
    }
    const double allowed = is_noise ? kRoughMultiple * (change + noise)
                                    : std::min(kRoughMultiple * noise, change / 3) + rounding;
    const Rule rule{.allowed = allowed,
                    .identical_replicas = !allowances.inexact.contains(entry_.name),
                    .before = before,
                    .degrees = allowances.degrees()};
    Judgement judgement = judge(subject(), ours_.after.at(""), reference, rule);
    if (!judgement.passed() && !this->is_noise()) {
      if (auto rest = judge_beside_rounding(reference, rule)) judgement = std::move(*rest);
    }
    const double clear = kClearMultiple * noise + rounding;
    if (judgement.passed() && !is_noise) {
      if (auto decay = other_decay(before, clear)) return {{std::move(*decay)}};
    }
    list_if_blunt(pairing_, "the update of " + pairing_.reference.bare(entry_.name), judgement,
                  Tiling(theirs_.before.at("")).read_all(), reference);
    const double error = judgement.measurement.error * norm_of(reference);
    if (judgement.passed() && !is_noise && error > clear) {
      pairing_.checker.unchecked(
          "the update of " + pairing_.reference.bare(entry_.name),
          "it is not replayed, and is off by more than its noise, as where "
          "an optimizer takes a norm over one shard; rankwise check is sharper");
    }
    if (!judgement.passed() && this->is_noise() &&
        judgement.finding->cause != Cause::ReplicasDiffer) {
      pairing_.checker.unchecked("the update of " + pairing_.reference.bare(entry_.name),
                                 "its gradient is zero but for rounding");
      return {};
    }
    // Steps of one size, as Lion's, leave so few distinct values that they may look permuted.
    const auto has_cause = [](Cause it) { return it != Cause::Unknown && it != Cause::Permuted; };
    if (judgement.passed() || has_cause(judgement.finding->cause) ||
        is_off_throughout(reference, std::max(kRoughMultiple * noise, change / 3) + rounding)) {
      return {{std::move(judgement)}};
    }
    return {.doubt = fmt::format(
                "could not be replayed, and is {:.1e} from the reference's, where rounding "
                "usually stays under {:.1e}{}",
                judgement.finding->error, judgement.finding->allowed,
                pairing_.twin ? "" : "; --calibrate may tell")};
  }

  /// Part of a gradient may be all rounding, as the key's third of a fused bias is, and Lion makes
  /// whole steps of that. Nothing unless the other elements pass.
  std::optional<Judgement> judge_beside_rounding(const TensorView& reference,
                                                 const Rule& rule) const {
    const Run* twin = pairing_.twin;
    const Entry* wide = twin ? twin->find(Role::Gradient, entry_.step, 0, entry_.name) : nullptr;
    if (wide == nullptr || gradient() == nullptr || wide->shape != reference.shape)
      return std::nullopt;
    const std::vector<double> exact = to_doubles(twin->values(*wide));
    const double typical = norm_of(twin->values(*wide)) / std::sqrt(reference.numel());
    const std::vector<double> rounded = to_doubles(pairing_.reference.values(*gradient()));
    const std::vector<double> ours = to_doubles(Tiling(ours_.after.at("")).read_all());
    std::vector<double> expected = to_doubles(reference);
    for (size_t i = 0; i < expected.size(); ++i) {
      const bool is_zero_on_paper = std::abs(exact[i]) < unit_roundoff(DType::Float32) * typical;
      if (is_zero_on_paper && (exact[i] != 0 || rounded[i] != 0)) expected[i] = ours[i];
    }
    Judgement judgement = judge(subject(), ours_.after.at(""),
                                view_of_doubles(std::move(expected), reference.shape), rule);
    if (!judgement.passed()) return std::nullopt;
    pairing_.checker.unchecked("part of the update of " + pairing_.reference.bare(entry_.name),
                               "its gradient there is zero but for rounding");
    pairing_.allowances.parted_by_rounding.insert(entry_.name);
    return judgement;
  }

  /// An optimizer may magnify rounding into a whole step, but not in most elements at once.
  bool is_off_throughout(const TensorView& reference, double limit) const {
    const auto count = static_cast<double>(reference.numel());
    const Comparison comparison = compare(Tiling(ours_.after.at("")).read_all(), reference,
                                          {.atol = limit / std::sqrt(count)});
    return comparison.outside >= std::max<double>(kBeyondDoubt, count / 2);
  }

  /// In bf16 a whole update may lie within the rounding, but it still tips some elements.
  static int64_t moved_elements(const Update& update) {
    return compare(Tiling(update.after.at("")), Tiling(update.before.at(""))).outside;
  }

  bool starts_as_a_copy() const {
    const Entry* start = pairing_.reference.find(Role::Weight, 0, 0, entry_.name);
    return std::ranges::count(pairing_.reference.all(Role::Weight, 0), start->checksum,
                              &Entry::checksum) > 1;
  }

  const Entry* gradient() const {
    return pairing_.reference.find(Role::Gradient, entry_.step, 0, entry_.name);
  }

  bool is_noise() const {
    return gradient() != nullptr && pairing_.allowances.is_noise(*gradient());
  }

  const Pairing& pairing_;
  const Entry& entry_;
  const Update& ours_;
  const Update& theirs_;
};

}  // namespace

UpdateOutcome judge_values(const Pairing& pairing, const Entry& entry, const Update& ours,
                           const Update& theirs) {
  return ValuesJudge(pairing, entry, ours, theirs).run();
}

}  // namespace rankwise::recording
