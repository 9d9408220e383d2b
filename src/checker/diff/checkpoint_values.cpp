#include "checker/diff/checkpoint_values.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>
#include <utility>

#include "checker/judge/diagnose.h"
#include "checker/judge/judge.h"
#include "checker/judge/tiling.h"
#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/numeric/element.h"
#include "common/sharding/region.h"

namespace rankwise {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr size_t kMaxCells = 1 << 18;
/// No cause is named that leaves more than this unexplained.
constexpr double kLoosestFit = 0.25;

/// Shards whose edges do not line up cut a tensor into far more cells than there are shards.
void require_modest_grid(const std::string& name, const ShardedTensor& tensor) {
  size_t cells = 1;
  for (size_t d = 0; d < tensor.shape.size(); ++d) {
    std::set<int64_t> edges = {0, tensor.shape[d]};
    for (const Piece& piece : tensor.pieces) {
      edges.insert({piece.origin[d], piece.origin[d] + piece.values.shape[d]});
    }
    cells *= edges.size() - 1;
    if (cells <= kMaxCells) continue;
    fail("the shards of tensor \"{}\" cut it into more than {} parts, which is the limit",
         printable(name), with_commas(kMaxCells));
  }
}

void add_holders(const Cell& cell, std::set<int>& ranks) {
  for (const auto& replicas : cell.terms) {
    for (const Replica& replica : replicas) ranks.insert(replica.rank);
  }
}

/// What is wrong with one side by itself.
std::optional<Finding> flaw_in(const Tiling& tensor, std::string_view side) {
  if (const Cell* gap = tensor.gap()) {
    return Finding{
        .error = kInfinity,
        .cause = Cause::Missing,
        .detail = fmt::format("has a gap in the {}: no shard holds {} of its shape {}", side,
                              Region{gap->origin, gap->shape}.text(), tensor.shape())};
  }
  for (const Cell& cell : tensor.cells()) {
    for (const auto& replicas : cell.terms) {
      for (const Replica& other : replicas) {
        if (identical(other.values, replicas[0].values)) continue;
        const std::vector<int> ranks = {replicas[0].rank, other.rank};
        return Finding{
            .ranks = ranks,
            .error =
                compare(other.values, replicas[0].values, {.equal_nan = true}).relative_error(),
            .cause = Cause::ReplicasDiffer,
            .detail = fmt::format("differs between {} of the {}, which both hold {}",
                                  list_ranks(ranks), side, Region{cell.origin, cell.shape}.text())};
      }
    }
  }
  return std::nullopt;
}

/// Compares where a cell of one meets a cell of the other.
Comparison compare_part(const Tiling& candidate, const Cell& ours, const Tiling& reference,
                        const Cell& theirs, const Region& part, const Tolerance& tolerance) {
  if (ours.terms.size() == 1 && theirs.terms.size() == 1) {
    const auto values_in = [&](const Cell& cell) {
      return cell.terms[0][0].values.box(part.origin_from(cell.origin), part.shape);
    };
    return compare(values_in(ours), values_in(theirs), tolerance);
  }
  Comparison total;
  for_each_block(part.shape, [&](const Shape& within, const Shape& extent) {
    Shape origin = part.origin;
    for (size_t d = 0; d < origin.size(); ++d) origin[d] += within[d];
    total.merge(compare(candidate.read(origin, extent), reference.read(origin, extent), tolerance),
                within);
    return true;
  });
  return total;
}

/// Adds to `ranks` those of the candidate that hold a value outside the tolerance.
Comparison compare_cells(const Tiling& candidate, const Tiling& reference,
                         const Tolerance& tolerance, std::set<int>& ranks) {
  std::vector<Region> regions;
  for (const Cell& cell : reference.cells()) regions.push_back({cell.origin, cell.shape});
  Comparison total;
  for (const Cell& ours : candidate.cells()) {
    const Region region{ours.origin, ours.shape};
    const int64_t outside_before = total.outside;
    for (size_t i = 0; i < regions.size(); ++i) {
      const auto part = overlap(region, regions[i]);
      if (!part) continue;
      total.merge(compare_part(candidate, ours, reference, reference.cells()[i], *part, tolerance),
                  part->origin);
    }
    if (total.outside > outside_before) add_holders(ours, ranks);
  }
  return total;
}

bool is_only_rounded(const Tiling& candidate, const Tiling& reference, const Tolerance& rounding) {
  std::set<int> ranks;
  return rounding.stepped && compare_cells(candidate, reference, rounding, ranks).outside == 0;
}

/// The relative L2 error of a tensor in which every element used all of its tolerance.
double allowed_error(const Tolerance& tolerance, const Comparison& comparison) {
  if (tolerance.stepped || tolerance.atol == 0) return tolerance.rtol;
  return tolerance.rtol +
         tolerance.atol * std::sqrt(comparison.count) / comparison.reference_norm();
}

/// With the fewest digits that tell it from its neighbours.
std::string element_text(const Tiling& tensor, const Shape& index) {
  const TensorView element = tensor.read(index, Shape(index.size(), 1));
  const long double value = element_value(element.data, element.dtype);
  if (!is_floating(element.dtype)) return fmt::format("{:.0f}", value);
  return element.dtype == DType::Float64 ? fmt::format("{}", static_cast<double>(value))
                                         : fmt::format("{}", static_cast<float>(value));
}

std::string describe_values(const Diagnosis& diagnosis, const Comparison& comparison,
                            const Tiling& candidate, const Tiling& reference) {
  const ElementPair& worst = *comparison.worst;
  const std::string values = fmt::format("{} against {}", element_text(candidate, worst.index),
                                         element_text(reference, worst.index));
  if (worst.index.empty() && diagnosis.cause == Cause::Unknown) return "is " + values;
  if (worst.index.empty()) return diagnosis.detail + ": " + values;
  const bool is_explained = diagnosis.cause != Cause::Unknown || comparison.candidate_norm() == 0;
  const std::string how = is_explained
                              ? diagnosis.detail
                              : fmt::format("differs in {} of {}", with_commas(comparison.outside),
                                            counted(comparison.count, "value"));
  return fmt::format("{}; worst at {}: {}", how, worst.index, values);
}

}  // namespace

TensorDiff diff_tensor(const std::string& name, const ShardedTensor& candidate,
                       const ShardedTensor& reference,
                       const std::optional<Tolerance>& tolerance_given) {
  require_modest_grid(name, candidate);
  require_modest_grid(name, reference);
  const Tiling ours(candidate);
  const Tiling theirs(reference);
  const Tolerance rounding = Tolerance::rounding(candidate.dtype, reference.dtype);
  const Tolerance tolerance = tolerance_given.value_or(rounding);
  TensorDiff diff{.measurement = {.name = name}, .finding = flaw_in(ours, "candidate")};
  if (!diff.finding) diff.finding = flaw_in(theirs, "reference");

  if (!diff.finding && candidate.shape != reference.shape) {
    Diagnosis diagnosis =
        diagnose(candidate, reference, {.allowed = std::min(tolerance.rtol, kLoosestFit)});
    if (diagnosis.cause != Cause::WrongShape) {
      diagnosis.detail += fmt::format(", from shape {} to {}", reference.shape, candidate.shape);
    }
    diff.finding = {.error = kInfinity, .cause = diagnosis.cause, .detail = diagnosis.detail};
  } else if (!diff.finding) {
    std::set<int> ranks;
    const Comparison comparison = compare_cells(ours, theirs, tolerance, ranks);
    diff.measurement.error = comparison.relative_error();
    diff.measurement.allowed = comparison.count == 0 ? 0 : allowed_error(tolerance, comparison);
    if (comparison.outside == 0) {
      diff.shared_nonfinite = comparison.reference_nonfinite;
      return diff;
    }
    const DiagnosisOptions options{.allowed = std::min(diff.measurement.allowed, kLoosestFit),
                                   .comparison = comparison};
    const Diagnosis diagnosis =
        tolerance_given && is_only_rounded(ours, theirs, rounding)
            ? Diagnosis{Cause::Precision, {}, "is the reference up to rounding"}
            : diagnose(candidate, reference, options);
    if (candidate.pieces.size() == 1) ranks.clear();
    diff.finding = {.ranks = {ranks.begin(), ranks.end()},
                    .error = diff.measurement.error,
                    .allowed = diff.measurement.allowed,
                    .cause = diagnosis.cause,
                    .factor = diagnosis.factor,
                    .detail = describe_values(diagnosis, comparison, ours, theirs)};
  }
  diff.finding->name = name;
  diff.measurement.error = diff.finding->error;
  diff.measurement.passed = false;
  return diff;
}

}  // namespace rankwise
