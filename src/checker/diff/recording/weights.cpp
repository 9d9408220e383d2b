#include "checker/diff/recording/weights.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <ranges>
#include <set>

#include "checker/align/locate.h"
#include "checker/diff/recording/catalogue.h"
#include "checker/judge/allowance.h"
#include "checker/judge/tiling.h"
#include "common/sharding/shares.h"

namespace rankwise::recording {
namespace {

double cast_tolerance(DType a, DType b) {
  return a == b ? 0 : 2 * std::max(unit_roundoff(a), unit_roundoff(b));
}

/// The length of the innermost module's name that both lie in.
size_t shared_module(const std::string& a, const std::string& b) {
  std::string module = parent_of(a);
  while (!is_within(b, module)) module = parent_of(module);
  return module.size();
}

/// That is not all zeros, or null.
const Entry* first_gradient(const Run& run, const Entry& weight) {
  for (int step = 1; step <= run.steps(); ++step) {
    const Entry* gradient = run.find(Role::Gradient, step, weight.rank, weight.name);
    if (gradient != nullptr && norm_of(run.values(*gradient)) > 0) return gradient;
  }
  return nullptr;
}

/// How many ranks have taken a part of a weight, by its index and the part's origin.
using Claims = std::map<std::pair<size_t, Shape>, int>;

/// One of a rank's weights, and what is known of it so far.
struct Local {
  const Entry* entry = nullptr;
  std::string name;
  bool is_constant = false;
  std::optional<size_t> weight;
  std::optional<Shard> shard;
  /// The reference's name for it, if its values told which weight it is.
  std::optional<std::string> anchor;
};

/// Aligns one rank: first the weights whose values tell which they are, then the others by them.
class RankAligner {
 public:
  RankAligner(const Catalogue& catalogue, const Run& candidate, const Declarations& declared,
              Claims& claims, int rank)
      : catalogue_(catalogue), candidate_(candidate), declared_(declared), claims_(claims) {
    std::set<size_t> named;
    for (const Entry* entry : candidate.all(Role::Weight, 0)) {
      if (entry->rank != rank) continue;
      locals_.push_back(
          {entry, candidate.bare(entry->name), is_constant(candidate.values(*entry))});
      if (const auto index = catalogue.named(locals_.back().name)) named.insert(*index);
    }
    has_every_name_ = named.size() == catalogue.weights.size();
    const auto loose = std::ranges::count_if(catalogue.weights, is_loose);
    has_other_loose_ =
        loose > 0 && loose != std::ranges::count_if(locals_, is_loose, &Local::entry);
  }

  std::vector<Local> align() && {
    for (Local& local : locals_) {
      if (!local.is_constant) match_by_value(local);
      if (!local.is_constant || is_loose(local.entry)) match_under_another_number(local);
    }
    for (Local& local : locals_) {
      if (local.shard) choose_among_fits(local);
    }
    for (Local& local : locals_) {
      if (!local.weight && !is_numbered_anew(local)) match_by_neighbours(local);
    }
    return std::move(locals_);
  }

 private:
  bool is_numbered_anew(const Local& local) const {
    return has_other_loose_ && is_loose(local.entry);
  }

  TensorView whole(size_t index) const { return catalogue_.run.values(*catalogue_.weights[index]); }

  std::optional<Shard> declared(const Local& local, size_t index) const {
    const Entry& weight = *local.entry;
    const Shape& shape = catalogue_.weights[index]->shape;
    if (declared_.mention(local.name))
      return declared_.shard(local.name, weight.rank, weight.shape, shape);
    return weight.shard && weight.shard->whole == shape ? weight.shard : std::nullopt;
  }

  bool holds(const Local& local, size_t index, const Shard& shard) const {
    return resembles(candidate_.values(*local.entry), whole(index), shard,
                     cast_tolerance(local.entry->dtype, catalogue_.weights[index]->dtype));
  }

  std::optional<Shard> find_in(const Local& local, size_t index) const {
    const Entry& weight = *catalogue_.weights[index];
    if (weight.shape.size() != local.entry->shape.size()) return std::nullopt;
    if (auto shard = declared(local, index)) {
      return holds(local, index, *shard) ? shard : std::nullopt;
    }
    return locate(candidate_.values(*local.entry), whole(index),
                  {.tolerance = cast_tolerance(local.entry->dtype, weight.dtype)});
  }

  /// Whether a match with a weight of another name could hardly be chance. The elements of a vector
  /// in a narrow dtype can each be found in any long vector.
  static bool is_convincing(const Local& local, const Shard& shard) {
    const Shape held = shard.local_shape();
    if (2 * element_count(held) < element_count(local.entry->shape)) return false;
    return held.size() != 1 || shard.ranges[0].size() == 1 ||
           std::ssize(shard.ranges[0]) * 4 <= held[0];
  }

  void match_by_value(Local& local) const {
    const std::optional<size_t> namesake = catalogue_.named(local.name);
    std::optional<size_t> found = namesake;
    std::optional<Shard> shard = namesake ? find_in(local, *namesake) : std::nullopt;
    // A rank with all of the reference's names has renumbered nothing.
    const bool may_be_renamed = !(namesake && has_every_name_);
    for (size_t index = 0; !shard && may_be_renamed && index < catalogue_.weights.size(); ++index) {
      if (catalogue_.original[index] != index || index == namesake) continue;
      if (is_numbered_anew(local) && !is_loose(catalogue_.weights[index])) continue;
      found = index;
      shard = find_in(local, index);
      if (shard && !is_convincing(local, *shard)) shard.reset();
    }
    if (shard && may_be_renamed) found = among_clones(local, *found, *shard);
    if (!shard || !found) return;
    local.weight = found;
    local.shard = shard;
    local.anchor = found == namesake ? local.name : name_like(local, *found);
  }

  /// Models are numbered as they are first called, and bare parameters as an optimizer lists them.
  void match_under_another_number(Local& local) const {
    constexpr double kFarNearer = 0.1;
    const std::optional<size_t> namesake = catalogue_.named(local.name);
    if (!namesake || is_numbered_anew(local) || local.weight.value_or(*namesake) != namesake)
      return;
    const auto fitting = [&](size_t index) {
      const auto shard = local.is_constant ? place_in(local, index) : find_in(local, index);
      return shard && holds(local, index, *shard) ? shard : std::nullopt;
    };
    const auto [first, last] = catalogue_.by_unnumbered.equal_range(unnumbered(local.name));
    if (std::distance(first, last) < 2) return;
    const std::optional<Shard> own = fitting(*namesake);
    double least = own ? kFarNearer * (1 - gradient_fit(local, *namesake, *own)) : INFINITY;
    for (const size_t index : std::ranges::subrange(first, last) | std::views::values) {
      const std::optional<Shard> shard = index == namesake ? std::nullopt : fitting(index);
      if (!shard) continue;
      if (const double misfit = 1 - gradient_fit(local, index, *shard); misfit < least) {
        least = misfit;
        local.weight = index;
        local.shard = shard;
        local.anchor = name_like(local, index);
      }
    }
  }

  /// How like that of `shard` of the weight the rank's first gradient is: up to 1, and 0 without.
  double gradient_fit(const Local& local, size_t index, const Shard& shard) const {
    const Entry* ours = first_gradient(candidate_, *local.entry);
    if (ours == nullptr || ours->shape != local.entry->shape) return 0;
    const Entry* theirs =
        catalogue_.run.find(Role::Gradient, ours->step, 0, catalogue_.weights[index]->name);
    if (theirs == nullptr || theirs->shape != shard.whole) return 0;
    const TensorView part = candidate_.values(*ours);
    const TensorView whole = catalogue_.run.values(*theirs);
    // Scalars, and experts that get the same token, have gradients that differ only in their size.
    const double disproportion =
        part.shape == whole.shape ? std::abs(std::log(norm_of(part) / norm_of(whole))) : 0;
    return std::max(0.0, likeness(part, whole, shard) - 1e-6 * disproportion);
  }

  /// Of a tied weight's names, the one that ends most like the rank's.
  std::string name_like(const Local& local, size_t index) const {
    const Entry& weight = *catalogue_.weights[index];
    for (const std::string& alias : weight.aliases) {
      const std::string name = catalogue_.run.bare(alias);
      if (leaf_of(parent_of(name)) == leaf_of(parent_of(local.name))) return name;
    }
    return catalogue_.run.bare(weight.name);
  }

  /// Layers that start out alike are told apart by their first gradients that are not zero.
  std::optional<size_t> among_clones(const Local& local, size_t index, const Shard& shard) const {
    std::vector<size_t> clones;
    for (size_t other = 0; other < catalogue_.weights.size(); ++other) {
      if (catalogue_.original[other] == catalogue_.original[index]) clones.push_back(other);
    }
    if (clones.size() == 1) return index;
    // A weight that is frozen, or idle beside others that are not, goes with its neighbours.
    if (first_gradient(candidate_, *local.entry) == nullptr)
      return is_all_idle(local) ? among_idle(clones, shard) : std::nullopt;
    std::optional<size_t> best;
    double greatest = 0;
    for (const size_t clone : clones) {
      if (const double fit = gradient_fit(local, clone, shard); fit > greatest) {
        greatest = fit;
        best = clone;
      }
    }
    // A gradient that is all rounding, as a key's bias has, resembles none.
    return greatest > 0.9 ? best : std::nullopt;
  }

  /// Whether no weight of the block that holds its layer has a gradient.
  bool is_all_idle(const Local& local) const {
    const std::string block = parent_of(parent_of(local.name));
    return std::ranges::none_of(locals_, [&](const Local& other) {
      return is_within(other.name, block) && first_gradient(candidate_, *other.entry) != nullptr;
    });
  }

  /// Experts that get no tokens are all the same, and are dealt out in turn.
  std::optional<size_t> among_idle(std::vector<size_t> clones, const Shard& shard) const {
    std::erase_if(clones, [&](size_t clone) {
      return first_gradient(catalogue_.run, *catalogue_.weights[clone]) != nullptr;
    });
    if (clones.empty()) return std::nullopt;
    const auto claims = [&](size_t clone) -> int& {
      return claims_[{clone, shard.boxes().at(0).origin}];
    };
    const size_t chosen = std::ranges::min(clones, {}, claims);
    ++claims(chosen);
    return chosen;
  }

  /// The weights that are placed already, from the nearest in the module tree outward.
  std::vector<const Local*> neighbours_of(const Local& local) const {
    std::vector<const Local*> neighbours;
    for (const Local& other : locals_) {
      if (other.shard) neighbours.push_back(&other);
    }
    std::ranges::stable_sort(neighbours, {}, [&](const Local* other) {
      return std::pair(-static_cast<int64_t>(shared_module(local.name, other->name)),
                       std::abs(other - &local));
    });
    return neighbours;
  }

  /// The weights that `local` may be, the likeliest first.
  std::vector<size_t> guesses_for(const Local& local) const {
    std::vector<size_t> guesses;
    const auto guess = [&](std::optional<size_t> index) {
      if (index && std::ranges::count(guesses, *index) == 0) guesses.push_back(*index);
    };
    const auto is_renamed = [](const Local& other) {
      return other.anchor && other.anchor != other.name;
    };
    if (std::ranges::none_of(locals_, is_renamed)) guess(catalogue_.named(local.name));
    for (const Local* other : neighbours_of(local)) {
      if (!other->anchor) continue;
      // It is renamed as its neighbour is, or else stands as far from it as in the reference.
      const size_t shared = shared_module(local.name, other->name);
      const size_t skipped = shared == 0 ? 0 : shared + 1;
      const std::string tail = "." + other->name.substr(skipped);
      if (const std::string anchor = "." + *other->anchor; anchor.ends_with(tail)) {
        const std::string head = anchor.substr(1, anchor.size() - tail.size());
        guess(catalogue_.named(head + local.name.substr(skipped)));
      }
      const int64_t index = static_cast<int64_t>(*other->weight) + (&local - other);
      if (index >= 0 && index < std::ssize(catalogue_.weights) && is_renamed(*other) &&
          leaf_of(catalogue_.weights[index]->name) == leaf_of(local.name)) {
        guess(index);
      }
    }
    guess(catalogue_.named(local.name));
    std::erase_if(guesses, [&](size_t index) {
      return index != catalogue_.named(local.name) &&
             std::ranges::count(locals_, std::optional(index), &Local::weight) > 0;
    });
    return guesses;
  }

  /// How the weights that are cut in the same proportion cut `whole` indices to `length`, the
  /// nearest first.
  std::vector<std::vector<Range>> cuts_like_neighbours(const Local& local, int64_t length,
                                                       int64_t whole) const {
    std::vector<std::vector<Range>> found;
    for (const Local* other : neighbours_of(local)) {
      for (Cut cut : cuts_of(*other->shard, other->entry->shape)) {
        if (whole == 0 || cut.whole % whole != 0 || cut.whole / whole * length != cut.local) {
          continue;
        }
        const int64_t unit = cut.whole / whole;
        const auto is_whole_units = [&](Range r) {
          return r.begin % unit == 0 && r.end % unit == 0;
        };
        if (!std::ranges::all_of(cut.ranges, is_whole_units)) continue;
        for (Range& range : cut.ranges) range = {range.begin / unit, range.end / unit};
        if (std::ranges::count(found, cut.ranges) == 0) found.push_back(cut.ranges);
      }
    }
    return found;
  }

  /// Whether the rank's first gradient is that of `shard` of the weight, up to a factor.
  bool has_gradient_of(const Local& local, size_t index, const Shard& shard) const {
    return local.entry->shape == shard.local_shape() && gradient_fit(local, index, shard) > 0.99;
  }

  std::vector<Cut> cuts_around(const Local& local) const {
    std::vector<Cut> cuts;
    for (const Local* other : neighbours_of(local)) {
      for (const Cut& cut : cuts_of(*other->shard, other->entry->shape)) {
        if (other != &local && std::ranges::count(cuts, cut) == 0) cuts.push_back(cut);
      }
    }
    return cuts;
  }

  /// The shard that has both its values and its first gradient.
  std::optional<Shard> find_by_gradient(const Local& local, size_t index) const {
    const Entry& weight = *catalogue_.weights[index];
    const Entry* ours = first_gradient(candidate_, *local.entry);
    const Entry* theirs =
        ours ? catalogue_.run.find(Role::Gradient, ours->step, 0, weight.name) : nullptr;
    if (theirs == nullptr || theirs->shape != weight.shape) return std::nullopt;
    auto shard =
        likeliest(candidate_.values(*ours), catalogue_.run.values(*theirs), cuts_around(local));
    const bool fits = shard && has_gradient_of(local, index, *shard) && holds(local, index, *shard);
    return fits ? shard : std::nullopt;
  }

  /// Values that repeat, as copied units or a forget gate's bias do, fit in several places.
  void choose_among_fits(Local& local) const {
    const size_t index = *local.weight;
    const Shape& shape = local.entry->shape;
    if (declared(local, index) || shape == local.shard->whole) return;
    std::optional<Shard> shard = find_by_gradient(local, index);
    if (!shard) shard = cut_like(cuts_around(local), shape, local.shard->whole);
    if (shard && holds(local, index, *shard)) local.shard = shard;
  }

  std::optional<Shard> place_in(const Local& local, size_t index) const {
    if (auto shard = declared(local, index)) return shard;
    const Shape& whole = catalogue_.weights[index]->shape;
    if (local.entry->shape == whole) return whole_shard(whole);
    if (local.entry->shape.size() != whole.size()) return std::nullopt;
    auto cut = local.is_constant ? cut_as_neighbours(local, index) : std::nullopt;
    // A constant fits any cut, so its gradient decides.
    const bool fits = cut && holds(local, index, *cut);
    if (fits && has_gradient_of(local, index, *cut)) return cut;
    if (auto shard = find_by_gradient(local, index)) return shard;
    if (fits) return cut;
    const auto found = find_in(local, index);
    return found ? found : cut;
  }

  std::optional<Shard> cut_as_neighbours(const Local& local, size_t index) const {
    const Shape& shape = local.entry->shape;
    Shard shard = whole_shard(catalogue_.weights[index]->shape);
    for (size_t dim = 0; dim < shape.size(); ++dim) {
      if (shape[dim] == shard.whole[dim]) continue;
      const auto cuts = shape[dim] == 0 ? std::vector<std::vector<Range>>(1)
                                        : cuts_like_neighbours(local, shape[dim], shard.whole[dim]);
      if (cuts.empty()) return std::nullopt;
      const auto fitting = std::ranges::find_if(cuts, [&](const std::vector<Range>& ranges) {
        shard.ranges[dim] = ranges;
        return cuts.size() > 1 && has_gradient_of(local, index, shard);
      });
      shard.ranges[dim] = fitting == cuts.end() ? cuts[0] : *fitting;
    }
    return shard;
  }

  void match_by_neighbours(Local& local) const {
    const std::vector<size_t> guesses = guesses_for(local);
    for (const size_t index : guesses) {
      local.shard = place_in(local, index);
      local.weight = index;
      if (local.shard && holds(local, index, *local.shard)) return;
      local.shard.reset();
      local.weight.reset();
    }
    // Its values are not the reference's, which the comparison will then say.
    if (guesses.empty()) return;
    local.shard = place_in(local, guesses.front());
    local.weight = guesses.front();
  }

  const Catalogue& catalogue_;
  const Run& candidate_;
  const Declarations& declared_;
  Claims& claims_;
  std::vector<Local> locals_;
  bool has_every_name_ = false;
  bool has_other_loose_ = false;
};

bool is_read(const Run& run, const Entry& weight, int step) {
  const auto bypasses = [&](const Entry* loss) {
    return std::ranges::count(loss->bypassed, weight.name) > 0;
  };
  return run.find(Role::Activation, step, weight.rank, parent_of(weight.name)) != nullptr &&
         std::ranges::none_of(run.all(Role::Loss, step, weight.rank, "loss"), bypasses);
}

/// A pipeline stage may keep layers that it never runs, and a rank a bias that only another adds.
void drop_idle_copies(const Run& candidate, Weight& weight) {
  Weight used = weight;
  std::erase_if(used.holdings, [&](const Holding& holding) {
    const Entry& entry = *holding.initial;
    for (int step = 1; step <= candidate.steps(); ++step) {
      if (candidate.find(Role::Gradient, step, entry.rank, entry.name) != nullptr ||
          is_read(candidate, entry, step)) {
        return false;
      }
    }
    used.idle.push_back(&entry);
    return true;
  });
  if (used.holdings.size() == weight.holdings.size() || used.holdings.empty()) return;
  if (Tiling(assemble(candidate, used, Role::Weight, 0).tensor).gap() == nullptr) weight = used;
}

}  // namespace

Alignment align_weights(const Run& reference, const Run& candidate, const Declarations& declared) {
  const Catalogue catalogue(reference);
  Alignment alignment;
  for (const Entry* entry : catalogue.weights) alignment.weights.push_back({entry});
  Claims claims;
  for (int rank = 0; rank < candidate.world(); ++rank) {
    for (Local& local : RankAligner(catalogue, candidate, declared, claims, rank).align()) {
      if (!local.weight) {
        alignment.unknown.push_back(local.entry);
      } else if (local.shard) {
        alignment.weights[*local.weight].holdings.push_back({local.entry, std::move(*local.shard)});
      } else {
        alignment.weights[*local.weight].strays.push_back(local.entry);
      }
    }
  }
  for (Weight& weight : alignment.weights) drop_idle_copies(candidate, weight);
  return alignment;
}

}  // namespace rankwise::recording
