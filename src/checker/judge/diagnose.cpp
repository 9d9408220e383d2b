#include "checker/judge/diagnose.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "checker/judge/permutation.h"
#include "checker/judge/tiling.h"
#include "common/base/text.h"
#include "common/numeric/convert.h"

namespace rankwise {
namespace {

DType coarser(DType a, DType b) { return unit_roundoff(a) >= unit_roundoff(b) ? a : b; }

/// The relative error that a cause may leave.
double relative_tolerance(const ShardedTensor& candidate, const ShardedTensor& reference,
                          const DiagnosisOptions& options) {
  return std::max(options.allowed, 2 * unit_roundoff(coarser(candidate.dtype, reference.dtype)));
}

/// With its last two dimensions swapped.
ShardedTensor transposed(ShardedTensor tensor) {
  const auto swap_last = [](Shape& shape) { std::swap(shape.back(), shape[shape.size() - 2]); };
  swap_last(tensor.shape);
  for (Piece& piece : tensor.pieces) {
    swap_last(piece.origin);
    swap_last(piece.values.shape);
    swap_last(piece.values.strides);
  }
  return tensor;
}

/// Whether the tensors are within `relative` of each other in the corner `extent`. It stops at the
/// first block that is far off.
bool agree_within(const Tiling& candidate, const Tiling& reference, const Shape& extent,
                  double relative) {
  Comparison total;
  const bool near = for_each_block(extent, [&](const Shape& origin, const Shape& block) {
    total.merge(
        compare(candidate.read(origin, block), reference.read(origin, block), {.equal_nan = true}));
    return total.relative_error() <= std::max(relative, std::min(16 * relative, 0.5));
  });
  return near && total.relative_error() <= relative;
}

bool is_transposed(const ShardedTensor& candidate, const Tiling& reference, double relative) {
  if (candidate.shape.size() < 2) return false;
  const ShardedTensor turned = transposed(candidate);
  return turned.shape == reference.shape() &&
         agree_within(Tiling(turned), reference, turned.shape, relative);
}

Diagnosis transposition() { return {Cause::Transposed, {}, "is the reference transposed"}; }

Diagnosis diagnose_shape(const ShardedTensor& candidate, const Tiling& reference, double relative) {
  if (is_transposed(candidate, reference, relative)) return transposition();
  std::string detail =
      fmt::format("has shape {} where the reference has {}", candidate.shape, reference.shape());
  if (candidate.shape.size() == reference.shape().size()) {
    Shape common = candidate.shape;
    std::ranges::transform(common, reference.shape(), common.begin(), std::ranges::min);
    if (element_count(common) > 0 && agree_within(Tiling(candidate), reference, common, relative)) {
      detail += "; they agree where they overlap, so one is padded or cut";
    }
  }
  return {Cause::WrongShape, {}, detail};
}

/// Two tensors of one shape, and how closely a cause must fit them.
struct Evidence {
  const ShardedTensor& candidate;
  const ShardedTensor& reference;
  const Tiling& ours;
  const Tiling& theirs;
  const std::vector<Degree>& degrees;
  Comparison comparison;
  /// Relative. Never above half of the error, or any cause would fit.
  double relative_tolerance;
  /// Not even rounding lies between the two.
  bool is_exact = false;
};

std::optional<Diagnosis> test_nonfinite(const Evidence& evidence) {
  const Comparison& comparison = evidence.comparison;
  if (comparison.nonfinite_outside == 0) return std::nullopt;
  return Diagnosis{Cause::Nonfinite,
                   {},
                   fmt::format("has {} that {} NaN or infinite, where the reference has {}",
                               counted(comparison.candidate_nonfinite, "value"),
                               comparison.candidate_nonfinite == 1 ? "is" : "are",
                               with_commas(comparison.reference_nonfinite))};
}

/// Whether `side` has no more digits than `dtype` holds, once multiplied by `count`.
bool fits_in(const Tiling& side, DType stored, DType dtype, int count) {
  const double slack = count == 1 ? 0 : 4 * unit_roundoff(stored);
  return for_each_block(side.shape(), [&](const Shape& origin, const Shape& extent) {
    return std::ranges::all_of(to_doubles(side.read(origin, extent)), [&](double value) {
      const double sum = value * count;
      return !(std::abs(rounded(sum, dtype) - sum) > slack * std::abs(sum));
    });
  });
}

std::optional<Diagnosis> test_precision(const Evidence& evidence) {
  const double error = evidence.comparison.relative_error();
  // A mean may have been taken in the wider dtype, of a sum in the narrower.
  std::vector<int> counts{1};
  for (const Degree& degree : evidence.degrees) counts.push_back(degree.count);
  for (const DType dtype : {DType::BFloat16, DType::Float16, DType::Float32}) {
    if (error > 8 * unit_roundoff(dtype)) continue;
    const auto fits = [&](const Tiling& side, DType stored) {
      return std::ranges::any_of(counts, [&](int n) { return fits_in(side, stored, dtype, n); });
    };
    const bool ours_fit = fits(evidence.ours, evidence.candidate.dtype);
    if (ours_fit == fits(evidence.theirs, evidence.reference.dtype)) continue;
    return Diagnosis{
        Cause::Precision,
        {},
        fmt::format(fmt::runtime(ours_fit ? "has been rounded to {}"
                                          : "has digits that the reference lost to {}"),
                    name_of(dtype))};
  }
  return std::nullopt;
}

/// `factor` as a count or its inverse, if it is within `relative` of one.
std::optional<double> as_count(double factor, double relative) {
  const double count = std::round(std::max(factor, 1 / factor));
  const double exact = factor < 1 ? 1 / count : count;
  const bool is_distinct = count >= 2 && count * relative < 0.5;
  if (factor > 0 && is_distinct && std::abs(factor / exact - 1) <= relative) return exact;
  return std::nullopt;
}

std::optional<Diagnosis> test_scaled(const Evidence& evidence) {
  const Comparison& comparison = evidence.comparison;
  const double slope = comparison.slope();
  if (!std::isfinite(slope) || slope == 0) return std::nullopt;
  const double limit = evidence.relative_tolerance * std::abs(slope) * comparison.reference_norm();
  // The sums give the residual too, but only to a few digits: enough to spare most second passes.
  const long double dot = comparison.difference_dot_reference;
  const long double residual =
      comparison.difference_squares * (1 - 1e-9L) - dot * dot / comparison.reference_squares;
  if (residual > static_cast<long double>(limit) * limit ||
      compare(evidence.ours, evidence.theirs, slope).distance() > limit) {
    return std::nullopt;
  }
  const std::optional<double> exact = as_count(slope, evidence.relative_tolerance);
  if (!exact) {
    // Any number is a multiple of any other.
    if (comparison.count == 1) return std::nullopt;
    return Diagnosis{Cause::Scaled, slope, fmt::format("is {:.7g} times the reference", slope)};
  }
  const auto count = std::llround(std::max(*exact, 1 / *exact));
  std::string detail = fmt::format("is {}{} {} the reference", *exact < 1 ? "1/" : "", count,
                                   *exact < 1 ? "of" : "times");
  std::vector<std::string> meanings;
  for (const Degree& degree : evidence.degrees) {
    if (degree.count == count && !degree.meaning.empty()) meanings.push_back(degree.meaning);
  }
  if (!meanings.empty()) {
    detail += fmt::format(", and {} is {}", count, fmt::join(meanings, " and "));
  }
  return Diagnosis{Cause::Scaled, exact, detail};
}

std::optional<Diagnosis> test_transposed(const Evidence& evidence) {
  if (!is_transposed(evidence.candidate, evidence.theirs, evidence.relative_tolerance))
    return std::nullopt;
  return transposition();
}

std::optional<Diagnosis> test_permuted(const Evidence& evidence) {
  const Comparison& comparison = evidence.comparison;
  const double allowed =
      evidence.is_exact ? 0 : evidence.relative_tolerance * comparison.reference_norm();
  // Reordering keeps the norm, to which noise adds, and moves elements by more than their last
  // digits.
  const long double growth = comparison.candidate_squares - comparison.reference_squares;
  const bool keeps_norm = std::abs(comparison.candidate_norm() - comparison.reference_norm()) <=
                              allowed + 1e-11 * comparison.reference_norm() &&
                          std::abs(growth) <= comparison.difference_squares / 2;
  const double moved = comparison.relative_error() *
                       std::sqrt(static_cast<double>(comparison.count) / (comparison.outside + 1));
  if (!keeps_norm || moved < std::max(1e-3, 4 * evidence.relative_tolerance)) return std::nullopt;
  if (auto order = find_block_order(evidence.ours, evidence.theirs, allowed)) {
    return Diagnosis{Cause::Permuted, {}, std::move(*order)};
  }
  const DType dtype = coarser(evidence.candidate.dtype, evidence.reference.dtype);
  if (!same_values(evidence.ours, evidence.theirs, dtype)) return std::nullopt;
  return Diagnosis{Cause::Permuted, {}, "has the reference's values in another order"};
}

Diagnosis unexplained(const Comparison& comparison) {
  if (comparison.candidate_norm() == 0) return {Cause::Unknown, {}, "is all zeros"};
  if (comparison.count == 1 && comparison.worst) {
    const double ours = comparison.worst->candidate;
    const double theirs = comparison.worst->reference;
    // Nine digits tell any two fp32 numbers apart, but not two counts or doubles.
    const int digits = std::abs(ours - theirs) < 1e-8 * std::abs(theirs) ? 17 : 9;
    return {Cause::Unknown,
            {},
            fmt::format("is {0:.{2}g} where the reference is {1:.{2}g}", ours, theirs, digits)};
  }
  return {Cause::Unknown, {}, "differs from the reference"};
}

/// An update is judged by how far the tensor moved, not by where it ended.
std::optional<Diagnosis> test_update(const Evidence& evidence, const TensorView& before) {
  const Tiling start(ShardedTensor::of(before));
  const auto stood_still = [&](const Cell& cell) {
    return compare(evidence.ours, cell, start).outside == 0 &&
           compare(evidence.ours, cell, evidence.theirs).relative_error() >
               evidence.relative_tolerance;
  };
  const auto& cells = evidence.ours.cells();
  if (compare(evidence.ours, start).outside == 0) {
    return Diagnosis{Cause::NotUpdated, {}, "did not happen"};
  }
  if (compare(evidence.theirs, start).outside == 0) {
    return Diagnosis{Cause::Unknown, {}, "took place, though the reference makes none"};
  }
  if (const auto cell = std::ranges::find_if(cells, stood_still); cell != cells.end()) {
    return Diagnosis{Cause::NotUpdated, {}, fmt::format("did not happen in {}", cell->text())};
  }
  const auto ours = ShardedTensor::of(difference(evidence.ours.read_all(), before));
  const auto theirs = ShardedTensor::of(difference(evidence.theirs.read_all(), before));
  const Tiling our_tiling(ours);
  const Tiling their_tiling(theirs);
  const Comparison change = compare(our_tiling, their_tiling);
  const double relative_tolerance = evidence.relative_tolerance *
                                    evidence.comparison.reference_norm() /
                                    std::min(change.reference_norm(), change.candidate_norm());
  return test_scaled({ours, theirs, our_tiling, their_tiling, evidence.degrees, change,
                      std::min(relative_tolerance, 0.25)});
}

/// Whether the difference is the same in every row, to within the L2 distance `allowed`.
bool differ_by_one_row(const Tiling& candidate, const Tiling& reference, double allowed) {
  constexpr int64_t kFewestRows = 4;
  const Shape& shape = reference.shape();
  if (shape.size() < 2 || element_count(shape) < kFewestRows * shape.back()) return false;
  std::vector<double> row;
  double squares = 0;
  return for_each_block(candidate, reference, [&](int64_t first, auto ours, auto theirs) {
    for (int64_t i = 0; i < std::ssize(ours); ++i) {
      if (first + i < shape.back()) row.push_back(ours[i] - theirs[i]);
      squares += std::pow(ours[i] - theirs[i] - row[(first + i) % shape.back()], 2);
    }
    return squares <= allowed * allowed;
  });
}

/// `tensor` with each distinct replica as a term of its own, and how many there are at most.
std::pair<ShardedTensor, int> with_replicas_as_terms(const ShardedTensor& tensor) {
  ShardedTensor sum{.shape = tensor.shape, .dtype = tensor.dtype};
  int most = 0;
  const Tiling tiling(tensor);
  for (const Cell& cell : tiling.cells()) {
    int term = 0;
    for (const auto& replicas : cell.terms) {
      const int first_term = term;
      for (auto replica = replicas.begin(); replica != replicas.end(); ++replica) {
        const auto same = [&](const Replica& r) { return identical(r.values, replica->values); };
        if (std::any_of(replicas.begin(), replica, same)) continue;
        sum.pieces.push_back({replica->rank, cell.origin, replica->values, term++});
      }
      most = std::max(most, term - first_term);
    }
  }
  return {std::move(sum), most};
}

}  // namespace

Diagnosis diagnose(const ShardedTensor& candidate, const ShardedTensor& reference,
                   const DiagnosisOptions& options) {
  const Tiling theirs(reference);
  const double relative = relative_tolerance(candidate, reference, options);
  if (candidate.shape != reference.shape) return diagnose_shape(candidate, theirs, relative);
  const Tiling ours(candidate);
  if (const Cell* gap = ours.gap()) {
    return {Cause::Missing, {}, fmt::format("has a gap: no rank holds {}", gap->text())};
  }
  const Comparison comparison = options.comparison ? *options.comparison : compare(ours, theirs);
  const Evidence evidence{candidate,
                          reference,
                          ours,
                          theirs,
                          options.degrees,
                          comparison,
                          std::min({relative, comparison.relative_error() / 2, 0.25}),
                          options.allowed == 0 && candidate.dtype == reference.dtype};
  if (auto diagnosis = test_nonfinite(evidence)) return *diagnosis;
  if (options.before) {
    if (auto diagnosis = test_update(evidence, *options.before)) return *diagnosis;
  }
  for (const auto test : {test_precision, test_scaled, test_transposed, test_permuted}) {
    if (auto diagnosis = test(evidence)) return *diagnosis;
  }
  return unexplained(comparison);
}

ShardedTensor sum_of_replicas(const ShardedTensor& tensor) {
  return with_replicas_as_terms(tensor).first;
}

Diagnosis diagnose_replicas(const ShardedTensor& candidate, const ShardedTensor& reference,
                            const DiagnosisOptions& options) {
  const Tiling theirs(reference);
  const auto [terms, distinct] = with_replicas_as_terms(candidate);
  const Tiling sum(terms);
  const Comparison total = compare(sum, theirs);
  if (total.nonfinite_outside > 0) {
    return {Cause::Nonfinite, {}, "has values that are NaN or infinite"};
  }
  const double relative = std::min(2 * relative_tolerance(candidate, reference, options), 0.25);
  const auto is_multiple = [&](const Tiling& tensor, double factor) {
    return compare(tensor, theirs, factor).distance() <=
           relative * std::abs(factor) * total.reference_norm();
  };
  const auto unreduced = [](const std::string& fit) {
    return Diagnosis{
        Cause::Unreduced, {}, fmt::format("and their {}: a reduction is missing", fit)};
  };
  const Tiling first(candidate);
  if (options.before || total.reference_norm() == 0) return {Cause::ReplicasDiffer, {}, ""};
  if (is_multiple(sum, 1)) return unreduced("sum is the reference");
  // Replicas that are each the reference, or a multiple of it, add up to a multiple too.
  if (is_multiple(first, 1)) return {Cause::ReplicasDiffer, {}, ""};
  if (is_multiple(sum, distinct)) return unreduced("mean is the reference");
  if (differ_by_one_row(sum, theirs, 2 * relative * total.reference_norm())) {
    return unreduced("sum is the reference but for a bias");
  }
  const double slope = total.slope();
  if (is_multiple(sum, slope) && !is_multiple(first, compare(first, theirs).slope())) {
    return unreduced(fmt::format("sum is {:.4g} times the reference", slope));
  }
  return {Cause::ReplicasDiffer, {}, ""};
}

}  // namespace rankwise
