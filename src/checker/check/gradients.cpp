#include "checker/check/gradients.h"

#include <fmt/format.h>
#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "checker/check/sketch.h"
#include "checker/judge/gradient_noise.h"
#include "checker/judge/tiling.h"
#include "common/numeric/convert.h"
#include "common/weights/names.h"

namespace rankwise::check {
namespace {

/// For float64, which has no wider type to show its noise: in ulps of a typical gradient's element.
constexpr double kFloat64Ulps = 1000;
/// Further samples raise the noise by so many times, or up to so much of the gradient. Beyond both
/// they show a jump, which would make the check too blunt to say `equal`.
constexpr double kMostResampled = 4;
constexpr double kLeastJump = 1e-4;

using Vector = std::vector<double>;

void add_to(Vector& sum, const Vector& term) {
  sum.resize(term.size());
  std::ranges::transform(sum, term, sum.begin(), std::plus());
}

TensorView reference_values(const RunComparison& runs, const Gradient& gradient) {
  const auto values = [&](const Entry* own) { return scaled(runs.own_values(*own), own->scale()); };
  if (gradient.spans.size() == 1) return values(gradient.own);
  Vector sum;
  for (const Entry* span : gradient.spans) add_to(sum, to_doubles(values(span)));
  return view_of_doubles(std::move(sum), gradient.whole->shape());
}

/// How far `run` has the gradient from `sketch`. Not finite if it has none.
Vector deviation_in(const RunLog& run, const Gradient& gradient, const TensorView& sketch) {
  Vector sum = to_doubles(scaled(sketch, -1));
  for (const Entry* own : gradient.spans) {
    const Entry* entry = run.find(gradient.role, own->step, own->rank, own->name);
    const bool has_it = entry != nullptr && entry->tensor().shape == sketch.shape;
    add_to(sum, has_it ? sketch_in(run, *entry) : Vector(sum.size(), NAN));
  }
  return sum;
}

double length_of(const Vector& vector) {
  return std::sqrt(std::inner_product(vector.begin(), vector.end(), vector.begin(), 0.0));
}

/// Whether both are flat spans of one tensor.
bool are_spans_of_one(const Gradient& a, const Gradient& b) {
  const auto form = [](const Gradient& it) {
    const Entry& start = *it.whole->start;
    return std::tuple(it.role, start.name, start.fields.value("shard", nlohmann::json()),
                      start.fields.contains("span") ? "" : start.tensor().digest);
  };
  return a.own->fields.contains("span") && b.own->fields.contains("span") && form(a) == form(b);
}

/// Before clipping, unless either run goes on to change its clipped gradient, say to reduce it.
Gradient gradient_to_judge(const RunComparison& runs, const WholeTensor& whole, const Entry& own) {
  const auto is_only_scaled = [](const Entry* entry) { return entry->fields.contains("clipping"); };
  const Entries theirs = runs.guide.map.entries(whole, Role::Gradient, own.step);
  if (theirs.empty() || !is_only_scaled(&own) || !std::ranges::all_of(theirs, is_only_scaled))
    return {&whole, Role::Gradient, &own};
  return {&whole, Role::Unclipped,
          runs.reference().find(Role::Unclipped, own.step, own.rank, own.name)};
}

Terms terms_of(const RunComparison& runs, const Gradient& gradient) {
  double greatest = 0;
  for (const Entry* entry :
       runs.guide.map.entries(*gradient.whole, Role::Gradient, gradient.own->step))
    greatest = std::max(greatest, entry->fields.value("terms", 0.0));
  return {greatest, [&] {
            return falls_short(candidate_values(runs, gradient), reference_values(runs, gradient));
          }};
}

/// A smooth gradient moves as far one way as the other, so what is left is rounding, or a jump.
double second_difference(const RunComparison& runs, const Gradient& gradient,
                         const TensorView& sketch) {
  Vector sum;
  for (const RunLog& run : runs.references.jittered)
    add_to(sum, deviation_in(run, gradient, sketch));
  return std::isfinite(length_of(sum)) ? length_of(sum) : 0;
}

double shift_by_order(const References& references, const Gradient& gradient,
                      const TensorView& sketch) {
  if (!references.reversed) return 0;
  Vector shift = deviation_in(*references.reversed, gradient, sketch);
  std::ranges::transform(shift, deviation_in(references.calibration, gradient, sketch),
                         shift.begin(), std::minus());
  return std::isfinite(length_of(shift)) ? length_of(shift) : 0;
}

void measure_noises(RunComparison& runs, std::vector<Gradient>& gradients) {
  std::vector<GradientNoise> pooled;
  for (Gradient& gradient : gradients) {
    const TensorView values = reference_values(runs, gradient);
    const TensorView sketch = sketch_of(values);
    const double norm = norm_of(values);
    Vector deviation = deviation_in(runs.references.calibration, gradient, sketch);
    Noise& noise = gradient.noise = {length_of(deviation), 0};
    add_to(deviation, to_doubles(sketch));
    noise.norm = length_of(deviation);
    if (!std::isfinite(noise.distance)) {
      noise = {norm, 0};
      runs.checker.inconclusive(
          fmt::format("step {}: the calibration run has no finite gradient of {}",
                      gradient.own->step, without_wrappers(gradient.own->name)));
    }
    noise.distance = std::max(noise.distance, unit_roundoff(runs.precision) * norm);
    gradient.jump = second_difference(runs, gradient, sketch);
    gradient.shift = shift_by_order(runs.references, gradient, sketch);
    const double resampled = gradient.jump / std::sqrt(3.0);
    if (resampled <= std::max(kMostResampled * noise.distance, kLeastJump * norm))
      noise.distance = std::max(noise.distance, resampled);
    const double most = kMostResampled * noise.distance;
    for (const RunLog& run : runs.references.resampled)
      noise.distance =
          std::fmax(noise.distance, std::min(length_of(deviation_in(run, gradient, sketch)), most));
    pooled.push_back({&noise, values.numel(), terms_of(runs, gradient)});
  }
  pool_noise(pooled, runs.precision, runs.precision == DType::Float64 ? kFloat64Ulps : 0);
}

/// Nothing if both runs have torch clip to the same limits.
double clipping_slack(const RunComparison& runs, int step) {
  double slack = 0;
  const auto limits = [&](const RunLog& run) {
    std::set<double> found;
    for (const Entry* clip : run.facts("clip")) {
      if (clip->step != step) continue;
      const double limit = clip->fields.at("limit");
      found.insert(limit);
      slack = std::max(slack, clip_guard_share(clip->fields.at("norm"), limit));
    }
    return found;
  };
  return limits(runs.reference()) == limits(runs.candidate()) ? 0 : slack;
}

}  // namespace

std::vector<Gradient> gradients_of(RunComparison& runs, int step) {
  const double slack = clipping_slack(runs, step);
  std::vector<Gradient> gradients;
  for (const Entry* own : runs.reference().all(Role::Gradient, step)) {
    const WholeTensor* whole = runs.guide.map.find(own->rank, own->name);
    if (whole == nullptr || !runs.is_compared(*whole) || runs.is_repeat(Role::Gradient, *own))
      continue;
    Gradient gradient = gradient_to_judge(runs, *whole, *own);
    if (gradient.role == Role::Gradient && slack > 0) {
      gradient.slack = slack;
      list_scale_before_clipping(runs.checker);
    }
    auto first = std::ranges::find_if(
        gradients, [&](const Gradient& earlier) { return are_spans_of_one(earlier, gradient); });
    if (first == gradients.end()) first = gradients.insert(first, gradient);
    const auto span = [](const Entry* it) { return it->fields.value("span", nlohmann::json()); };
    if (std::ranges::count(first->spans, span(gradient.own), span) == 0)
      first->spans.push_back(gradient.own);
  }
  measure_noises(runs, gradients);
  return gradients;
}

ShardedTensor candidate_values(const RunComparison& runs, const Gradient& gradient) {
  const StateMap& map = runs.guide.map;
  ShardedTensor tensor = runs.guide.pieces(*gradient.whole, gradient.role, gradient.own->step);
  std::map<int, double> scales;
  for (const Entry* entry : map.entries(*gradient.whole, gradient.role, gradient.own->step))
    scales[entry->rank] = entry->scale();
  for (Piece& piece : tensor.pieces) piece.values = scaled(piece.values, scales[piece.rank]);
  // An expert that got no tokens has no gradient.
  if (tensor.pieces.empty() || Tiling(tensor).gap() != nullptr)
    return ShardedTensor::of(read_padded(tensor, 0));
  return tensor;
}

double allowance_of(const Gradient& gradient) {
  return kNoiseMultiple * gradient.noise.distance + gradient.slack * gradient.noise.norm;
}

Judgement judge_gradient(const RunComparison& runs, const Gradient& gradient) {
  const int step = gradient.own->step;
  const Subject subject{step, Kind::Gradient, without_wrappers(gradient.own->name)};
  const TensorView expected = reference_values(runs, gradient);
  if (runs.guide.map.entries(*gradient.whole, gradient.role, step).empty() && norm_of(expected) > 0)
    return failure(subject, Cause::Missing, "is in the reference, but reaches no rank's optimizer");
  return judge(subject, candidate_values(runs, gradient), expected,
               {.allowed = allowance_of(gradient),
                .below_noise = gradient.noise.is_negligible,
                .identical_replicas = runs.is_deterministic()});
}

bool is_right_on(const RunComparison& runs, const Gradient& gradient, int rank) {
  ShardedTensor own = candidate_values(runs, gradient);
  std::erase_if(own.pieces, [&](const Piece& piece) { return piece.rank != rank; });
  return !own.pieces.empty() &&
         judge({}, own, reference_values(runs, gradient), {.allowed = allowance_of(gradient)})
             .passed();
}

std::vector<Judgement> find_extra_gradients(const RunComparison& runs, int step) {
  std::vector<Judgement> judgements;
  for (const WholeTensor& whole : runs.guide.map.tensors) {
    if (runs.reference().world() > 1 || !runs.is_compared(whole) ||
        runs.reference().find(Role::Gradient, step, 0, whole.name()) != nullptr)
      continue;
    std::vector<int> ranks;
    for (const Piece& piece : runs.guide.map.read(whole, Role::Gradient, step).pieces) {
      if (norm_of(piece.values) > 0 && std::ranges::count(ranks, piece.rank) == 0)
        ranks.push_back(piece.rank);
    }
    if (ranks.empty()) continue;
    judgements.push_back(failure({step, Kind::Gradient, without_wrappers(whole.name())},
                                 Cause::Missing, "is in the run, but not in the reference", ranks));
  }
  return judgements;
}

std::optional<Judgement> judge_clipping(const RunComparison& runs,
                                        const std::vector<Gradient>& gradients) {
  double squares = 0;
  double noise_squares = 0;
  for (const Gradient& gradient : gradients) {
    squares += std::pow(gradient.noise.norm, 2);
    noise_squares += std::pow(gradient.noise.distance, 2);
  }
  const double norm_noise = squares > 0 ? std::sqrt(noise_squares / squares) : 0;
  std::optional<Judgement> worst;
  for (const Gradient& gradient : gradients) {
    if (gradient.role != Role::Unclipped) continue;
    const auto& [rank, step, name, tensors, fields] = *gradient.own;
    const double own = runs.reference().find(Role::Gradient, step, rank, name)->clipping();
    const Entry* wide = runs.references.calibration.find(Role::Gradient, step, rank, name);
    const double own_noise = wide == nullptr ? 0 : std::abs(wide->clipping() / own - 1);
    const double allowed = kNoiseMultiple * std::max(norm_noise, own_noise);
    for (const Entry* entry : runs.guide.map.entries(*gradient.whole, Role::Gradient, step)) {
      const double error = std::abs(entry->clipping() / own - 1);
      if (worst && error <= worst->measurement.error) continue;
      worst = {
          .measurement = {step, Kind::GradNorm, "grad_norm", error, allowed, error <= allowed}};
      if (error <= allowed) continue;
      worst->finding = {
          .step = step,
          .kind = Kind::GradNorm,
          .name = "grad_norm",
          .ranks = {entry->rank},
          .error = error,
          .allowed = allowed,
          .detail = fmt::format("or its limit is wrong: rank {} clips gradients by a factor of "
                                "{:.6g}, and the reference by {:.6g}",
                                entry->rank, entry->clipping(), own),
          .where = entry->fields.value("where", "")};
    }
  }
  return worst;
}

}  // namespace rankwise::check
