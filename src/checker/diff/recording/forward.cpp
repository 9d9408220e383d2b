#include "checker/diff/recording/forward.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <iterator>
#include <set>

#include "checker/align/locate.h"
#include "checker/diff/recording/flips.h"
#include "checker/judge/permutation.h"
#include "checker/judge/tiling.h"
#include "common/numeric/convert.h"

namespace rankwise::recording {
namespace {

/// The calls of one module or the values of one name, as one tensor: microbatches end to end.
std::optional<TensorView> joined(const Run& run, const Entries& calls) {
  if (calls.empty()) return std::nullopt;
  if (calls.size() == 1) return run.values(*calls[0]);
  Shape rest = calls[0]->shape;
  if (rest.empty()) return std::nullopt;
  const auto bytes = std::make_shared<std::vector<std::byte>>();
  int64_t length = 0;
  for (const Entry* call : calls) {
    if (call->shape.empty() || call->dtype != calls[0]->dtype) return std::nullopt;
    rest[0] = call->shape[0];
    if (call->shape != rest) return std::nullopt;
    length += rest[0];
    const size_t start = bytes->size();
    bytes->resize(start + element_count(rest) * size_of(call->dtype));
    to_bytes(run.values(*call), std::span(*bytes).subspan(start));
  }
  rest[0] = length;
  return TensorView::contiguous(bytes->data(), calls[0]->dtype, rest, bytes);
}

Entries calls_of(const Run& run, const Entry& like, int rank, const std::string& name) {
  Entries calls = run.all(like.role, like.step, rank, name);
  std::erase_if(calls, [&](const Entry* entry) { return entry->call != like.call; });
  return calls;
}

/// The first entry of each name and call.
Entries distinct(const Entries& entries) {
  std::set<std::pair<std::string, int>> seen;
  Entries first;
  for (const Entry* entry : entries) {
    if (seen.emplace(entry->name, entry->call).second) first.push_back(entry);
  }
  return first;
}

std::vector<int64_t> divisors(int64_t number) {
  std::vector<int64_t> found;
  for (int64_t divisor = 1; divisor <= number; ++divisor) {
    if (number % divisor == 0) found.push_back(divisor);
  }
  return found;
}

TensorView sum_of(const Run& run, const Entries& scalars) {
  double sum = 0;
  for (const Entry* entry : scalars) {
    for (const double value : to_doubles(run.values(*entry))) sum += value;
  }
  return view_of_doubles({sum}, {});
}

/// Whether the pieces, end to end, skip rows of the whole, as a distributed sampler's do.
bool is_out_of_order(const ShardedTensor& batch) {
  int64_t rows = 0;
  for (const Piece& piece : batch.pieces) {
    if (piece.origin.empty()) continue;
    if (piece.origin[0] > rows) return true;
    rows = std::max(rows, piece.origin[0] + piece.values.shape[0]);
  }
  return false;
}

bool holds_all(const ShardedTensor& parts, const TensorView& whole, double tolerance) {
  const Rule rule{.allowed = tolerance * norm_of(whole), .identical_replicas = false};
  return Tiling(parts).gap() == nullptr && judge({}, parts, whole, rule).passed();
}

/// NaN may mark a missing value in an input, and would match nothing.
TensorView imputed(const TensorView& input) {
  if (compare(input, input).reference_nonfinite == 0) return input;
  std::vector<double> values = to_doubles(input);
  std::ranges::replace_if(values, [](double value) { return std::isnan(value); }, 0);
  return view_of_doubles(std::move(values), input.shape);
}

class ForwardJudge {
 public:
  ForwardJudge(const Pairing& pairing, int step)
      : pairing_(pairing), step_(step), hints_(pairing.candidate.world()) {
    for (const Weight& weight : pairing.weights) {
      for (const Holding& holding : weight.holdings) remember(*holding.initial, holding.shard);
    }
    for (const Entry* loss : pairing.reference.all(Role::Loss, step)) {
      kinks_.insert(kinks_.end(), loss->kinks.begin(), loss->kinks.end());
    }
  }

  Forward run() && {
    for (const Entry* entry : wanted(Role::Input)) judge_input(*entry, input_tolerance(*entry));
    for (const Entry* entry : wanted(Role::Activation)) {
      forward_.outputs.push_back(judge_output(*entry));
    }
    for (const Entry* entry : wanted(Role::Named)) judge_named(*entry);
    judge_loss();
    forward_.may_differ_idly |= !pairing_.allowances.parted_by_rounding.empty();
    if (forward_.outputs.empty() && !kinks_.empty()) forward_.flips_in_backward = kBluntest;
    const Flips unseen = unseen_flips(kinks_);
    forward_.flips_in_forward = std::max(forward_.flips_in_forward, unseen.in_forward);
    forward_.flips_in_backward = std::max(forward_.flips_in_backward, unseen.in_backward);
    return std::move(forward_);
  }

 private:
  Entries wanted(Role role) const {
    Entries entries = distinct(pairing_.reference.all(role, step_));
    std::erase_if(entries, [&](const Entry* entry) {
      return ignores(pairing_.rules, pairing_.reference, entry->name);
    });
    return entries;
  }

  void remember(const Entry& entry, const Shard& shard) {
    std::vector<Cut>& hints = hints_[entry.rank];
    for (Cut& cut : cuts_of(shard, entry.shape)) {
      if (std::ranges::count(hints, cut) == 0) hints.push_back(std::move(cut));
    }
  }

  /// The reference's tensor and its rule.
  struct Target {
    TensorView values;
    Noise noise;
    Rule rule;
  };

  std::optional<Target> target_for(const Entry& first) const {
    const auto in = [&](const Run& run) {
      return joined(run, calls_of(run, first, 0, first.name));
    };
    const std::optional<TensorView> values = in(pairing_.reference);
    if (!values || values->numel() == 0) return std::nullopt;
    const Noise noise =
        pairing_.allowances.noise(*values, pairing_.twin ? in(*pairing_.twin) : std::nullopt);
    Rule rule = pairing_.allowances.rule(noise, values->numel());
    rule.identical_replicas = false;
    return Target{*values, noise, rule};
  }

  /// Nothing if one of the calls cannot be a part of the target.
  std::optional<ShardedTensor> place(const Entries& calls, const Target& target) {
    const double relative = target.noise.norm > 0 ? target.rule.allowed / target.noise.norm : 0;
    ShardedTensor tensor;
    for (const Entry* call : calls) {
      const TensorView local = pairing_.candidate.values(*call);
      if (local.numel() == 0) continue;
      const std::vector<Cut>& hints = hints_[call->rank];
      std::optional<Shard> shard;
      if (call->shard && call->shard->whole == target.values.shape) {
        shard = call->shard;
      } else if (auto found = locate(local, target.values, {std::min(2 * relative, 0.1), hints})) {
        shard = std::move(found);
        remember(*call, *shard);
      } else {
        shard = likeliest(local, target.values, hints);
      }
      if (!shard) return std::nullopt;
      add_unpadded(tensor, call->rank, *shard, local);
    }
    if (tensor.pieces.empty()) return std::nullopt;
    return tensor;
  }

  /// Sets the match and the judgements, and returns the tensor that matched, if one did.
  static std::optional<ShardedTensor> match(Output& output, const Subject& subject,
                                            const ShardedTensor& tensor, const Target& target) {
    output.judgement = judge(subject, tensor, target.values, target.rule);
    output.match = output.judgement->passed() ? Match::Full : Match::Differs;
    if (output.match == Match::Full) return tensor;
    if (output.judgement->finding->cause != Cause::Unreduced) return std::nullopt;
    ShardedTensor sum = sum_of_replicas(tensor);
    Rule of_terms = target.rule;
    of_terms.allowed *= 2;
    Judgement of_sum = judge(subject, sum, target.values, of_terms);
    if (!of_sum.passed()) return std::nullopt;
    output.match = Match::Partial;
    output.of_sum = std::move(of_sum);
    return sum;
  }

  /// Whether the rank leaves the loss to others. Its model's output is then not the reference's.
  bool is_early_stage(int rank) const {
    const Entries& losses = pairing_.candidate.all(Role::Loss, step_);
    return !losses.empty() && std::ranges::count(losses, rank, &Entry::rank) == 0;
  }

  Output judge_output(const Entry& first) {
    Output output{.module = first.name};
    Entries calls;
    for (int rank = 0; rank < pairing_.candidate.world(); ++rank) {
      const auto name = pairing_.modules[rank].find(first.name);
      if (name == pairing_.modules[rank].end()) continue;
      if (first.name.empty() && is_early_stage(rank)) continue;
      std::ranges::copy(calls_of(pairing_.candidate, first, rank, name->second),
                        std::back_inserter(calls));
    }
    output.random = first.random || std::ranges::any_of(calls, &Entry::random);
    const std::optional<Target> target = target_for(first);
    if (!target) return output;
    const double usual = std::max(1e-3, 32 * unit_roundoff(pairing_.allowances.precision()));
    forward_.twin_drew_others |=
        first.random && target->noise.distance > usual * target->noise.norm;
    std::optional<ShardedTensor> tensor = place(calls, *target);
    if (!tensor) return output;
    const auto is_whole = [&](const Entry* call) { return call->shape == target->values.shape; };
    output.is_whole =
        std::ranges::all_of(calls, is_whole) &&
        ranks_of(calls).size() >= ranks_of(pairing_.candidate.all(Role::Loss, step_)).size();
    // Rows that are alike, as in a broadcast, are all placed on the first; the rest is not judged.
    const Tiling tiling(*tensor);
    for (const Cell& cell : tiling.cells()) {
      output.is_replicated |= !cell.terms.empty() && cell.terms[0].size() > 1;
      if (!cell.terms.empty()) continue;
      tensor->pieces.push_back(
          {calls[0]->rank, cell.origin, target->values.box(cell.origin, cell.shape)});
    }
    std::string name = first.name.empty() ? "the model" : first.name;
    if (first.call > 0) name += fmt::format(" (call {})", first.call + 1);
    if (const auto matched = match(output, {step_, Kind::Activation, name}, *tensor, *target)) {
      const Flips flips = find_flips(*matched, target->values, kinks_);
      forward_.flips_in_backward = std::max(forward_.flips_in_backward, flips.in_backward);
      forward_.flips_in_forward = std::max(forward_.flips_in_forward, flips.in_forward);
    } else if (output.is_whole && is_in_gathered_order(calls, *target)) {
      return {.module = output.module, .random = output.random};
    }
    return output;
  }

  /// What a model gathers has the rows in the order of the ranks, which need not be the batch's.
  bool is_in_gathered_order(const Entries& calls, const Target& target) const {
    if (!has_rows_out_of_order_) return false;
    const TensorView expected = sorted(target.values);
    return std::ranges::all_of(calls, [&](const Entry* call) {
      const TensorView values = sorted(pairing_.candidate.values(*call));
      return compare(values, expected, {.equal_nan = true}).distance() <= target.rule.allowed;
    });
  }

  void judge_named(const Entry& first) {
    const Subject subject{step_, Kind::Activation, first.name};
    Entries calls = pairing_.candidate.all(Role::Named, step_);
    std::erase_if(calls, [&](const Entry* entry) { return entry->name != first.name; });
    if (calls.empty()) {
      forward_.named.push_back(
          failure(subject, Cause::Missing, "is in the reference, but on no rank"));
      return;
    }
    const std::optional<Target> target = target_for(first);
    const std::optional<ShardedTensor> tensor = target ? place(calls, *target) : std::nullopt;
    if (!tensor || Tiling(*tensor).gap() != nullptr) {
      pairing_.checker.inconclusive(fmt::format(
          "{} was not checked, as the ranks' parts could not be placed in the reference's: add it "
          "once a step, whole or as a DTensor",
          first.name));
      return;
    }
    Output output;
    match(output, subject, *tensor, *target);
    forward_.named.push_back(std::move(output.of_sum ? *output.of_sum : *output.judgement));
  }

  /// Relative. An input may be computed, from a statistic of all rows or by a frozen model.
  double input_tolerance(const Entry& first) const {
    constexpr double kMost = 0.05;
    if (!is_floating(first.dtype)) return 0;
    const double rounding = 2 * unit_roundoff(first.dtype);
    const Entry* wide =
        pairing_.twin ? pairing_.twin->find(first.role, step_, 0, first.name) : nullptr;
    const Entry& own = *pairing_.reference.find(first.role, step_, 0, first.name);
    if (wide == nullptr || wide->shape != own.shape) return rounding;
    const double noise =
        compare(pairing_.twin->values(*wide), pairing_.reference.values(own), {.equal_nan = true})
            .relative_error();
    return std::max(rounding, std::min(8 * noise, kMost));
  }

  bool differs_by_rounding(const Entry& input, const TensorView& whole, double tolerance) const {
    const auto fits = [&](double within) {
      return locate(pairing_.candidate.values(input), whole,
                    {.tolerance = within, .reorders = true})
          .has_value();
    };
    return !fits(tolerance) && fits(kAnyOrder);
  }

  /// An input is right if the ranks' inputs, under whatever names, hold all of it between them.
  void judge_input(const Entry& first, double tolerance) {
    const bool is_positional = first.name.find_first_of("0123456789") == 0;
    const Subject subject{step_, Kind::Input, (is_positional ? "args." : "") + first.name};
    auto whole = joined(pairing_.reference, calls_of(pairing_.reference, first, 0, first.name));
    if (!whole || whole->numel() == 0) return;
    whole = imputed(*whole);
    ShardedTensor tensor{whole->shape, whole->dtype};
    std::set<int> with_others;
    ShardedTensor without_filler = tensor;
    for (const Entry* entry : pairing_.candidate.all(Role::Input, step_)) {
      if (entry->shape.size() != first.shape.size() ||
          is_floating(entry->dtype) != is_floating(first.dtype)) {
        continue;
      }
      const TensorView local = imputed(pairing_.candidate.values(*entry));
      const auto shard = locate(local, *whole, {.tolerance = tolerance, .reorders = true});
      if (shard && shard->local_shape() == local.shape) {
        remember(*entry, *shard);
        tensor.add(entry->rank, *shard, local);
        without_filler.add(entry->rank, *shard, local);
      } else if (entry->name == first.name) {
        if (shard) add_unpadded(without_filler, entry->rank, *shard, local);
        with_others.insert(entry->rank);
      }
    }
    if (!with_others.empty() && 0 < tolerance && tolerance < kAnyOrder) {
      // Features that are computed outside the models are rounded otherwise in a smaller batch.
      forward_.has_inexact_inputs |= std::ranges::any_of(with_others, [&](int rank) {
        return differs_by_rounding(*pairing_.candidate.all(Role::Input, step_, rank, first.name)[0],
                                   *whole, tolerance);
      });
      return judge_input(first, kAnyOrder);
    }
    forward_.may_differ_idly |= std::ranges::any_of(with_others, [&](int rank) {
      return pairing_.candidate.all(Role::Loss, step_, rank, "loss").size() > 1;
    });
    const Tiling tiling(tensor);
    if (tiling.gap() == nullptr) {
      has_rows_out_of_order_ |= is_out_of_order(tensor);
      const Rule rule{.allowed = tolerance * norm_of(*whole), .identical_replicas = false};
      forward_.inputs.push_back(judge(subject, tensor, *whole, rule));
    } else if (!with_others.empty() && holds_all(without_filler, *whole, tolerance)) {
      forward_.has_filler = true;
    } else if (!with_others.empty()) {
      const std::vector<int> ranks(with_others.begin(), with_others.end());
      forward_.inputs.push_back(failure(
          subject, Cause::Unknown,
          fmt::format(
              "holds other data on {} than in the reference, so the runs cannot be compared: "
              "give both the same global batch",
              list_ranks(ranks)),
          ranks));
    } else if (!tensor.pieces.empty() && !repeats_what_is_held(tiling, tensor, *whole)) {
      forward_.inputs.push_back(failure(
          subject, Cause::Missing,
          fmt::format("reached no rank in {}, so the runs saw other data: deal out the whole batch",
                      tiling.gap()->text())));
    }
  }

  /// Equal samples, such as masks, are all placed on the first of them.
  static bool repeats_what_is_held(const Tiling& tiling, const ShardedTensor& tensor,
                                   const TensorView& whole) {
    Shape row = tiling.gap()->shape;
    if (!row.empty()) row[0] = 1;
    const TensorView lacking = whole.box(tiling.gap()->origin, row);
    return std::ranges::any_of(tensor.pieces, [&](const Piece& piece) {
      return locate(lacking, piece.values, {}).has_value();
    });
  }

  bool only_sums_last_output(double loss) const {
    const Entries outputs = wanted(Role::Activation);
    // A vector is as a rule of losses that the model has computed.
    if (outputs.back()->shape.size() < 2) return false;
    const Entries calls = calls_of(pairing_.reference, *outputs.back(), 0, outputs.back()->name);
    const double sum = to_doubles(sum_of(pairing_.reference, calls))[0];
    const double rounding = std::sqrt(unit_roundoff(calls[0]->dtype));
    const int64_t each = element_count(calls[0]->shape);
    return std::ranges::any_of(Shape{1, each, each * std::ssize(calls)}, [&](int64_t count) {
      return std::abs(sum / static_cast<double>(count) - loss) <= rounding * std::abs(loss);
    });
  }

  /// Ranks and microbatches may each hold the loss, a share of it, or a mean over their own data.
  void judge_loss() {
    const Entries& ours = pairing_.candidate.all(Role::Loss, step_);
    const Entries& theirs = pairing_.reference.all(Role::Loss, step_);
    forward_.drew_unseen =
        std::ranges::any_of(ours, &Entry::random) || std::ranges::any_of(theirs, &Entry::random);
    if (ours.empty() || theirs.empty()) return;
    forward_.loss_drew_others = drew_others(ours, theirs);
    const TensorView reference = sum_of(pairing_.reference, theirs);
    const double expected = to_doubles(reference)[0];
    if (!forward_.outputs.empty() && forward_.outputs.back().match == Match::Differs)
      forward_.is_loss_blind = only_sums_last_output(expected);
    const double sum = to_doubles(sum_of(pairing_.candidate, ours))[0];
    double nearest = sum;
    for (const int64_t copies : divisors(std::ssize(ours))) {
      for (const int64_t shares : divisors(std::ssize(theirs) * pairing_.candidate.world())) {
        const double loss = sum / copies * shares;
        if (std::abs(loss - expected) < std::abs(nearest - expected)) nearest = loss;
      }
    }
    std::optional<TensorView> in_twin;
    if (pairing_.twin && pairing_.twin->all(Role::Loss, step_).size() == theirs.size()) {
      in_twin = sum_of(*pairing_.twin, pairing_.twin->all(Role::Loss, step_));
    }
    const Allowances& allowances = pairing_.allowances;
    const Rule rule = allowances.rule(allowances.noise(reference, in_twin), 1,
                                      2 * unit_roundoff(theirs[0]->dtype));
    ShardedTensor loss{.dtype = DType::Float64};
    for (const Entry* entry : ours) {
      loss.pieces.push_back({entry->rank, {}, view_of_doubles({nearest}, {})});
    }
    forward_.loss = judge({step_, Kind::Loss, "loss"}, loss, reference, rule);
  }

  const Pairing& pairing_;
  int step_;
  /// For each rank.
  std::vector<std::vector<Cut>> hints_;
  std::vector<Kink> kinks_;
  bool has_rows_out_of_order_ = false;
  Forward forward_;
};

}  // namespace

Forward judge_forward(const Pairing& pairing, int step) {
  return ForwardJudge(pairing, step).run();
}

}  // namespace rankwise::recording
