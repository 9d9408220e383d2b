#include "engine/layout/rules.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <string>

#include "common/base/fail.h"
#include "common/base/text.h"

namespace rankwise {
namespace {

constexpr int64_t kMostPasses = 1 << 20;

using Violation = std::optional<std::string>;

int ranks_of_grid(const Layout& layout, int side) {
  switch (layout.mode) {
    case TensorMode::OneD:
      return side;
    case TensorMode::ThreeD:
      return side * side * side;
    default:
      return layout.depth * side * side;
  }
}

/// The side of the largest grid that has at most tp ranks, and at least 1.
int fitting_side(const Layout& layout) {
  if (layout.mode == TensorMode::OneD) return layout.tp;
  int side = 1;
  while (ranks_of_grid(layout, side + 1) <= layout.tp) ++side;
  return side;
}

int largest_divisor(int number, int at_most) {
  int divisor = std::max(1, std::min(number, at_most));
  while (number % divisor != 0) --divisor;
  return divisor;
}

// Each rule reads `l`. If it objects, it also mends `l`, so that the remedy lies near the request.

Violation check_tensor_keys(Layout& l) {
  const Layout asked = l;
  if (l.depth > 1 && l.mode != TensorMode::TwoAndHalfD) {
    l.depth = 1;
    return fmt::format("depth={} needs mode=2.5d", asked.depth);
  }
  if (l.sp && l.mode != TensorMode::OneD) {
    l.sp = false;
    return "sp=1 needs mode=1d, because the other modes split the tokens already";
  }
  if (grid_side(l) == 0) {
    l.tp = ranks_of_grid(l, fitting_side(l));
    const std::string rule = l.mode == TensorMode::TwoD ? "mode=2d needs a square"
                             : l.mode == TensorMode::ThreeD
                                 ? "mode=3d needs a cube"
                                 : fmt::format("mode=2.5d needs depth={} times a square", l.depth);
    return fmt::format("tp={} makes no grid: {}", asked.tp, rule);
  }
  return std::nullopt;
}

Violation check_heads(Layout& l, const Capacity& model) {
  const Layout asked = l;
  const int side = grid_side(l);
  if (!model.heads || *model.heads % side == 0) return std::nullopt;
  l.tp = ranks_of_grid(l, largest_divisor(*model.heads, side));
  return fmt::format(
      "tp={} cannot split the model's {} key-value heads {} ways: every rank needs the same "
      "number of whole heads",
      asked.tp, *model.heads, side);
}

Violation check_data_keys(Layout& l, const Capacity& model) {
  const Layout asked = l;
  if (l.ep > 1 && model.experts == 0) {
    l.ep = 1;
    return fmt::format("ep={} needs a model with experts, and this one has none", asked.ep);
  }
  if (l.dp % l.ep != 0) {
    l.ep = largest_divisor(l.dp, l.ep);
    return fmt::format("ep={} must divide dp={}, whose ranks hold the experts", asked.ep, l.dp);
  }
  if (model.experts && *model.experts % l.ep != 0) {
    l.ep = std::gcd(l.ep, *model.experts);
    return fmt::format("ep={} must divide the model's {} experts", asked.ep, *model.experts);
  }
  if (l.zero_group > 0 && l.zero == 0) {
    l.zero = 1;
    return fmt::format("zero_group={} needs zero=1, 2 or 3", l.zero_group);
  }
  if (l.zero_group > 0 && l.dp % l.zero_group != 0) {
    l.zero_group = largest_divisor(l.dp, l.zero_group);
    return fmt::format("zero_group={} must divide dp={}", asked.zero_group, l.dp);
  }
  return std::nullopt;
}

Violation check_layers(Layout& l, const Capacity& model) {
  if (!model.layers) return std::nullopt;
  const Layout asked = l;
  const int layers = *model.layers;
  if (layers % l.chunks != 0) {
    l.chunks = largest_divisor(layers, l.chunks);
    return fmt::format("the model's {} must be a multiple of chunks={}", counted(layers, "layer"),
                       asked.chunks);
  }
  if (layers / l.chunks < l.pp) {
    l.pp = std::min(l.pp, layers);
    l.chunks = largest_divisor(layers, layers / l.pp);
    return fmt::format(
        "the model's {} cannot fill pp={} stages of chunks={}: a stage would be left without "
        "layers",
        counted(layers, "layer"), asked.pp, asked.chunks);
  }
  return std::nullopt;
}

Violation check_schedule(Layout& l) {
  const Layout asked = l;
  const int count = l.microbatch_count();
  if (int64_t{l.pp} * l.chunks * count > kMostPasses) {
    int& largest = l.chunks > std::max(l.pp, count) ? l.chunks
                   : count > l.pp                   ? l.microbatches
                                                    : l.pp;
    largest /= 2;
    return fmt::format("pp={} * chunks={} * microbatches={} is past the limit of {} forward passes",
                       asked.pp, asked.chunks, count, with_commas(kMostPasses));
  }
  if (l.chunks > 1 && l.schedule != Schedule::GPipe && count % l.pp != 0) {
    l.microbatches = std::max(1, count / l.pp) * l.pp;
    return fmt::format(
        "microbatches={} must be a multiple of the pp={} stages, because interleaving takes them "
        "through each chunk in rounds of one a stage",
        count, l.pp);
  }
  return std::nullopt;
}

Violation check_same_bits(Layout& l, const Capacity& model) {
  if (!model.same_bits) return std::nullopt;
  const Layout asked = l;
  if (l.cp > 1) {
    l.cp = 1;
    return fmt::format("same-bits sums each sequence on one rank, and cp={} splits it", asked.cp);
  }
  if (l.mode != TensorMode::OneD) {
    l.mode = TensorMode::OneD;
    l.depth = 1;
    return "same-bits needs mode=1d";
  }
  l.microbatches = l.microbatch_count();
  for (const auto& [key, count] :
       {std::pair{"tp", &l.tp}, {"dp", &l.dp}, {"microbatches", &l.microbatches}}) {
    const auto odd = static_cast<unsigned>(*count);
    if (std::has_single_bit(odd)) continue;
    *count = static_cast<int>(count == &l.microbatches ? std::bit_ceil(odd) : std::bit_floor(odd));
    if (count != &l.microbatches) l.microbatches = asked.microbatches;
    return fmt::format("same-bits adds in halves, so {}={} must be a power of two", key, odd);
  }
  l.microbatches = asked.microbatches;
  if (!model.heads && l.tp > feature_leaves({})) {
    l.tp = feature_leaves({});
    return fmt::format("same-bits splits a model without heads at most {} ways", l.tp);
  }
  if (l.chunks > 1 && l.schedule != Schedule::GPipe && !std::has_single_bit<unsigned>(l.pp)) {
    l.schedule = Schedule::GPipe;
    return fmt::format(
        "interleaving needs a multiple of pp={} microbatches, and same-bits a power of two", l.pp);
  }
  return std::nullopt;
}

Violation fix_first_violation(Layout& layout, const Capacity& model) {
  Violation violation = check_same_bits(layout, model);
  if (!violation) violation = check_tensor_keys(layout);
  if (!violation) violation = check_heads(layout, model);
  if (!violation) violation = check_data_keys(layout, model);
  if (!violation) violation = check_layers(layout, model);
  if (!violation) violation = check_schedule(layout);
  return violation;
}

/// Mends the rest, and gives the ranks that this frees to data parallelism.
void mend(Layout& l, const Layout& asked, const Capacity& model) {
  const auto fix_all = [&] {
    while (fix_first_violation(l, model)) {
    }
  };
  fix_all();
  const int ranks = asked.ranks() / l.cp;
  for (; ranks % (int64_t{l.pp} * l.tp) != 0; fix_all()) {
    if (ranks % l.tp == 0) {
      l.pp = largest_divisor(ranks / l.tp, l.pp);
    } else if (l.mode == TensorMode::OneD) {
      l.tp = largest_divisor(ranks, l.tp);
    } else if (grid_side(l) > 2) {
      --l.tp;
    } else {
      l.mode = TensorMode::OneD;
      l.tp = asked.tp;
    }
  }
  if (l.tp == 1) l.mode = TensorMode::OneD;
  l.dp = ranks / (l.pp * l.tp);
  fix_all();
}

}  // namespace

int feature_leaves(std::optional<int> heads) {
  constexpr int kWithoutHeads = 8;
  return heads ? 1 << std::countr_zero<unsigned>(std::max(*heads, 1)) : kWithoutHeads;
}

int grid_side(const Layout& layout) {
  const int side = fitting_side(layout);
  return ranks_of_grid(layout, side) == layout.tp ? side : 0;
}

bool works(const Layout& layout, const Capacity& capacity) {
  Layout copy = layout;
  return !fix_first_violation(copy, capacity);
}

void check_layout(const Layout& layout, const Capacity& capacity) {
  Layout nearby = Layout::parse(layout.text());  // one made field by field keeps the same ranges
  if (capacity.layers && *capacity.layers < 1) {
    fail("a model of {} layers leaves every stage without layers. Give it at least one a stage.",
         *capacity.layers);
  }
  const Violation violation = fix_first_violation(nearby, capacity);
  if (!violation) return;
  mend(nearby, layout, capacity);
  fail("the layout {} cannot work: {}. Try {}", layout.text(), *violation, nearby.text());
}

}  // namespace rankwise
