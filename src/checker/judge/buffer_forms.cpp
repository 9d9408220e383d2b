#include "checker/judge/buffer_forms.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "checker/judge/tiling.h"
#include "common/numeric/convert.h"

namespace rankwise {
namespace {

using Values = std::vector<double>;

void add_multiple(Values& sum, double factor, const TensorView& term) {
  std::ranges::transform(sum, to_doubles(term), sum.begin(),
                         [&](double a, double b) { return a + factor * b; });
}

/// The distinct replicas, each with how many ranks hold it. None of a tensor that is sharded.
std::vector<std::pair<TensorView, int>> replicas_of(const ShardedTensor& tensor) {
  std::vector<std::pair<TensorView, int>> replicas;
  for (const Piece& piece : tensor.pieces) {
    if (piece.values.shape != tensor.shape || piece.term != 0) return {};
    const auto same = std::ranges::find_if(
        replicas, [&](const auto& known) { return identical(known.first, piece.values); });
    ++(same == replicas.end() ? replicas.emplace_back(piece.values, 0) : *same).second;
  }
  return replicas;
}

bool is_whole(const TensorView& values) {
  return std::ranges::all_of(to_doubles(values), [](double n) { return n == std::trunc(n); });
}

/// Each rank has counted its own rows, from zero or from a state that all shared.
std::optional<TensorView> as_tally(const BufferHistory& history, const TensorView& reference,
                                   double allowed) {
  const auto replicas = replicas_of(history.states.back());
  // Only counts agree by chance. Other values do because a mean was taken, in place of the sum.
  if (replicas.empty() || (replicas.size() == 1 && !is_whole(replicas[0].first)))
    return std::nullopt;
  std::vector<TensorView> agreed;
  for (size_t i = 0; i + 1 < history.states.size(); ++i) {
    const auto shared = replicas_of(history.states[i]);
    if (shared.size() == 1) agreed.push_back(shared[0].first);
  }
  // Where one rank has it all, the others have missed an update, unless they count rare events.
  const bool may_be_rare = is_whole(reference) && std::ranges::all_of(agreed, [&](const auto& it) {
                             return identical(it, agreed[0]);
                           });
  const auto has_all = [&](const auto& replica) {
    return compare(replica.first, reference, {.equal_nan = true}).distance() <= allowed;
  };
  if (!may_be_rare && std::ranges::any_of(replicas, has_all)) return std::nullopt;
  std::vector<std::optional<TensorView>> starts = {std::nullopt};
  starts.insert(starts.end(), agreed.begin(), agreed.end());
  int copies = 0;
  for (const auto& [values, holders] : replicas) copies = std::gcd(copies, holders);
  // Peers that split the model count the same rows.
  for (int peers = 1; peers <= copies; ++peers) {
    const int parts = static_cast<int>(history.states.back().pieces.size()) / peers;
    if (copies % peers != 0 || parts < 2) continue;
    Values sum(reference.numel());
    for (const auto& [values, holders] : replicas)
      add_multiple(sum, static_cast<double>(holders) / peers, values);
    for (const auto& start : starts) {
      Values total = sum;
      if (start) add_multiple(total, 1 - parts, *start);
      TensorView values = view_of_doubles(std::move(total), reference.shape);
      if (compare(values, reference, {.equal_nan = true}).distance() <= allowed) return values;
    }
  }
  return std::nullopt;
}

/// DDP gives all ranks the first one's count, which is right if each counts as many rows.
std::optional<TensorView> as_broadcast_count(const BufferHistory& history,
                                             const TensorView& reference) {
  const std::vector<Piece>& pieces = history.states.back().pieces;
  if (pieces.size() != 1 || reference.numel() != 1 || !is_whole(pieces[0].values))
    return std::nullopt;
  TensorView total = scaled(pieces[0].values, history.world);
  return compare(total, reference).outside == 0 ? std::optional(total) : std::nullopt;
}

/// Each rank has kept the greatest value of its own rows or, with `std::less`, the least.
template <typename Order>
std::optional<TensorView> as_extreme(const BufferHistory& history, const TensorView& reference,
                                     double allowed, Order is_beyond) {
  const ShardedTensor& now = history.states.back();
  const ShardedTensor& before = history.states.at(history.states.size() - 2);
  if (replicas_of(now).size() < 2 || replicas_of(before).empty()) return std::nullopt;
  Values extreme = to_doubles(now.pieces[0].values);
  for (const Piece& piece : now.pieces) {
    const Values own = to_doubles(piece.values);
    // A running extreme never falls back, unlike a mean, of which one rank's may be right by luck.
    const auto old = std::ranges::find(before.pieces, piece.rank, &Piece::rank);
    if (old == before.pieces.end() ||
        !std::ranges::equal(to_doubles(old->values), own, std::not_fn(is_beyond)))
      return std::nullopt;
    std::ranges::transform(extreme, own, extreme.begin(),
                           [&](double a, double b) { return is_beyond(b, a) ? b : a; });
  }
  TensorView values = view_of_doubles(std::move(extreme), reference.shape);
  if (compare(values, reference, {.equal_nan = true}).distance() <= allowed) return values;
  return std::nullopt;
}

TensorView slice(const TensorView& values, size_t dim, int64_t index) {
  Shape origin(values.shape.size());
  Shape extent = values.shape;
  origin[dim] = index;
  extent[dim] = 1;
  return values.box(origin, extent);
}

/// The indices along `dim` at which the two are not the same.
Shape differing(const TensorView& a, const TensorView& b, size_t dim) {
  Shape indices;
  for (int64_t i = 0; i < a.shape[dim]; ++i) {
    if (compare(slice(a, dim, i), slice(b, dim, i), {.equal_nan = true}).outside > 0)
      indices.push_back(i);
  }
  return indices;
}

/// `values`, with each slice along `dim` moved to the place of the reference's nearest.
std::optional<TensorView> reordered(const TensorView& values, const TensorView& reference,
                                    size_t dim, double allowed) {
  ShardedTensor moved{values.shape, values.dtype};
  Shape origin(values.shape.size());
  const Shape places = differing(values, reference, dim);
  Shape unused = places;
  double squares = 0;
  for (int64_t& at = origin[dim]; at < values.shape[dim]; ++at) {
    int64_t from = at;
    if (std::ranges::binary_search(places, at)) {
      const auto distance = [&](int64_t i) {
        return compare(slice(values, dim, i), slice(reference, dim, at)).distance();
      };
      const auto nearest = std::ranges::min_element(unused, {}, distance);
      from = *nearest;
      unused.erase(nearest);
      squares += std::pow(distance(from), 2);
      if (!(std::sqrt(squares) <= allowed)) return std::nullopt;
    }
    moved.pieces.push_back({.origin = origin, .values = slice(values, dim, from)});
  }
  return Tiling(moved).read_all();
}

/// Whether `now` is `before`, moved along `dim` to make room for at most `most` slices at one end.
bool is_shifted(const TensorView& now, const TensorView& before, size_t dim, int64_t most) {
  const Shape first(now.shape.size());
  for (int64_t by = 1; by <= std::min(most, now.shape[dim] - 1); ++by) {
    Shape later = first;
    Shape kept = now.shape;
    later[dim] = by;
    kept[dim] -= by;
    if (identical(now.box(later, kept), before.box(first, kept)) ||
        identical(now.box(first, kept), before.box(later, kept)))
      return true;
  }
  return false;
}

/// A step writes one slice of a queue for each row, in the order in which the rows were gathered.
std::optional<TensorView> as_queue(const BufferHistory& history, const TensorView& reference,
                                   double allowed) {
  const auto now = replicas_of(history.states.back());
  const auto before = replicas_of(history.states.at(history.states.size() - 2));
  if (now.size() != 1 || before.size() != 1) return std::nullopt;
  for (size_t dim = 0; dim < reference.shape.size(); ++dim) {
    const int64_t written = std::ssize(differing(now[0].first, before[0].first, dim));
    // Statistics are rewritten whole, and so is a queue of just the last batch.
    const bool has_room =
        written == history.rows || written < std::min(history.rows, reference.shape[dim]);
    if (!has_room && !is_shifted(now[0].first, before[0].first, dim, history.rows)) continue;
    if (auto values = reordered(now[0].first, reference, dim, allowed)) return values;
  }
  return std::nullopt;
}

}  // namespace

std::optional<RestatedBuffer> restate(const BufferHistory& history, const TensorView& reference,
                                      double allowed) {
  if (history.states.back().shape != reference.shape) return std::nullopt;
  const auto unreduced = [](TensorView values, const std::string& reduction) {
    return RestatedBuffer{std::move(values), " on each rank",
                          "only the ranks' " + reduction +
                              " is the reference's, so reduce it before it is read or saved"};
  };
  if (auto total = as_tally(history, reference, allowed)) return unreduced(*total, "sum");
  if (auto total = as_broadcast_count(history, reference)) return unreduced(*total, "sum");
  if (auto greatest = as_extreme(history, reference, allowed, std::greater()))
    return unreduced(*greatest, "maximum");
  if (auto least = as_extreme(history, reference, allowed, std::less()))
    return unreduced(*least, "minimum");
  if (auto queue = as_queue(history, reference, allowed)) {
    return RestatedBuffer{std::move(*queue), "'s order",
                          "it holds the reference's rows in another order, as a queue may, and a "
                          "table with a row for each example may not"};
  }
  return std::nullopt;
}

std::optional<Judgement> judge_restated(Checker& checker, const Subject& subject,
                                        const BufferHistory& history, const TensorView& reference,
                                        double allowed) {
  const auto restated = restate(history, reference, allowed);
  if (!restated) return std::nullopt;
  checker.unchecked(subject.name + restated->unchecked, restated->why);
  return judge(subject, ShardedTensor::of(restated->values), reference, {.allowed = allowed});
}

}  // namespace rankwise
