#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "checker/check/comparison.h"
#include "common/numeric/convert.h"
#include "common/weights/names.h"
#include "common/weights/torch_types.h"

// Optimizer state is compared by its sketches. The reference has sketched, beside each of its own
// slots, the part of it that lies in each of the candidate's tensors.
namespace rankwise::check {
namespace {

/// What the reference makes of one slot on one rank, from all its weights that lie there.
struct Expected {
  const WholeTensor* whole = nullptr;
  std::vector<double> sums;
  std::vector<double> wider_sums;
  /// The parts that have been added, since ranks of the reference may hold the same.
  std::set<std::string> parts;
};

void add_to(std::vector<double>& sums, const TensorView& sketch) {
  sums.resize(sketch.numel());
  std::ranges::transform(sums, to_doubles(sketch), sums.begin(), std::plus());
}

TensorView view_of(std::vector<double> values) {
  const Shape shape = {std::ssize(values)};
  return view_of_doubles(std::move(values), shape);
}

std::string key_of(const Location& location) {
  std::string key;
  for (const Box& box : location.boxes) key += fmt::format("{}{}", box.local_origin, box.shape);
  return key;
}

class StateJudge {
 public:
  StateJudge(RunComparison& runs, int step) : runs_(runs), map_(runs.guide.map), step_(step) {}

  void run() {
    for (const Entry* own : runs_.reference().all(Role::Sketch, step_)) take(*own);
    std::map<std::string, Judgement> worst;
    std::vector<std::string> order;
    for (const Entry* theirs : runs_.candidate().all(Role::Sketch, step_)) {
      auto judgement = judge_slot(*theirs);
      if (!judgement) continue;
      const auto [known, is_new] = worst.try_emplace(judgement->measurement.name, *judgement);
      if (is_new) order.push_back(known->first);
      if (is_new || judgement->passed()) continue;
      if (known->second.passed()) {
        known->second = std::move(*judgement);
      } else if (known->second.finding->ranks.back() != theirs->rank) {
        known->second.finding->ranks.push_back(theirs->rank);
      }
    }
    for (const std::string& name : order) {
      if (!runs_.doubts_update(worst.at(name))) runs_.checker.add(std::move(worst.at(name)));
    }
  }

 private:
  /// Of the step that uses this state, or that made it. Null unless both runs use one algorithm.
  const Entry* shared_optimizer(const WholeTensor& whole) const {
    const int step = std::max(step_, 1);
    const Entry* own = runs_.reference().find(Role::Gradient, step, whole.rank(), whole.name());
    const auto is_alike = [&](const Entry* theirs) {
      return theirs->optimizer()["algorithm"] == own->optimizer()["algorithm"];
    };
    const Entries theirs = map_.entries(whole, Role::Gradient, step);
    if (own == nullptr || !runs_.is_compared(whole) || theirs.empty()) return nullptr;
    // Under a wrapper that shards the state, only a weight's owner shows the optimizer inside.
    if (const auto alike = std::ranges::find_if(theirs, is_alike); alike != theirs.end())
      return *alike;
    runs_.checker.unchecked("the optimizer's state",
                            "the runs' optimizers are of different classes");
    return nullptr;
  }

  Subject subject(const WholeTensor& whole, const Entry& slot) const {
    return {step_, Kind::State,
            without_wrappers(whole.name()) + "." + slot.fields.at("slot").get<std::string>()};
  }

  void take(const Entry& own) {
    const WholeTensor* whole = map_.find(own.rank, own.fields.at("weight"));
    if (whole == nullptr || shared_optimizer(*whole) == nullptr) return;
    const RunLog& calibration = runs_.references.calibration;
    const Entry* wider = calibration.find(Role::Sketch, step_, own.rank, own.name);
    if (wider != nullptr && wider->tensors.size() != own.tensors.size()) wider = nullptr;
    const std::string slot = own.fields.at("slot");
    if (own.is("is_summary")) return take_summary(*whole, own, wider);
    size_t index = 0;
    for (const auto& [location, theirs] : map_.slots(*whole, step_, slot)) {
      if (own.tensors.size() == 1) break;
      Expected& expected = expected_[theirs];
      expected.whole = whole;
      ++index;
      const auto span = own.fields.value("span", nlohmann::json());
      if (!expected.parts.insert(key_of(*location) + span.dump()).second) continue;
      add_to(expected.sums, runs_.reference().values(own.tensors.at(index)));
      add_to(expected.wider_sums, wider == nullptr ? runs_.reference().values(own.tensors[index])
                                                   : calibration.values(wider->tensors[index]));
    }
    const bool is_lost = map_.entries(*whole, Role::Sketch, step_, slot).empty() &&
                         norm_of(runs_.reference().values(own)) > 0;
    if (!is_lost || runs_.is_repeat(Role::Sketch, own)) return;
    Judgement judgement = failure(subject(*whole, own), Cause::Missing,
                                  "is in the reference, but on no rank. Keep or restore it");
    judgement.finding->mistake = "optimizer_state";
    runs_.checker.add(std::move(judgement));
  }

  /// A slot of another shape than its weight, as Adafactor's, has a counterpart only where that is
  /// whole.
  void take_summary(const WholeTensor& whole, const Entry& own, const Entry* wider) {
    const std::string slot = own.fields.at("slot");
    const Entries slots = map_.entries(whole, Role::Sketch, step_, slot);
    const bool is_whole =
        !whole.start->shard() && std::ranges::all_of(whole.locations, [&](const Location& it) {
          return it.local->tensor().shape == whole.shape() && it.boxes.size() == 1;
        });
    const auto is_alike = [&](const Entry* theirs) { return theirs->shape() == own.shape(); };
    if (!is_whole || slots.empty() || !std::ranges::all_of(slots, is_alike))
      return runs_.checker.unchecked("the optimizer's " + slot,
                                     "it sums up a weight that is split");
    const TensorView sums = runs_.reference().values(own);
    const TensorView wider_sums =
        wider == nullptr ? sums : runs_.references.calibration.values(*wider);
    for (const Entry* theirs : slots)
      expected_[theirs] = {
          &whole, to_doubles(sums), to_doubles(wider_sums), {key_of(whole.locations[0])}};
  }

  /// Whether the reference has sketched all that the candidate's tensor holds.
  bool is_complete(const Entry& theirs, const Expected& expected) const {
    std::set<std::string> parts;
    for (const auto& [whole, location] : holders_of(theirs)) parts.insert(key_of(*location));
    return expected.parts.size() >= parts.size();
  }

  std::vector<std::pair<const WholeTensor*, const Location*>> holders_of(const Entry& slot) const {
    if (holders_.empty()) {
      for (const WholeTensor& whole : map_.tensors) {
        for (const Location& location : whole.locations)
          holders_[{location.local->rank, location.local->name}].emplace_back(&whole, &location);
      }
    }
    return holders_[{slot.rank, slot.fields.at("weight")}];
  }

  std::optional<Judgement> judge_slot(const Entry& theirs) const {
    const TensorView values = runs_.candidate().values(theirs);
    const auto found = expected_.find(&theirs);
    if (found == expected_.end()) {
      list_if_idle(theirs);
      return judge_extra(theirs, values);
    }
    const Expected& expected = found->second;
    const auto inexact = runs_.inexact.find(expected.whole);
    const bool is_inexact = inexact != runs_.inexact.end();
    if (!is_complete(theirs, expected) || (is_inexact && inexact->second.is_negligible))
      return std::nullopt;
    const TensorView sums = view_of(expected.sums);
    const DType dtype = torch_type_named(theirs.fields.at("dtype").get<std::string>())->dtype;
    const auto& numbers = shared_optimizer(*expected.whole)->optimizer()["numbers"];
    const double relative = runs_.settings_rounding(*expected.whole, std::max(step_, 1), numbers) +
                            (is_inexact ? inexact_update(dtype) : 0);
    const double noise =
        compare(view_of(expected.wider_sums), sums, {.equal_nan = true}).distance();
    const double allowed = std::max(replay_allowance(sums, nullptr, dtype),
                                    std::isfinite(noise) ? kNoiseMultiple * noise : 0) +
                           relative * norm_of(sums);
    const bool is_own = runs_.guide.has_own_momentum(*expected.whole, std::max(step_, 1));
    ShardedTensor actual = ShardedTensor::of(is_own ? mean_like(*expected.whole, theirs) : values);
    actual.pieces[0].rank = theirs.rank;
    if (compare(actual.pieces[0].values, sums).distance() > allowed) {
      const auto joined = joined_slices(*expected.whole, theirs);
      if (joined && compare(*joined, sums).distance() <= allowed)
        actual = ShardedTensor::of(*joined);
    }
    Judgement judgement =
        judge(subject(*expected.whole, theirs), actual, sums, {.allowed = allowed});
    judgement.error_map.reset();
    if (judgement.finding && step_ == 0) judgement.finding->mistake = "optimizer_state";
    return judgement;
  }

  /// Of that slot on all ranks.
  TensorView mean_like(const WholeTensor& whole, const Entry& slot) const {
    const auto slots = map_.slots(whole, step_, slot.fields.at("slot"));
    std::vector<double> sums;
    for (const auto& [location, entry] : slots) add_to(sums, runs_.candidate().values(*entry));
    return scaled(view_of(std::move(sums)), 1.0 / static_cast<double>(slots.size()));
  }

  /// The sum of that slot, if all ranks have used theirs: each may fill a slice, and leave zeros.
  std::optional<TensorView> joined_slices(const WholeTensor& whole, const Entry& slot) const {
    const auto slots = map_.slots(whole, step_, slot.fields.at("slot"));
    const auto is_used = [&](const auto& it) {
      return it.second->shape() == slot.shape() &&
             norm_of(runs_.candidate().values(*it.second)) > 0 &&
             (it.second == &slot || it.second->tensor().digest != slot.tensor().digest);
    };
    if (slots.size() < 2 || !std::ranges::all_of(slots, is_used)) return std::nullopt;
    return scaled(mean_like(whole, slot), static_cast<double>(slots.size()));
  }

  void list_if_idle(const Entry& theirs) const {
    for (const auto& [whole, location] : holders_of(theirs)) {
      if (!location->has_idle_state) continue;
      runs_.checker.unchecked(fmt::format("idle optimizer state on rank {}", theirs.rank),
                              fmt::format("only other ranks step with theirs, as for {}",
                                          subject(*whole, theirs).name));
    }
  }

  /// A slot that no rank of the reference has.
  std::optional<Judgement> judge_extra(const Entry& theirs, const TensorView& values) const {
    const auto holders = holders_of(theirs);
    const auto lacks_it = [&](const auto& holder) {
      const WholeTensor& whole = *holder.first;
      const std::string name = whole.name() + " " + theirs.fields.at("slot").get<std::string>();
      return runs_.reference().find(Role::Sketch, step_, whole.rank(), name) == nullptr;
    };
    // A factored slot, as Adafactor's, has the shape of a weight of which a rank holds one row.
    if (holders.empty() || shared_optimizer(*holders[0].first) == nullptr || norm_of(values) == 0 ||
        theirs.shape() != holders[0].first->shape() || !std::ranges::all_of(holders, lacks_it))
      return std::nullopt;
    return failure(subject(*holders[0].first, theirs), Cause::Unknown,
                   "is set, where the reference has none", {theirs.rank});
  }

  RunComparison& runs_;
  const StateMap& map_;
  int step_;
  std::map<const Entry*, Expected> expected_;
  mutable std::map<std::pair<int, std::string>,
                   std::vector<std::pair<const WholeTensor*, const Location*>>>
      holders_;
};

}  // namespace

void judge_optimizer_state(RunComparison& runs, int step) { StateJudge(runs, step).run(); }

}  // namespace rankwise::check
