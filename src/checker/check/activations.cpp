#include "checker/check/activations.h"

#include <algorithm>

#include "checker/check/data_ranks.h"
#include "common/sharding/region.h"

namespace rankwise::check {
namespace {

/// Only a clear difference is worth naming: the gradients have already decided the verdict.
constexpr double kOutputMultiple = 32;

/// The candidate's output that `own` is a row of. Null for one that its ranks hold in a form of
/// their own, such as shards or partial sums.
const Entry* counterpart(const RunLog& run, const std::vector<DataRank>& shares, const Entry& own) {
  const int fed = own.fields.at("row_of");
  const auto input = [&](int rank) {
    const Entry* first = run.find(Role::Input, own.step, first_stage_of(run, own.step, rank), "0");
    return first == nullptr ? std::string() : first->tensor().digest;
  };
  const auto share = std::ranges::find_if(
      shares, [&](const DataRank& it) { return std::ranges::count(it.ranks, fed) > 0; });
  const Entry* found = nullptr;
  for (const int rank : share->ranks) {
    const Entry* theirs = run.find(Role::Activation, own.step, rank, own.fields.at("output"));
    if (theirs == nullptr || input(rank) != input(fed)) continue;
    if (found != nullptr && found->tensor().digest != theirs->tensor().digest) return nullptr;
    if (found == nullptr) found = theirs;
  }
  if (found == nullptr) return nullptr;
  // Only the length of the sequence may differ, by padding or by context parallelism.
  Shape shape = found->tensor().shape;
  const Shape& expected = own.tensor().shape;
  if (shape.size() > 2 && shape.size() == expected.size()) shape[1] = expected[1];
  return shape == expected ? found : nullptr;
}

std::optional<Judgement> judge_output(const RunComparison& runs, const Entry& own,
                                      const Entry& theirs) {
  const RunLog& calibration = runs.references.calibration;
  const Entry* wide = calibration.find(Role::Activation, own.step, own.rank, own.name);
  if (wide == nullptr || wide->tensor().shape != own.tensor().shape) return std::nullopt;
  const Shape extent = common_extent(theirs.tensor().shape, own.tensor().shape);
  const Shape origin(extent.size());
  const TensorView expected = runs.reference().values(own).box(origin, extent);
  const Noise noise =
      measure_noise(expected, calibration.values(*wide).box(origin, extent), runs.precision);
  ShardedTensor actual = ShardedTensor::of(runs.candidate().values(theirs).box(origin, extent));
  actual.pieces[0].rank = theirs.rank;
  const std::string module = own.fields.at("module");
  return judge({own.step, Kind::Activation, module.empty() ? "the model" : module}, actual,
               expected, {.allowed = kOutputMultiple * noise.distance});
}

/// Whether a weight is where the run's names say, so that modules of one name are the same.
bool keeps_names(const StateMap& map, const std::string& module) {
  return std::ranges::none_of(map.tensors, [&](const WholeTensor& whole) {
    return whole.name().starts_with(module.empty() ? "" : module + ".") &&
           std::ranges::none_of(whole.locations, [&](const Location& location) {
             return location.local->name == whole.name();
           });
  });
}

}  // namespace

Forward judge_forward(const RunComparison& runs, int step) {
  if (runs.reference().world() > 1) return {};
  const RunLog& run = runs.candidate();
  const std::vector<DataRank> shares = data_ranks(run, step);
  const bool has_stages = first_stage_of(run, step, run.world() - 1) != run.world() - 1;
  std::map<int, Forward> by_row;
  for (const Entry* own : runs.reference().all(Role::Activation, step)) {
    Forward& forward = by_row[own->fields.at("row_of")];
    forward.is_right = false;
    const Entry* theirs = counterpart(run, shares, *own);
    const std::string module = own->fields.at("module");
    if (theirs == nullptr ||
        (has_stages && (module.empty() || !keeps_names(runs.guide.map, module))))
      continue;
    auto judgement = judge_output(runs, *own, *theirs);
    if (!judgement) continue;
    // What differs and is followed by an output that agrees was only in another form.
    if (judgement->passed() && (module.empty() || has_stages)) forward = {.is_right = true};
    if (judgement->passed() || forward.first_wrong) continue;
    forward = {.first_wrong = std::move(judgement),
               .is_before_guesses = !own->is("is_after_guess"),
               .may_read_padding = own->tensor().shape.size() < 3};
  }
  Forward all{.is_right = !by_row.empty()};
  for (auto& [row, forward] : by_row) {
    if (forward.first_wrong) return std::move(forward);
    all.is_right = all.is_right && forward.is_right;
  }
  return all;
}

}  // namespace rankwise::check
