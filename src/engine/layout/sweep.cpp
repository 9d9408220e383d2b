#include "engine/layout/sweep.h"

#include <algorithm>
#include <array>
#include <bit>
#include <bitset>
#include <functional>

#include "common/base/fail.h"

namespace rankwise {
namespace {

constexpr int kLargestSweep = 64;
constexpr size_t kFactors = 15;
constexpr size_t kLevels = 5;

/// One bit for each pair of (factor, level) that a layout has.
using Pairs = std::bitset<kFactors * kLevels * kFactors * kLevels>;

Pairs pairs_of(const Layout& l) {
  const auto none_some_all = [&](int count) { return count == 1 ? 0 : count < l.dp ? 1 : 2; };
  const std::array<int, kFactors> levels = {l.dp > 1,
                                            std::min(l.pp - 1, 2),
                                            l.tp == 1 ? 0 : 1 + static_cast<int>(l.mode),
                                            l.sp,
                                            none_some_all(l.ep),
                                            l.microbatches == 0          ? 0
                                            : l.microbatches == 2 * l.pp ? 1
                                                                         : 2,
                                            l.chunks > 1,
                                            static_cast<int>(l.schedule),
                                            l.overlap,
                                            l.scatter,
                                            l.balance,
                                            l.zero_group > 0 && l.zero_group < l.dp,
                                            l.zero,
                                            l.cp > 1,
                                            l.recompute};
  Pairs pairs;
  for (size_t a = 0; a < kFactors; ++a) {
    for (size_t b = 0; b < a; ++b) {
      pairs.set(((a * kLevels + levels[a]) * kFactors + b) * kLevels + levels[b]);
    }
  }
  return pairs;
}

/// Replaces each layout by one for each of `values` that works.
template <typename T>
void vary(std::vector<Layout>& layouts, T Layout::* member, const std::vector<T>& values,
          const Capacity& capacity) {
  std::vector<Layout> varied;
  for (Layout layout : layouts) {
    for (const T value : values) {
      layout.*member = value;
      if (works(layout, capacity)) varied.push_back(layout);
    }
  }
  layouts = std::move(varied);
}

std::vector<Layout> tensor_splits(int tp) {
  std::vector<Layout> splits{{.tp = tp}};
  const auto add = [&](TensorMode mode, int depth) {
    const Layout layout{.tp = tp, .mode = mode, .depth = depth};
    if (tp > 1 && grid_side(layout) > 0) splits.push_back(layout);
  };
  add(TensorMode::TwoD, 1);
  for (int depth = 1; depth <= tp; ++depth) add(TensorMode::TwoAndHalfD, depth);
  add(TensorMode::ThreeD, 1);
  return splits;
}

/// `split` with every choice of the options that mean something for it.
std::vector<Layout> options_of(const Layout& split, const Capacity& capacity) {
  std::vector<Layout> layouts{split};
  const std::vector<bool> both{false, true};
  if (split.tp > 1) vary(layouts, &Layout::sp, both, capacity);
  vary(layouts, &Layout::microbatches,
       {split.microbatches, 2 * split.microbatch_count(), split.pp + 2}, capacity);
  vary(layouts, &Layout::chunks, {1, 2}, capacity);
  vary(layouts, &Layout::schedule, {Schedule::OneFOneB, Schedule::GPipe, Schedule::ZeroBubble},
       capacity);
  vary(layouts, &Layout::recompute, both, capacity);
  if (split.pp > 1) vary(layouts, &Layout::overlap, both, capacity);
  if (split.pp > 1) vary(layouts, &Layout::balance, both, capacity);
  if (split.pp > 1 && split.tp > 1) vary(layouts, &Layout::scatter, both, capacity);
  if (split.dp * split.cp > 1) vary(layouts, &Layout::zero, {0, 1, 2, 3}, capacity);
  if (split.dp > 2) {
    vary(layouts, &Layout::zero_group, {0, 2}, capacity);
    vary(layouts, &Layout::ep, {1, 2, split.dp}, capacity);
  } else if (split.dp == 2) {
    vary(layouts, &Layout::ep, {1, 2}, capacity);
  }
  return layouts;
}

class Coverage {
 public:
  /// Takes the candidate that brings the most new pairs, and drops those that bring no more.
  void take_best(std::vector<Layout>& candidates) {
    taken.push_back(std::ranges::max(candidates, {}, std::bind_front(&Coverage::gain, this)));
    covered_ |= pairs_of(taken.back());
    drop_covered(candidates);
  }

  void drop_covered(std::vector<Layout>& candidates) const {
    std::erase_if(candidates, [&](const Layout& layout) { return gain(layout) == 0; });
  }

  std::vector<Layout> taken;

 private:
  size_t gain(const Layout& layout) const { return (pairs_of(layout) & ~covered_).count(); }

  Pairs covered_;
};

}  // namespace

std::vector<Layout> sweep_layouts(int64_t most_ranks, const Capacity& capacity) {
  if (most_ranks < 1 || most_ranks > kLargestSweep) {
    fail("--sweep {} is out of range. Give a number of ranks from 1 to {}.", most_ranks,
         kLargestSweep);
  }
  Coverage coverage;
  std::vector<Layout> all;
  for (int tp = 1; tp <= most_ranks; ++tp) {
    for (Layout split : tensor_splits(tp)) {
      for (split.pp = 1; split.pp * tp <= most_ranks; ++split.pp) {
        for (split.dp = 1; split.ranks() <= most_ranks; ++split.dp) {
          // Same bits take only a power of two of them, which `options_of` may still vary.
          if (capacity.same_bits)
            split.microbatches = static_cast<int>(std::bit_ceil<unsigned>(split.pp));
          if (!works(split, capacity)) continue;
          auto candidates = options_of(split, capacity);
          coverage.take_best(candidates);
          all.insert(all.end(), candidates.begin(), candidates.end());
          // Context parallelism is an option of a split that has replicas to spare.
          if (split.dp % 2 != 0 || split.dp > 8) continue;
          Layout halved = split;
          halved.dp /= 2;
          halved.cp = 2;
          std::ranges::copy(options_of(halved, capacity), std::back_inserter(all));
        }
      }
    }
  }
  for (coverage.drop_covered(all); !all.empty();) coverage.take_best(all);
  std::ranges::stable_sort(coverage.taken, {}, &Layout::ranks);
  return coverage.taken;
}

}  // namespace rankwise
