#include "checker/align/locate.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <random>

#include "common/numeric/compare.h"
#include "common/numeric/element.h"
#include "common/numeric/walk.h"
#include "common/sharding/shares.h"

namespace rankwise {
namespace {

constexpr int64_t kSamples = 512;
constexpr int64_t kMostCombinations = 1 << 14;
constexpr int64_t kMostSliceComparisons = 1 << 24;
constexpr int64_t kNoBlocks = INT64_MAX;

/// For each index of a dimension of the local tensor, the index in the whole.
using IndexMap = std::vector<int64_t>;
using IndexMaps = std::vector<const IndexMap*>;

IndexMap indices_of(const std::vector<Range>& ranges) {
  IndexMap map;
  for (const Range& range : ranges) {
    for (int64_t index = range.begin; index < range.end; ++index) map.push_back(index);
  }
  return map;
}

Shard shard_of(const Shape& whole, const IndexMaps& maps) {
  Shard shard{.whole = whole};
  for (const IndexMap* map : maps) {
    auto& ranges = shard.ranges.emplace_back();
    for (const int64_t index : *map) {
      if (ranges.empty() || ranges.back().end != index) ranges.push_back({index, index});
      ++ranges.back().end;
    }
  }
  return shard;
}

/// The ways in which people take `local` indices out of `whole`.
std::vector<IndexMap> usual_cuts(int64_t local, int64_t whole, const std::vector<Cut>& hints,
                                 bool may_reorder) {
  std::vector<IndexMap> maps;
  if (local == whole) maps.push_back(indices_of({{0, whole}}));
  if (local == whole && !may_reorder) return maps;
  for (const Cut& hint : hints) {
    if (hint.local == local && hint.whole == whole) maps.push_back(indices_of(hint.ranges));
  }
  if (local >= whole) return maps;
  for (int64_t begin = 0; begin + local <= whole; begin += local) {
    maps.push_back(indices_of({{begin, begin + local}}));
    // Uneven shares: the smaller ones count from the end.
    if (whole % local != 0) maps.push_back(indices_of({{whole - begin - local, whole - begin}}));
  }
  if (whole % local != 0) return maps;
  const int holders = static_cast<int>(whole / local);
  // Fused pairs, triples and an LSTM's gates; and blocks of one index each, as a sampler deals.
  for (const int64_t blocks : {int64_t{2}, int64_t{3}, int64_t{4}, local}) {
    if (local % blocks != 0 || blocks == 1) continue;
    for (int holder = 0; holder < holders; ++holder) {
      const Split split{.axis = {holders}, .blocks = static_cast<int>(blocks)};
      maps.push_back(indices_of(narrowed(whole_shard({whole}), split, holder).ranges[0]));
    }
  }
  return maps;
}

/// Calls `visit` with one map for each dimension in every way, until it returns true.
void for_each_combination(const std::vector<std::vector<IndexMap>>& options,
                          const std::function<bool(const IndexMaps&)>& visit) {
  Shape counts;
  int64_t total = 1;
  for (const auto& along : options) {
    counts.push_back(std::ssize(along));
    total = std::min(total * counts.back(), kMostCombinations);
  }
  IndexMaps maps(options.size());
  for (int64_t number = 0; number < total; ++number) {
    const Shape choice = unravel(number, counts);
    for (size_t dim = 0; dim < maps.size(); ++dim) maps[dim] = &options[dim][choice[dim]];
    if (visit(maps)) return;
  }
}

/// The same elements of the local tensor and, under some index maps, of the whole.
class Sample {
 public:
  /// It lies in the box of shape `extent` at the local tensor's origin.
  Sample(const TensorView& local, const TensorView& whole, const Shape& extent)
      : local_(local), whole_(whole) {
    const int64_t count = element_count(extent);
    std::mt19937_64 engine;
    for (int64_t i = 0; i < std::min(count, kSamples); ++i) {
      const int64_t position = count <= kSamples ? i : static_cast<int64_t>(engine() % count);
      const Shape& index = indices_.emplace_back(unravel(position, extent));
      offsets_.push_back(
          std::inner_product(index.begin(), index.end(), local.strides.begin(), int64_t{0}));
    }
  }

  /// `shift` moves the sample by so many elements of storage.
  double squares(int64_t shift = 0) const {
    double sum = 0;
    for (const int64_t offset : offsets_) {
      const double value = read(local_, offset + shift);
      if (std::isfinite(value)) sum += value * value;
    }
    return sum;
  }

  /// Gives up above `limit`.
  double squared_distance(const IndexMaps& maps, double limit, int64_t local_shift = 0,
                          int64_t whole_shift = 0) const {
    double sum = 0;
    for_each_pair(maps, local_shift, whole_shift, [&](double ours, double theirs) {
      if (ours != theirs) sum += (ours - theirs) * (ours - theirs);
      return sum <= limit;
    });
    return sum;
  }

  double cosine(const IndexMaps& maps) const {
    double dot = 0;
    double our_squares = 0;
    double their_squares = 0;
    for_each_pair(maps, 0, 0, [&](double ours, double theirs) {
      if (!std::isfinite(ours * theirs)) return true;
      dot += ours * theirs;
      our_squares += ours * ours;
      their_squares += theirs * theirs;
      return true;
    });
    return dot == 0 ? 0 : dot / std::sqrt(our_squares * their_squares);
  }

 private:
  static double read(const TensorView& view, int64_t offset) {
    const auto width = static_cast<int64_t>(size_of(view.dtype));
    return static_cast<double>(element_value(view.data + offset * width, view.dtype));
  }

  template <typename Visit>
  void for_each_pair(const IndexMaps& maps, int64_t local_shift, int64_t whole_shift,
                     Visit visit) const {
    for (size_t i = 0; i < indices_.size(); ++i) {
      int64_t offset = whole_shift;
      bool is_padding = false;
      for (size_t dim = 0; dim < maps.size() && !is_padding; ++dim) {
        is_padding = indices_[i][dim] >= std::ssize(*maps[dim]);
        if (!is_padding) offset += (*maps[dim])[indices_[i][dim]] * whole_.strides[dim];
      }
      if (is_padding) continue;
      if (!visit(read(local_, offsets_[i] + local_shift), read(whole_, offset))) return;
    }
  }

  const TensorView& local_;
  const TensorView& whole_;
  std::vector<Shape> indices_;
  std::vector<int64_t> offsets_;
};

/// Matches each of `local` slices with one of `whole`, in runs that are as long as can be.
std::optional<IndexMap> match_slices(int64_t local, int64_t whole,
                                     const std::function<bool(int64_t, int64_t)>& same,
                                     const std::function<bool(int64_t)>& is_blank) {
  IndexMap map;
  std::vector<bool> taken(whole);
  int64_t comparisons = 0;
  while (std::ssize(map) < local && comparisons < kMostSliceComparisons) {
    const int64_t first = std::ssize(map);
    Range best;
    for (int64_t begin = 0; begin + best.size() < whole && first + best.size() < local; ++begin) {
      int64_t end = begin;
      while (end < whole && first + end - begin < local && !taken[end] &&
             same(first + end - begin, end)) {
        ++end;
      }
      comparisons += end - begin + 1;
      if (end - begin > best.size()) best = {begin, end};
      if (comparisons >= kMostSliceComparisons) break;
    }
    if (best.size() == 0) break;
    for (int64_t index = best.begin; index < best.end; ++index) {
      map.push_back(index);
      taken[index] = true;
    }
    // Padding of zeros must not be taken for a row of zeros, such as an embedding's for no token.
    const int64_t next = std::ssize(map);
    if (best.end == whole && first == 0 && next < local && is_blank(next)) break;
  }
  const bool ends_in_padding = !map.empty() && map.back() == whole - 1;
  if (std::ssize(map) < local && !ends_in_padding) return std::nullopt;
  return map;
}

std::vector<std::vector<IndexMap>> usual_options(const Shape& local, const Shape& whole,
                                                 const std::vector<Cut>& hints) {
  std::vector<std::vector<IndexMap>> options;
  options.reserve(local.size());
  for (size_t dim = 0; dim < local.size(); ++dim) {
    options.push_back(usual_cuts(local[dim], whole[dim], hints, dim == 0));
  }
  return options;
}

/// Lets dimension `free` hold any indices, and the others their usual ones.
std::optional<Shard> locate_slices(const TensorView& local, const TensorView& whole, size_t free,
                                   std::vector<std::vector<IndexMap>> options, double tolerance) {
  Shape slice = local.shape;
  slice[free] = 1;
  const Sample sample(local, whole, slice);
  options[free] = {{0}};
  std::vector<double> limits;
  std::optional<Shard> found;
  for_each_combination(options, [&](const IndexMaps& maps) {
    const auto same = [&](int64_t ours, int64_t theirs) {
      while (std::ssize(limits) <= ours) {
        const int64_t shift = std::ssize(limits) * local.strides[free];
        limits.push_back(tolerance == 0 ? 0 : tolerance * tolerance * sample.squares(shift));
      }
      return sample.squared_distance(maps, limits[ours], ours * local.strides[free],
                                     theirs * whole.strides[free]) <= limits[ours];
    };
    const auto is_blank = [&](int64_t ours) {
      return sample.squares(ours * local.strides[free]) == 0;
    };
    const auto map = match_slices(local.shape[free], whole.shape[free], same, is_blank);
    if (!map) return false;
    IndexMaps complete = maps;
    complete[free] = &*map;
    found = shard_of(whole.shape, complete);
    return true;
  });
  return found;
}

bool could_be_part(const TensorView& local, const TensorView& whole) {
  return local.shape.size() == whole.shape.size() && local.numel() > 0 && whole.numel() > 0;
}

template <typename Measure>
auto under_shard(const Shard& shard, Measure measure) {
  std::vector<IndexMap> owned;
  owned.reserve(shard.ranges.size());
  IndexMaps maps;
  for (const auto& ranges : shard.ranges) maps.push_back(&owned.emplace_back(indices_of(ranges)));
  return measure(maps);
}

}  // namespace

std::vector<Cut> cuts_of(const Shard& shard, const Shape& local) {
  std::vector<Cut> cuts;
  for (size_t dim = 0; dim < local.size(); ++dim) {
    const int64_t whole = shard.whole[dim];
    if (local[dim] == whole && shard.ranges[dim].size() <= 1) continue;
    cuts.push_back({whole, local[dim], shard.ranges[dim]});
  }
  return cuts;
}

std::optional<Shard> cut_like(const std::vector<Cut>& cuts, const Shape& local,
                              const Shape& whole) {
  if (local.size() != whole.size()) return std::nullopt;
  Shard shard = whole_shard(whole);
  for (size_t dim = 0; dim < whole.size(); ++dim) {
    if (local[dim] == whole[dim]) continue;
    const auto blocks_of = [&](const Cut& cut) {
      const int64_t blocks = whole[dim] / cut.whole;
      const bool fits = blocks * cut.whole == whole[dim] && blocks * cut.local == local[dim];
      return fits ? blocks : kNoBlocks;
    };
    const auto cut = std::ranges::min_element(cuts, {}, blocks_of);
    if (cut == cuts.end() || blocks_of(*cut) == kNoBlocks) return std::nullopt;
    shard.ranges[dim].clear();
    for (int64_t begin = 0; begin < whole[dim]; begin += cut->whole) {
      for (const Range& range : cut->ranges)
        shard.ranges[dim].push_back({begin + range.begin, begin + range.end});
    }
    // Padding can only be left out at the end.
    if (blocks_of(*cut) > 1 && shard.local_shape()[dim] != local[dim]) return std::nullopt;
  }
  return shard;
}

std::optional<Shard> locate(const TensorView& local, const TensorView& whole,
                            const Search& search) {
  if (!could_be_part(local, whole)) return std::nullopt;
  const auto options = usual_options(local.shape, whole.shape, search.hints);
  const Sample sample(local, whole, local.shape);
  double least = search.tolerance * search.tolerance * sample.squares();
  std::optional<Shard> found;
  for_each_combination(options, [&](const IndexMaps& maps) {
    const double distance = sample.squared_distance(maps, least);
    if (found ? distance < least : distance <= least) {
      least = distance;
      found = shard_of(whole.shape, maps);
    }
    return found && least == 0;
  });
  for (size_t dim = 0; dim < options.size() && !found; ++dim) {
    if (local.shape[dim] == whole.shape[dim] && (dim > 0 || !search.reorders)) continue;
    found = locate_slices(local, whole, dim, options, search.tolerance);
  }
  return found;
}

std::optional<Shard> likeliest(const TensorView& local, const TensorView& whole,
                               const std::vector<Cut>& hints) {
  if (!could_be_part(local, whole)) return std::nullopt;
  const Sample sample(local, whole, local.shape);
  double greatest = -1;
  std::optional<Shard> found;
  for_each_combination(usual_options(local.shape, whole.shape, hints), [&](const IndexMaps& maps) {
    if (const double cosine = std::abs(sample.cosine(maps)); cosine > greatest) {
      greatest = cosine;
      found = shard_of(whole.shape, maps);
    }
    return false;
  });
  return found;
}

bool is_constant(const TensorView& values) {
  TensorView first = values;
  std::ranges::fill(first.strides, 0);
  return values.numel() == 0 || compare(values, first, {.equal_nan = true}).outside == 0;
}

bool resembles(const TensorView& local, const TensorView& whole, const Shard& shard,
               double tolerance) {
  const Sample sample(local, whole, local.shape);
  const double limit = tolerance * tolerance * sample.squares();
  return under_shard(
      shard, [&](const IndexMaps& maps) { return sample.squared_distance(maps, limit) <= limit; });
}

double likeness(const TensorView& local, const TensorView& whole, const Shard& shard) {
  const Sample sample(local, whole, local.shape);
  return under_shard(shard, [&](const IndexMaps& maps) { return sample.cosine(maps); });
}

void add_unpadded(ShardedTensor& tensor, int rank, const Shard& shard, const TensorView& local) {
  tensor.add(rank, shard, local.box(Shape(local.shape.size()), shard.local_shape()));
}

}  // namespace rankwise
