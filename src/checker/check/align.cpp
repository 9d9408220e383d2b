#include <algorithm>
#include <set>

#include "checker/align/declared.h"
#include "checker/align/locate.h"
#include "checker/align/name_rules.h"
#include "checker/check/replicas.h"
#include "checker/check/state_map.h"
#include "common/sharding/shares.h"
#include "common/weights/names.h"

namespace rankwise::check {
namespace {

/// One tensor of one rank, on its way to a place.
struct Local {
  const Entry* entry = nullptr;
  Role role = Role::Weight;
  /// The index of the reference's tensor of the same name, or -1.
  int namesake = -1;
  bool is_declared = false;
  /// Its place in the namesake, if a rule, DTensor or the shape gives one.
  std::optional<std::vector<Box>> by_name;
  /// Whether its model ran, and so is worth a search by values.
  bool is_active = false;
  /// Indices of the reference's tensors; several if it fuses them.
  std::vector<std::pair<int, std::vector<Box>>> places;

  Shape shape() const { return entry->shape(); }
  void place(int whole, const Shard& shard) { places = {{whole, shard.boxes()}}; }
};

std::set<std::string> active_models(const RunLog& run, int rank) {
  std::set<std::string> models;
  for (const Entry* fact : run.facts("called")) {
    if (fact->rank == rank) models.insert(fact->fields.at("model").get<std::string>());
  }
  return models;
}

std::string module_of(const std::string& name) { return name.substr(0, name.rfind('.')); }

/// The shard that has these boxes.
Shard shard_of(const Shape& whole, const std::vector<Box>& boxes) {
  Shard shard{.whole = whole};
  for (size_t dim = 0; dim < whole.size(); ++dim) {
    std::map<int64_t, Range> in_order;
    for (const Box& box : boxes)
      in_order[box.local_origin[dim]] = {box.origin[dim], box.origin[dim] + box.shape[dim]};
    auto& ranges = shard.ranges.emplace_back();
    for (const auto& [begin, range] : in_order) ranges.push_back(range);
  }
  return shard;
}

/// The `others` beside `index`, from its own module outward.
std::vector<int> nearest_first(const std::vector<Local>& locals, int index,
                               std::vector<int> others) {
  const std::string module = module_of(locals[index].entry->name);
  std::erase(others, index);
  std::ranges::sort(others, {}, [&](int it) {
    return std::tuple(module_of(locals[it].entry->name) != module,
                      locals[it].role != locals[index].role, std::abs(it - index), it);
  });
  return others;
}

/// Equal shares in rank order, along the one dimension in which the shapes differ.
std::optional<Shard> share_by_shape(const Shape& local, const Shape& whole, int rank) {
  if (local.size() != whole.size()) return std::nullopt;
  const int dim = static_cast<int>(std::ranges::mismatch(local, whole).in1 - local.begin());
  if (dim == std::ssize(local) || local[dim] == 0 || whole[dim] % local[dim] != 0)
    return std::nullopt;
  const Split split{.axis = {static_cast<int>(whole[dim] / local[dim])}, .dim = dim};
  Shard shard = narrowed(whole_shard(whole), split, split.axis.coordinate(rank));
  return shard.local_shape() == local ? std::optional(shard) : std::nullopt;
}

/// Places the candidate's tensors in those of one rank of the reference.
class Aligner {
 public:
  Aligner(const RunLog& candidate, const RunLog& reference, int reference_rank,
          const AlignmentRules& rules)
      : candidate_(candidate),
        reference_(reference),
        reference_rank_(reference_rank),
        names_(rules.ignore, rules.rename),
        declarations_(rules.place),
        ranks_(candidate.world()) {
    map_.candidate = &candidate;
    read_reference();
    for (int rank = 0; rank < candidate.world(); ++rank) read_rank(rank);
  }

  StateMap run() {
    for_each_local([](Local& local) {
      if (local.by_name && !local.by_name->empty())
        local.places = {{local.namesake, *local.by_name}};
    });
    collect();
    if (!names_account_for_all()) {
      for (auto& locals : ranks_) {
        place_by_values(locals);
        place_copies(locals);
      }
      collect();
      guess_by_shapes();
      for (auto& locals : ranks_) guess_drawn_buffers(locals);
      collect();
    }
    for_each_local([&](const Local& local) {
      if (local.places.empty() || map_.tensors[local.places[0].first].locations.empty()) {
        map_.unplaced.push_back(local.entry);
      }
    });
    sort_out_replicas(map_, reference_);
    return std::move(map_);
  }

 private:
  void for_each_local(const auto& visit) {
    for (auto& locals : ranks_) std::ranges::for_each(locals, visit);
  }

  const Shape& shape_of(int whole) const { return map_.tensors[whole].start->tensor().shape; }

  void read_reference() {
    const auto active = active_models(reference_, reference_rank_);
    for (const Role role : {Role::Weight, Role::Buffer}) {
      for (const Entry* entry :
           reference_.of_rank(role, reference_.first_step() - 1, reference_rank_)) {
        if (element_count(entry->tensor().shape) == 0) continue;
        const int index = static_cast<int>(map_.tensors.size());
        map_.tensors.push_back({role, entry});
        is_active_.push_back(active.contains(entry->fields.at("model")));
        index_by_alias_.emplace(without_wrappers(entry->name), index);
        for (const std::string alias : entry->fields.at("aliases"))
          index_by_alias_.emplace(without_wrappers(alias), index);
      }
    }
  }

  void read_rank(int rank) {
    const auto active = active_models(candidate_, rank);
    for (const Role role : {Role::Weight, Role::Buffer}) {
      for (const Entry* entry : candidate_.of_rank(role, candidate_.first_step() - 1, rank)) {
        if (element_count(entry->shape()) == 0) continue;
        Local& local = ranks_[rank].emplace_back(Local{entry, role});
        local.is_active = active.contains(entry->fields.at("model"));
        const std::string name = names_.renamed(without_wrappers(entry->name));
        const auto found = index_by_alias_.find(name);
        if (found == index_by_alias_.end() || map_.tensors[found->second].role != role) continue;
        local.namesake = found->second;
        place_by_name(local, name);
      }
    }
  }

  void place_by_name(Local& local, const std::string& name) const {
    const WholeTensor& whole = map_.tensors[local.namesake];
    const Shape shape = whole.unsharded_shape();
    auto shard = declarations_.shard(name, local.entry->rank, local.shape(), shape);
    local.is_declared = shard.has_value();
    if (!shard) shard = local.entry->shard().value_or(whole_shard(local.shape()));
    if (local.is_declared || (shard->whole == shape && !is_cut_by_hand(whole)))
      local.by_name = whole.boxes_of(*shard);
  }

  /// Whether the reference's ranks hold different tensors under one name, and do not say how.
  bool is_cut_by_hand(const WholeTensor& whole) const {
    if (reference_.world() == 1 || whole.start->shard() || whole.start->is("is_placed"))
      return false;
    const std::string module = module_of(whole.name());
    for (const Entry* own : reference_.of_rank(Role::Weight, whole.start->step, reference_rank_)) {
      if (module_of(own->name) != module) continue;
      for (int rank = 0; rank < reference_.world(); ++rank) {
        const Entry* peers = reference_.find(Role::Weight, own->step, rank, own->name);
        if (peers != nullptr && peers->tensor().digest != own->tensor().digest) return true;
      }
    }
    return false;
  }

  void collect() {
    for (WholeTensor& whole : map_.tensors) whole.locations.clear();
    for_each_local([&](const Local& local) {
      for (const auto& [whole, boxes] : local.places)
        map_.tensors[whole].locations.push_back({local.entry, boxes});
    });
    for (WholeTensor& whole : map_.tensors) {
      if (!whole.is_covered()) whole.locations.clear();
    }
  }

  bool names_account_for_all() const {
    for (size_t i = 0; i < map_.tensors.size(); ++i) {
      const WholeTensor& whole = map_.tensors[i];
      if (is_active_[i] && whole.role == Role::Weight && whole.locations.empty()) return false;
    }
    return true;
  }

  /// Mapped once: a search looks at each many times.
  const TensorView& values_of(int whole) {
    const auto [known, is_new] = opened_.try_emplace(whole);
    if (is_new) known->second = reference_.values(*map_.tensors[whole].start);
    return known->second;
  }

  void place_by_values(std::vector<Local>& locals) {
    std::vector<int> constants;
    std::vector<int> found;
    for (int i = 0; i < std::ssize(locals); ++i) {
      Local& local = locals[i];
      if (local.is_declared || !local.is_active || local.entry->fields.contains("flat")) continue;
      const TensorView values = candidate_.values(*local.entry);
      if (is_constant(values)) {
        constants.push_back(i);
      } else if (search(local, values)) {
        choose_among_equals(local);
        found.push_back(i);
      }
    }
    for (const int i : found) prefer_neighbours_cut(locals, i, found);
    for (const int i : constants) {
      if (found.empty()) break;
      const std::vector<int> neighbours = nearest_first(locals, i, found);
      place_as_neighbour(locals, i, neighbours[0]);
      if (locals[i].places.empty()) cut_as_neighbours(locals, i, neighbours);
    }
  }

  /// A tensor with constant blocks, as a forget gate's bias, fits in other places than its own.
  void prefer_neighbours_cut(std::vector<Local>& locals, int index, const std::vector<int>& found) {
    Local& local = locals[index];
    const auto& [whole, boxes] = local.places[0];
    if (local.places.size() > 1 || local.shape() == shape_of(whole)) return;
    const std::vector<int> neighbours = nearest_first(locals, index, found);
    const auto shard = cut_like(cuts_among(locals, neighbours), local.shape(), shape_of(whole));
    if (!shard || shard->ranges == shard_of(shard->whole, boxes).ranges ||
        !resembles(candidate_.values(*local.entry), values_of(whole), *shard, 0))
      return;
    map_.tensors[whole].is_cut_blindly = true;
    local.place(whole, *shard);
  }

  std::vector<Cut> cuts_among(const std::vector<Local>& locals,
                              const std::vector<int>& chosen) const {
    std::vector<Cut> cuts;
    for (const int i : chosen) {
      if (locals[i].places.size() != 1) continue;
      const auto& [whole, boxes] = locals[i].places[0];
      std::ranges::copy(cuts_of(shard_of(shape_of(whole), boxes), locals[i].shape()),
                        std::back_inserter(cuts));
    }
    return cuts;
  }

  /// A model that never runs, as a moving average, lies as the one whose names it ends with.
  void place_copies(std::vector<Local>& locals) const {
    for (Local& copy : locals) {
      if (copy.is_active || copy.is_declared) continue;
      const std::string name = without_wrappers(copy.entry->name);
      const size_t model = name.find('.') + 1;
      const auto original = std::ranges::find_if(locals, [&](const Local& it) {
        return it.is_active && it.places.size() == 1 && it.shape() == copy.shape() &&
               without_wrappers(it.entry->name) == name.substr(model);
      });
      if (original == locals.end()) continue;
      const auto& [whole, boxes] = original->places[0];
      const auto found = index_by_alias_.find(name.substr(0, model) +
                                              without_wrappers(map_.tensors[whole].name()));
      if (found != index_by_alias_.end() && shape_of(found->second) == shape_of(whole))
        copy.places = {{found->second, boxes}};
    }
  }

  bool search(Local& local, const TensorView& values) {
    // A shard may end in padding, unless that is another of the reference's tensors.
    std::vector<std::pair<int, std::vector<Box>>> padded;
    const auto lies_in = [&](int whole) {
      const auto shard = locate(values, values_of(whole), {});
      if (!shard) return false;
      const bool fills = shard->local_shape() == values.shape;
      if (fills || padded.empty()) (fills ? local.places : padded) = {{whole, shard->boxes()}};
      return fills;
    };
    if (local.namesake >= 0 && lies_in(local.namesake)) return true;
    std::vector<std::pair<int, std::vector<Box>>> fused;
    for (int whole = 0; whole < std::ssize(map_.tensors); ++whole) {
      if (!is_active_[whole] || map_.tensors[whole].role != local.role) continue;
      if (lies_in(whole)) return true;
      if (element_count(shape_of(whole)) >= values.numel() || is_constant(values_of(whole)))
        continue;
      if (const auto part = locate(values_of(whole), values, {})) {
        auto boxes = part->boxes();
        for (Box& box : boxes) std::swap(box.origin, box.local_origin);
        fused.emplace_back(whole, std::move(boxes));
      }
    }
    if (fused.size() < 2 && !padded.empty()) fused = padded;
    if (!fused.empty()) local.places = fused;
    return !fused.empty();
  }

  /// Layers that start out alike, as nn.TransformerEncoder's do, go to the stages in order. Ranks
  /// that have the same gradients for a weight are replicas.
  void choose_among_equals(Local& local) {
    auto& [whole, boxes] = local.places[0];
    std::vector<int> equals;
    for (int other = 0; other < std::ssize(map_.tensors); ++other) {
      if (is_active_[other] && map_.tensors[other].role == local.role &&
          map_.tensors[other].start->tensor().digest == map_.tensors[whole].start->tensor().digest)
        equals.push_back(other);
    }
    if (equals.size() == 1 || local.places.size() > 1) return;
    // The first may be zero, as behind a gate that starts closed.
    std::string gradients;
    for (int step = candidate_.first_step(); step <= candidate_.last_step(); ++step) {
      const Entry& entry = *local.entry;
      if (const Entry* gradient = candidate_.find(Role::Gradient, step, entry.rank, entry.name))
        gradients += gradient->tensor().digest;
    }
    const auto [choice, is_new] = choices_.try_emplace({local.entry->name, gradients});
    const Shape origin = boxes.at(0).origin;
    if (is_new) {
      choice->second = std::ranges::min(equals, {}, [&](int other) {
        return std::pair(claims_[{other, origin}], other != local.namesake);
      });
      ++claims_[{choice->second, origin}];
    }
    if (std::ranges::count(equals, choice->second) > 0) whole = choice->second;
    map_.tensors[whole].is_guess = map_.tensors[whole].is_guess || whole != local.namesake;
  }

  /// A constant, such as a bias, is numbered, cut and fused as the nearest tensor that was found.
  void place_as_neighbour(std::vector<Local>& locals, int index, int nearest) {
    Local& local = locals[index];
    const auto module = [&](int i) { return module_of(locals[i].entry->name); };
    const Local& neighbour = locals[nearest];
    const auto is_unplaced_sibling = [&](const Local& other) {
      return other.places.empty() && module_of(other.entry->name) == module(index) &&
             !is_constant(candidate_.values(*other.entry));
    };
    if (module(nearest) != module(index) && std::ranges::any_of(locals, is_unplaced_sibling))
      return;
    const bool keeps_its_name = neighbour.places[0].first == neighbour.namesake;
    if (neighbour.role != local.role || (keeps_its_name && local.by_name)) return;
    std::vector<std::pair<int, std::vector<Box>>> places;
    for (const auto& [beside, boxes] : neighbour.places) {
      const int whole = keeps_its_name ? local.namesake : beside + index - nearest;
      if (whole < 0 || whole >= std::ssize(map_.tensors) || map_.tensors[whole].role != local.role)
        return;
      if (shape_of(whole) == local.shape()) return local.place(whole, whole_shard(local.shape()));
      if (local.shape().size() != 1 || shape_of(whole).size() != 1) return;
      for (size_t dim = 0; dim < neighbour.shape().size(); ++dim) {
        if (neighbour.shape()[dim] != local.shape()[0] ||
            shape_of(beside)[dim] != shape_of(whole)[0])
          continue;
        auto& along = places.emplace_back(whole, std::vector<Box>()).second;
        for (const Box& box : boxes)
          along.push_back({{box.origin[dim]}, {box.local_origin[dim]}, {box.shape[dim]}});
        break;
      }
    }
    if (places.empty()) return;
    local.places = std::move(places);
    for (const auto& [whole, boxes] : local.places) map_.tensors[whole].is_cut_blindly = true;
  }

  /// Failing that, each of its dimensions is cut as the nearest of the same lengths, or as fused
  /// blocks of one.
  void cut_as_neighbours(std::vector<Local>& locals, int index, const std::vector<int>& found) {
    Local& local = locals[index];
    if (local.namesake < 0 || local.role != Role::Weight) return;
    const auto shard = cut_like(cuts_among(locals, found), local.shape(), shape_of(local.namesake));
    if (!shard) return;
    local.place(local.namesake, *shard);
    map_.tensors[local.namesake].is_cut_blindly = true;
  }

  /// For shards that each rank drew by itself.
  void guess_by_shapes() {
    for_each_local([&](Local& local) {
      if (local.namesake < 0 || local.is_declared || local.role != Role::Weight) return;
      WholeTensor& whole = map_.tensors[local.namesake];
      if (!whole.locations.empty() || reference_.world() > 1) return;
      const auto shard = share_by_shape(local.shape(), shape_of(local.namesake), local.entry->rank);
      if (!shard) return;
      local.place(local.namesake, *shard);
      (is_constant(values_of(local.namesake)) ? whole.is_cut_blindly : whole.is_guess) = true;
    });
    collect();
  }

  /// Such a buffer, as a shard's mask, is cut as the weights around it.
  void guess_drawn_buffers(std::vector<Local>& locals) {
    std::vector<int> weights;
    for (int i = 0; i < std::ssize(locals); ++i) {
      if (locals[i].role == Role::Weight) weights.push_back(i);
    }
    for (int i = 0; i < std::ssize(locals); ++i) {
      Local& local = locals[i];
      if (local.role != Role::Buffer || local.namesake < 0 || local.is_declared) continue;
      WholeTensor& whole = map_.tensors[local.namesake];
      if (!whole.locations.empty() || !whole.start->is("is_random")) continue;
      const auto cuts = cuts_among(locals, nearest_first(locals, i, weights));
      if (const auto shard = cut_like(cuts, local.shape(), whole.shape())) {
        local.place(local.namesake, *shard);
        whole.is_guess = true;
      }
    }
  }

  const RunLog& candidate_;
  const RunLog& reference_;
  int reference_rank_;
  NameRules names_;
  Declarations declarations_;
  StateMap map_;
  std::vector<bool> is_active_;
  std::map<std::string, int> index_by_alias_;
  std::map<int, TensorView> opened_;
  std::vector<std::vector<Local>> ranks_;
  /// Among equal tensors: by a local name and gradient, and how often each part was chosen.
  std::map<std::pair<std::string, std::string>, int> choices_;
  std::map<std::pair<int, Shape>, int> claims_;
};

}  // namespace

StateMap align(const RunLog& candidate, const RunLog& reference, const AlignmentRules& rules) {
  StateMap map{.candidate = &candidate};
  for (int rank = 0; rank < reference.world(); ++rank) {
    StateMap part = Aligner(candidate, reference, rank, rules).run();
    if (rank == 0) map.unplaced = part.unplaced;
    const std::set<const Entry*> unplaced(part.unplaced.begin(), part.unplaced.end());
    std::erase_if(map.unplaced, [&](const Entry* entry) { return !unplaced.contains(entry); });
    for (WholeTensor& whole : part.tensors) {
      map.index_by_name[{rank, whole.name()}] = map.tensors.size();
      map.tensors.push_back(std::move(whole));
    }
  }
  return map;
}

}  // namespace rankwise::check
