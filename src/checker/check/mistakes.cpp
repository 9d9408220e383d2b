#include "checker/check/mistakes.h"

#include <fmt/format.h>
#include <algorithm>
#include <cmath>
#include <numeric>

#include "checker/check/data_ranks.h"
#include "checker/check/sketch.h"
#include "checker/judge/tiling.h"
#include "common/numeric/convert.h"
#include "common/weights/names.h"

namespace rankwise::check {
namespace {

using Vector = std::vector<double>;

double dot(const Vector& a, const Vector& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

void add_multiple(Vector& sum, double factor, const Vector& term) {
  for (size_t i = 0; i < sum.size(); ++i) sum[i] += factor * term[i];
}

/// How far `target` is from the nearest weighted sum of `terms`.
double distance_from_span(Vector target, std::vector<Vector> terms) {
  constexpr double kRounding = 1e-24;
  Vector whole_squares;
  for (const Vector& term : terms) whole_squares.push_back(dot(term, term));
  for (size_t i = 0; i < terms.size(); ++i) {
    const double squares = dot(terms[i], terms[i]);
    if (squares <= kRounding * whole_squares[i]) continue;
    add_multiple(target, -dot(target, terms[i]) / squares, terms[i]);
    for (Vector& later : std::span(terms).subspan(i + 1))
      add_multiple(later, -dot(later, terms[i]) / squares, terms[i]);
  }
  return std::sqrt(dot(target, target));
}

/// Zeros where the run has no such gradient, as for an expert that got no tokens.
Vector sketch_of(const RunLog& run, const Gradient& gradient, size_t size) {
  const Entry& own = *gradient.own;
  const Entry* entry = run.find(gradient.role, own.step, own.rank, own.name);
  return entry == nullptr ? Vector(size) : sketch_in(run, *entry);
}

TensorView view_of(Vector values) {
  const Shape shape = {std::ssize(values)};
  return view_of_doubles(std::move(values), shape);
}

void append(Vector& all, const Vector& more) { all.insert(all.end(), more.begin(), more.end()); }

/// Adds each share's gradients after its first microbatch, its first two, and so on.
std::vector<Vector> with_microbatches(std::vector<Vector> parts, const std::deque<RunLog>& shares,
                                      const std::vector<Gradient>& gradients) {
  const int step = gradients[0].own->step;
  for (const RunLog& share : shares) {
    for (size_t passes = 1; passes < share.all(Role::Input, step).size(); ++passes) {
      Vector& part = parts.emplace_back();
      for (const Gradient& gradient : gradients) {
        const Entry* entry = share.find(Role::Accumulated, step, 0,
                                        fmt::format("{} {}", gradient.own->name, passes));
        append(part, entry == nullptr ? Vector(sketch_size(element_count(gradient.whole->shape())))
                                      : sketch_in(share, *entry));
      }
    }
  }
  return parts;
}

}  // namespace

std::optional<Judgement> find_wrong_recomputation(const RunComparison& runs, int step) {
  const Entries facts = runs.candidate().facts("recomputed_otherwise");
  const auto fact = std::ranges::find(facts, step, &Entry::step);
  if (fact == facts.end()) return std::nullopt;
  Judgement judgement =
      failure({step, Kind::Activation, (*fact)->fields.at("module")}, Cause::Unknown,
              "is recomputed in backward with other random numbers than forward drew. Restore "
              "the generator's state, as checkpoint's preserve_rng_state does",
              {(*fact)->rank});
  judgement.finding->mistake = "recomputation";
  return judgement;
}

std::optional<Judgement> find_eval_mode(const RunComparison& runs, int step) {
  const auto has_mode = [&](const RunLog& run, int rank, const Entry& like, bool is_training) {
    return std::ranges::any_of(run.of_rank(Role::Fact, step, rank), [&](const Entry* fact) {
      return fact->name == "mode" && fact->fields.at("module") == like.fields.at("module") &&
             fact->is("is_training") == is_training;
    });
  };
  const RunLog& run = runs.candidate();
  if (std::ranges::count(runs.reference().facts("draw_not_found"), step, &Entry::step) == 0)
    return std::nullopt;
  for (const Entry* fact : run.facts("mode")) {
    if (fact->step != step || has_mode(run, fact->rank, *fact, true) ||
        has_mode(runs.reference(), 0, *fact, false) || !has_mode(runs.reference(), 0, *fact, true))
      continue;
    const std::string module = fact->fields.at("module");
    return failure({step, Kind::Activation, module.empty() ? "the model" : module}, Cause::Unknown,
                   fmt::format("is computed in eval mode on rank {}, and so without the "
                               "reference's dropout. Call train() after evaluating",
                               fact->rank),
                   {fact->rank});
  }
  return std::nullopt;
}

std::optional<SplitTest> test_split(const RunComparison& runs,
                                    const std::vector<Gradient>& gradients,
                                    const Forward& forward) {
  const auto& shares = runs.references.shares;
  if (gradients.empty() ||
      shares.size() != data_ranks(runs.candidate(), gradients[0].own->step).size())
    return std::nullopt;
  SplitTest test;
  Vector whole;
  Vector averages;
  std::vector<Vector> parts(shares.size());
  double allowed_squares = 0;
  for (const Gradient& gradient : gradients) {
    const TensorView theirs = check::sketch_of(Tiling(candidate_values(runs, gradient)).read_all());
    Vector average(theirs.numel());
    for (size_t i = 0; i < shares.size(); ++i) {
      const Vector part = sketch_of(shares[i], gradient, average.size());
      add_multiple(average, 1.0 / static_cast<double>(shares.size()), part);
      append(parts[i], part);
    }
    append(whole, sketch_of(runs.references.calibration, gradient, average.size()));
    append(averages, average);
    allowed_squares += std::pow(allowance_of(gradient), 2);
    test.judgements.push_back(
        judge({gradient.own->step, Kind::Gradient, without_wrappers(gradient.own->name)},
              ShardedTensor::of(theirs), view_of(std::move(average)),
              {.allowed = allowance_of(gradient), .below_noise = gradient.noise.is_negligible}));
    test.judgements.back().error_map.reset();
  }
  const double allowed = std::sqrt(allowed_squares);
  if (distance_from_span(whole, {averages}) <= allowed) return std::nullopt;
  if (forward.first_wrong) {
    test.mistake = "batch_statistics";
    test.explanation = "it depends on the other rows of the batch, and each rank sees only its own";
    test.remedy = "Share the statistics, as SyncBatchNorm does";
  } else if (distance_from_span(whole, with_microbatches(std::move(parts), shares, gradients)) <=
             allowed) {
    test.mistake = "token_weighting";
    test.explanation =
        "the ranks' losses get equal weights, though they count different numbers of tokens";
    test.remedy =
        "Divide each sum by the global count, or share any other statistic that scales it";
  } else {
    test.mistake = "local_loss";
    test.explanation =
        "each rank's loss is that of its own rows alone, unlike the loss of the batch";
    test.remedy = "Gather what the loss counts or compares";
  }
  return test;
}

}  // namespace rankwise::check
