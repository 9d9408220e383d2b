#include "checker/judge/judge.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>

#include "checker/judge/allowance.h"
#include "checker/judge/coarse_update.h"
#include "checker/judge/tiling.h"

namespace rankwise {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// What comparing each cell and each replica found.
struct ReplicaErrors {
  /// Of each cell's first replica.
  Comparison first;
  /// Of each cell's worst replica.
  Comparison worst;
  /// The L2 distance of each cell's worst replica.
  std::vector<double> distances;
  /// Ranks that hold replicas of a cell about which they disagree.
  std::set<int> disagreeing;
  /// The first two that do.
  std::vector<int> pair;
};

ReplicaErrors replica_errors(const Tiling& candidate, const TensorView& reference) {
  const Tiling whole(ShardedTensor::of(reference));
  ReplicaErrors found;
  for (const Cell& cell : candidate.cells()) {
    Comparison worst = compare(candidate, cell, whole);
    found.first.merge(worst, cell.origin);
    for (const auto& replicas : cell.terms) {
      bool agree = true;
      for (const Replica& other : std::span(replicas).subspan(1)) {
        if (identical(other.values, replicas[0].values)) continue;
        agree = false;
        if (found.pair.empty()) found.pair = {replicas[0].rank, other.rank};
        if (cell.terms.size() > 1) continue;
        const Comparison another =
            compare(other.values, reference.box(cell.origin, cell.shape), {.equal_nan = true});
        if (another.distance() > worst.distance()) worst = another;
      }
      if (agree) continue;
      for (const Replica& replica : replicas) found.disagreeing.insert(replica.rank);
    }
    found.distances.push_back(worst.distance());
    found.worst.merge(worst, cell.origin);
  }
  return found;
}

/// The ranks that hold cells with more than their share of the allowance.
std::vector<int> ranks_at_fault(const Tiling& candidate, const ReplicaErrors& found,
                                double allowed) {
  std::set<int> ranks;
  for (size_t i = 0; i < candidate.cells().size(); ++i) {
    const Cell& cell = candidate.cells()[i];
    const double share = static_cast<double>(element_count(cell.shape)) / found.first.count;
    if (found.distances[i] <= allowed * std::sqrt(share)) continue;
    for (const auto& replicas : cell.terms) {
      for (const Replica& replica : replicas) ranks.insert(replica.rank);
    }
  }
  return {ranks.begin(), ranks.end()};
}

/// The ranks whose pieces are still `before`, though `reference` has left it in many elements.
std::vector<int> stalled_ranks(const ShardedTensor& candidate, const TensorView& reference,
                               const TensorView& before) {
  Tolerance tolerance = Tolerance::rounding(candidate.dtype, DType::Float64);
  // Many elements that are to move by over half an ulp, or one that is to move by two.
  Tolerance clearly = tolerance;
  tolerance.rtol *= 1.25;
  clearly.rtol *= 4;
  clearly.atol *= 4;
  std::set<int> ranks;
  for (const Piece& piece : candidate.pieces) {
    const TensorView old = before.box(piece.origin, piece.values.shape);
    const TensorView due = reference.box(piece.origin, old.shape);
    if (compare(piece.values, old).outside == 0 &&
        (compare(old, due, tolerance).outside >= kNoChance ||
         compare(old, due, clearly).outside > 0))
      ranks.insert(piece.rank);
  }
  return {ranks.begin(), ranks.end()};
}

std::string describe_disagreement(Kind kind, const ReplicaErrors& found,
                                  const Diagnosis& diagnosis) {
  if (diagnosis.cause == Cause::Nonfinite) return diagnosis.detail;
  const std::vector<int> ranks =
      diagnosis.cause == Cause::Unreduced
          ? std::vector<int>(found.disagreeing.begin(), found.disagreeing.end())
          : found.pair;
  const std::string holders = found.pair[0] == found.pair[1]
                                  ? fmt::format("its copies on rank {}", found.pair[0])
                                  : list_ranks(ranks);
  if (!diagnosis.detail.empty())
    return fmt::format("differs between {}, {}", holders, diagnosis.detail);
  // Ranks may each have a slice of a pass that could not be told as such.
  if (kind == Kind::Activation || kind == Kind::Input)
    return fmt::format("differs from the reference, and between {}", holders);
  return fmt::format("differs between {}, which should hold the same values", holders);
}

double relative(double distance, double norm) { return distance == 0 ? 0 : distance / norm; }

}  // namespace

Judgement judge(const Subject& subject, const ShardedTensor& candidate, const TensorView& reference,
                const Rule& rule) {
  if (candidate.shape != reference.shape) {
    const double allowed = std::min(relative(rule.allowed, norm_of(reference)), kBluntest);
    Diagnosis diagnosis = diagnose(candidate, ShardedTensor::of(reference), {.allowed = allowed});
    return failure(subject, diagnosis.cause, std::move(diagnosis.detail), holders_of(candidate));
  }
  const Tiling tiling(candidate);
  const ReplicaErrors found = replica_errors(tiling, reference);
  const bool has_gap = tiling.gap() != nullptr;
  const bool is_near = found.worst.distance() <= rule.allowed && !has_gap;
  const double error = found.worst.relative_error();
  const double allowed = relative(rule.allowed, found.first.reference_norm());
  Judgement judgement{.measurement = {subject.step, subject.kind, subject.name, error, allowed,
                                      is_near && (found.pair.empty() || !rule.identical_replicas)},
                      .below_noise = rule.below_noise,
                      .reference_is_finite = found.first.reference_nonfinite == 0,
                      .replicas_differ = !found.pair.empty()};
  if (rule.must_move && rule.before && !has_gap && found.worst.outside > 0) {
    if (std::vector<int> ranks = stalled_ranks(candidate, reference, *rule.before);
        !ranks.empty()) {
      const bool is_all = ranks == holders_of(candidate);
      const std::string detail = "did not happen" + (is_all ? "" : " on " + list_ranks(ranks));
      judgement.measurement.passed = false;
      judgement.finding = {subject.step,      subject.kind, subject.name,
                           std::move(ranks),  error,        allowed,
                           Cause::NotUpdated, std::nullopt, detail};
      judgement.error_map = map_error(candidate, ShardedTensor::of(reference));
      return judgement;
    }
  }
  if (judgement.measurement.passed) return judgement;

  const ShardedTensor whole = ShardedTensor::of(reference);
  const DiagnosisOptions options{std::min(allowed, kBluntest), rule.degrees, rule.before,
                                 found.first};
  Diagnosis diagnosis;
  std::vector<int> ranks;
  if (found.pair.empty() || has_gap) {
    diagnosis = diagnose(candidate, whole, options);
    ranks = has_gap ? holders_of(candidate) : ranks_at_fault(tiling, found, rule.allowed);
  } else {
    diagnosis = diagnose_replicas(candidate, whole, options);
    diagnosis.detail = describe_disagreement(subject.kind, found, diagnosis);
    ranks.assign(found.disagreeing.begin(), found.disagreeing.end());
  }
  judgement.finding = {subject.step, subject.kind,    subject.name,     std::move(ranks), error,
                       allowed,      diagnosis.cause, diagnosis.factor, diagnosis.detail};
  // The map reads each cell's first replica, which may be the one that is right.
  ShardedTensor shown = candidate;
  if (!found.pair.empty() && found.first.distance() < found.worst.distance()) {
    std::ranges::stable_partition(shown.pieces,
                                  [&](const Piece& piece) { return piece.rank == found.pair[1]; });
  }
  judgement.error_map = map_error(shown, whole);
  return judgement;
}

void allow_for_inexact_gradient(Rule& rule, const ShardedTensor& before, double moved,
                                bool is_all_rounding) {
  // Adam makes a whole step, in any direction, of a gradient that is nothing but rounding.
  constexpr double kAnyStep = 8;
  const Tiling first(before);
  long double spread = 0;
  for (const Piece& piece : before.pieces)
    spread +=
        compare(piece.values, first.read(piece.origin, piece.values.shape)).difference_squares;
  rule.allowed += static_cast<double>(std::sqrt(spread)) +
                  moved * (is_all_rounding ? kAnyStep : inexact_update(before.dtype));
  rule.identical_replicas = false;
  rule.must_move = rule.must_move && !is_all_rounding;
}

std::vector<int> holders_of(const ShardedTensor& tensor) {
  std::set<int> ranks;
  for (const Piece& piece : tensor.pieces) ranks.insert(piece.rank);
  return {ranks.begin(), ranks.end()};
}

Judgement failure(const Subject& subject, Cause cause, std::string detail, std::vector<int> ranks) {
  return {.measurement = {subject.step, subject.kind, subject.name, kInfinity, 0, false},
          .finding = Finding{subject.step, subject.kind, subject.name, std::move(ranks), kInfinity,
                             0, cause, std::nullopt, std::move(detail)},
          .below_noise = true};
}

bool are_all_apart(std::span<const Judgement> judgements) {
  const auto is_apart = [](const Judgement& it) {
    return it.finding && it.finding->cause == Cause::ReplicasDiffer;
  };
  return std::ranges::count_if(judgements, is_apart) > 1 &&
         std::ranges::all_of(judgements, [&](const Judgement& it) {
           return is_apart(it) || it.below_noise || it.measurement.kind != Kind::Gradient;
         });
}

std::string replaced_at_exit(int rank, int step) {
  return fmt::format(
      "the weights after step {} differ, but rank {} replaced its own before it ended, as for an "
      "export. Let the program take another step",
      step, rank);
}

std::string average_not_found(std::string_view model) {
  return fmt::format(
      "the reference keeps {} up to date, as a moving average is, and no such copy was found on "
      "the ranks. If it shares its memory with the trained model there, copy it; if it is kept in "
      "another form, or beside a like model, leave it out with --ignore",
      model);
}

std::string list_ranks(const std::vector<int>& ranks) {
  std::vector<std::string> parts;
  for (size_t begin = 0; begin < ranks.size();) {
    size_t end = begin + 1;
    while (end < ranks.size() && ranks[end] == ranks[end - 1] + 1) ++end;
    if (end - begin < 3) end = begin + 1;
    parts.push_back(end - begin == 1 ? std::to_string(ranks[begin])
                                     : fmt::format("{}-{}", ranks[begin], ranks[end - 1]));
    begin = end;
  }
  if (parts.empty()) return "no rank";
  const std::string last = parts.back();
  parts.pop_back();
  return fmt::format("{} {}{}{}", ranks.size() == 1 ? "rank" : "ranks", fmt::join(parts, ", "),
                     parts.empty() ? "" : " and ", last);
}

}  // namespace rankwise
