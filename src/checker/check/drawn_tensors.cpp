#include "checker/check/drawn_tensors.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <iterator>
#include <set>

#include "checker/align/locate.h"
#include "checker/check/first_values.h"
#include "checker/judge/permutation.h"
#include "checker/judge/tiling.h"
#include "common/base/text.h"
#include "common/numeric/convert.h"
#include "common/weights/names.h"

namespace rankwise::check {
namespace {

/// Fewer may be the same by chance.
constexpr int64_t kFewestElements = 4;

/// NaN where they are known to be drawn: from one seed, those would pass for the ones that are set.
TensorView fixed_values(const RunLog& probe, const Entry& start) {
  if (!start.fields.contains("drawn")) return probe.values(start);
  std::vector<double> values = to_doubles(probe.values(start));
  std::ranges::transform(
      values, to_doubles(probe.values(start.fields["drawn"].get<StoredTensor>())), values.begin(),
      [](double value, double is_drawn) { return is_drawn != 0 ? NAN : value; });
  return view_of_doubles(std::move(values), start.tensor().shape);
}

/// How many values both have, wherever they lie.
int64_t count_of_shared(const TensorView& a, const TensorView& b) {
  const auto in_order = [](const TensorView& tensor) {
    std::vector<double> values = to_doubles(tensor);
    std::erase_if(values, [](double value) { return std::isnan(value); });
    std::ranges::sort(values);
    return values;
  };
  std::vector<double> shared;
  std::ranges::set_intersection(in_order(a), in_order(b), std::back_inserter(shared));
  return std::ssize(shared);
}

std::vector<int> ranks_with_blank_shards(const RunLog& probe, const Entry& start,
                                         const ShardedTensor& theirs) {
  // A drawn mask may have a smaller run of one value.
  constexpr int64_t kFewestBlank = 16;
  std::set<int> ranks;
  if (start.tensor().shape != theirs.shape) return {};
  for (const Piece& piece : theirs.pieces) {
    const TensorView& values = piece.values;
    if (values.shape != theirs.shape && values.numel() >= kFewestBlank && is_constant(values) &&
        !is_constant(probe.values(start).box(piece.origin, values.shape)))
      ranks.insert(piece.rank);
  }
  return {ranks.begin(), ranks.end()};
}

bool share_a_rank(const WholeTensor& a, const WholeTensor& b) {
  const auto rank = [](const Location& location) { return location.local->rank; };
  return std::ranges::find_first_of(a.locations, b.locations, {}, rank, rank) != a.locations.end();
}

/// The stages of a pipeline each draw their own, of layers that one process clones.
bool are_layers_of_other_stages(const WholeTensor& a, const WholeTensor& b) {
  return a.start->fields.at("model") == b.start->fields.at("model") && !share_a_rank(a, b);
}

}  // namespace

std::optional<Judgement> DrawnTensors::find_fault(const Subject& subject, const WholeTensor& whole,
                                                  const ShardedTensor& theirs) {
  const Drawn drawn{subject, whole, theirs, Tiling(theirs).read_all()};
  if (auto fault = find_undrawn(drawn)) return fault;
  if (auto fault = find_overwritten(drawn)) return fault;
  if (auto fault = find_equal_shards(drawn)) return fault;
  // The digest of a flat span says nothing of its tensor's.
  if (!is_floating(theirs.dtype) || drawn.values.numel() < kFewestElements ||
      whole.start->fields.contains("span"))
    return std::nullopt;
  if (auto fault = find_lost_copy(drawn)) return fault;
  return find_false_copy(drawn);
}

std::optional<Judgement> DrawnTensors::find_undrawn(const Drawn& drawn) const {
  const auto& [subject, whole, theirs, values] = drawn;
  const Entry& start = *whole.start;
  const Entry* own = runs_.reference().find(Role::Weight, 0, whole.rank(), whole.name());
  if (own == nullptr || own->tensor().digest != start.tensor().digest) return std::nullopt;
  if (start.is("varies") && values.numel() > 1 && is_constant(values)) {
    return failure(
        subject, Cause::Unknown,
        "has one value throughout, where the reference draws it: it was never initialised",
        holders_of(theirs));
  }
  if (const std::vector<int> ranks = ranks_with_blank_shards(runs_.guide.probe, start, theirs);
      !ranks.empty()) {
    return failure(subject, Cause::Unknown,
                   "has one value throughout a shard that the reference draws: it was never "
                   "initialised",
                   ranks);
  }
  const int64_t fixed = start.fields.value("fixed", int64_t{0});
  if (fixed == 0) return std::nullopt;
  const Tolerance near{.rtol = std::max(kAnyOrder, 2 * unit_roundoff(theirs.dtype))};
  const TensorView expected = fixed_values(runs_.guide.probe, start);
  if (values.numel() - compare(values, expected, near).outside >= fixed) return std::nullopt;
  if (may_hold_gathered_rows(runs_, whole) && count_of_shared(values, expected) >= fixed) {
    runs_.checker.inconclusive(rows_in_another_order(whole));
    return std::nullopt;
  }
  return failure(subject, Cause::Unknown,
                 fmt::format("lacks what the reference loads or sets in {} of its elements",
                             with_commas(fixed)),
                 holders_of(theirs));
}

/// As where each shard clears its own first row, for a padding index that only one of them holds.
std::optional<Judgement> DrawnTensors::find_overwritten(const Drawn& drawn) const {
  const Entry& start = *drawn.whole.start;
  const auto fixed_in = [](const Entry& it) { return it.fields.value("fixed", int64_t{0}); };
  int64_t fixed_in_run = 0;
  for (const Location& location : drawn.whole.locations) fixed_in_run += fixed_in(*location.local);
  if (!start.fields.contains("drawn") || start.fields.contains("span") ||
      fixed_in_run <= fixed_in(start))
    return std::nullopt;
  const std::vector<double> own = to_doubles(runs_.guide.probe.values(start));
  const std::vector<double> fixed = to_doubles(fixed_values(runs_.guide.probe, start));
  const std::vector<double> theirs = to_doubles(drawn.values);
  std::set<double> telling;
  std::ranges::copy_if(fixed, std::inserter(telling, telling.end()),
                       [](double it) { return !std::isnan(it); });
  for (size_t i = 0; i < own.size(); ++i) {
    if (std::isnan(fixed[i])) telling.erase(own[i]);
  }
  int64_t overwritten = 0;
  for (size_t i = 0; i < own.size(); ++i)
    overwritten += std::isnan(fixed[i]) && !std::isnan(theirs[i]) && telling.contains(theirs[i]);
  // In 16 bits, a few draws may hit such a value by chance.
  const int64_t fewest = size_of(drawn.theirs.dtype) > 2 ? 1 : kFewestElements;
  if (overwritten < std::max(fewest, fixed_in(start) / 2)) return std::nullopt;
  return failure(
      drawn.subject, Cause::Unknown,
      fmt::format(
          "is set in {} that the reference draws. Let only the shard that holds an element set it",
          counted(overwritten, "element")),
      holders_of(drawn.theirs));
}

/// Ranks that draw their shards from one seed train copies of one narrower layer.
std::optional<Judgement> DrawnTensors::find_equal_shards(const Drawn& drawn) const {
  for (const Piece& a : drawn.theirs.pieces) {
    for (const Piece& b : drawn.theirs.pieces) {
      if (a.rank >= b.rank || a.origin == b.origin) continue;
      // Uneven shards from one seed begin alike.
      Shape extent = common_extent(a.values.shape, b.values.shape);
      if (a.values.shape != b.values.shape) extent[0] = (extent[0] + 1) / 2;
      const TensorView first = a.values.box(Shape(extent.size()), extent);
      if (first.numel() < kFewestElements ||
          !identical(first, b.values.box(Shape(extent.size()), extent)) || is_constant(first))
        continue;
      // The reference may repeat itself on purpose.
      const TensorView own = runs_.guide.probe.values(*drawn.whole.start);
      if (own.shape == drawn.theirs.shape &&
          identical(own.box(a.origin, extent), own.box(b.origin, extent)))
        continue;
      return failure(
          drawn.subject, Cause::Unknown,
          fmt::format(
              "has the same values in the shards of ranks {} and {}: they were drawn from one seed",
              a.rank, b.rank),
          {a.rank, b.rank});
    }
  }
  return std::nullopt;
}

/// As a moving average or a target network that is drawn on its own.
std::optional<Judgement> DrawnTensors::find_lost_copy(const Drawn& drawn) {
  const WholeTensor& whole = drawn.whole;
  const auto [known, is_new] =
      originals_.try_emplace({whole.rank(), whole.start->tensor().digest}, &whole);
  const WholeTensor& original = *known->second;
  if (is_new || starts_as(drawn, original)) return std::nullopt;
  const std::string name = without_wrappers(original.name());
  if (are_layers_of_other_stages(whole, original)) {
    runs_.checker.unchecked(
        "the first value of " + drawn.subject.name,
        fmt::format("the reference copies it from {}, which lies on other ranks", name));
    return std::nullopt;
  }
  return failure(
      drawn.subject, Cause::Unknown,
      fmt::format("is not a copy of {}, as it is in the reference. Copy it once that is drawn",
                  name),
      holders_of(drawn.theirs));
}

/// As experts or stages that their ranks draw from one seed.
std::optional<Judgement> DrawnTensors::find_false_copy(const Drawn& drawn) {
  const auto& [subject, whole, theirs, values] = drawn;
  if (is_constant(values)) return std::nullopt;
  std::vector<double> head(kFewestElements);
  to_doubles(values, head);
  // A copy in another dtype has another digest.
  const StoredTensor& own = whole.start->tensor();
  auto& lookalikes = lookalikes_[fmt::format("{} {} {} {}", whole.rank(),
                                             static_cast<int>(own.dtype), own.shape, head)];
  const auto other = std::ranges::find_if(lookalikes, [&](const WholeTensor* it) {
    return it->start->tensor().digest != own.digest && starts_as(drawn, *it);
  });
  if (other == lookalikes.end()) {
    lookalikes.push_back(&whole);
    return std::nullopt;
  }
  return failure(
      subject, Cause::Unknown,
      fmt::format("has the same values as {}, which it has not in the reference: {}",
                  without_wrappers((*other)->name()),
                  share_a_rank(whole, **other) ? "one is a copy, or both were drawn from one seed"
                                               : "their ranks drew them from one seed"),
      holders_of(theirs));
}

bool DrawnTensors::starts_as(const Drawn& drawn, const WholeTensor& other) const {
  const ShardedTensor others = runs_.guide.map.read(other, other.role, 0);
  const auto in_order = [&](const TensorView& values) {
    return drawn.whole.is_guess || other.is_guess ? sorted(values) : values;
  };
  return compare(in_order(drawn.values), in_order(Tiling(others).read_all()),
                 Tolerance::rounding(drawn.theirs.dtype, others.dtype))
             .outside == 0;
}

}  // namespace rankwise::check
