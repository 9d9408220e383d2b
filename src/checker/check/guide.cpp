#include "checker/check/guide.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "checker/check/late_reduction.h"
#include "checker/check/sketch.h"
#include "checker/judge/allowance.h"
#include "checker/judge/tiling.h"
#include "common/numeric/convert.h"

namespace rankwise::check {
namespace {

/// Joins the first replica of every shard, then the second, and so on, if all have as many.
ShardedTensor with_whole_replicas(const ShardedTensor& tensor) {
  const Tiling tiling(tensor);
  std::vector<ShardedTensor> replicas;
  for (const Cell& cell : tiling.cells()) {
    if (cell.terms.size() != 1) return tensor;
    if (replicas.empty()) replicas.resize(cell.terms[0].size(), {tensor.shape, tensor.dtype});
    if (replicas.size() != cell.terms[0].size()) return tensor;
    for (auto whole = replicas.begin(); const Replica& replica : cell.terms[0])
      (whole++)->pieces.push_back({replica.rank, cell.origin, replica.values});
  }
  ShardedTensor joined{tensor.shape, tensor.dtype};
  for (const ShardedTensor& whole : replicas)
    joined.pieces.push_back(
        {whole.pieces[0].rank, Shape(tensor.shape.size()), Tiling(whole).read_all()});
  return joined;
}

}  // namespace

Guide::Guide(const std::filesystem::path& candidate_folder,
             const std::filesystem::path& probe_folder, const AlignmentRules& rules,
             const DataChoice& choice)
    : candidate(candidate_folder),
      probe(probe_folder),
      map(align(candidate, probe, rules)),
      data(plan_data(candidate, probe, choice)) {}

std::optional<TensorView> Guide::state(const WholeTensor& whole, int step) const {
  if (whole.is_per_rank || !map.changes(whole, step)) return std::nullopt;
  if (step < candidate.first_step() && begins_as_tally(whole))
    return Tiling(sum_of_replicas(map.read(whole, whole.role, step))).read_all();
  return joined(whole, whole.role, step);
}

bool Guide::keeps_own(const WholeTensor& whole, int step, const TensorView& own) const {
  // The judge holds the form to the noise, which is not known yet.
  constexpr double kFarNearer = 0.1;
  const ShardedTensor theirs = map.read(whole, whole.role, step);
  if (theirs.pieces.empty() || own.shape != theirs.shape) return false;
  const TensorView first = Tiling(theirs).read_all();
  const bool replicas_differ = !judge({}, theirs, first, {}).passed();
  // A parallel reference has only its own part of a tally.
  if (replicas_differ && probe.world() > 1) return true;
  const double distance = compare(first, own, {.equal_nan = true}).distance();
  return distance > replay_allowance(own, nullptr, theirs.dtype) &&
         (has_as_many_passes(step) || replicas_differ) &&
         restate(history(whole, step), own, kFarNearer * distance);
}

BufferHistory Guide::history(const WholeTensor& whole, int step) const {
  BufferHistory history{.world = candidate.world()};
  for (int at = candidate.first_step() - 1; at <= step; ++at)
    history.states.push_back(with_whole_replicas(map.read(whole, whole.role, at)));
  for (const Entry* input : candidate.all(Role::Input, step)) history.rows += input->shape().at(0);
  return history;
}

bool Guide::begins_as_tally(const WholeTensor& whole) const {
  const int step = candidate.first_step() - 1;
  if (step == 0 || whole.role != Role::Buffer || !map.changes(whole, step + 1)) return false;
  const ShardedTensor theirs = map.read(whole, whole.role, step);
  const TensorView first = Tiling(theirs).read_all();
  const Rule drift{.allowed = inexact_update(theirs.dtype) * norm_of(first),
                   .identical_replicas = false};
  return !judge({}, theirs, first, drift).passed();
}

bool Guide::has_as_many_passes(int step) const {
  return candidate.of_rank(Role::Input, step, 0).size() ==
         probe.of_rank(Role::Input, step, 0).size();
}

std::optional<TensorView> Guide::optimizer_state(const WholeTensor& whole, const std::string& slot,
                                                 const Shape& shape) const {
  const int step = candidate.first_step() - 1;
  if (shape == whole.shape()) return joined(whole, Role::State, step, slot);
  // A count, or a factor as Adafactor's.
  for (const Entry* entry : map.entries(whole, Role::State, step, slot)) {
    if (entry->tensor().shape == shape) return candidate.values(*entry);
  }
  return std::nullopt;
}

std::vector<std::vector<double>> Guide::sketch_pieces(const WholeTensor& whole, int step,
                                                      const std::string& slot,
                                                      const TensorView& values) const {
  std::vector<std::vector<double>> sketches;
  if (values.shape != whole.shape()) return sketches;
  for (const auto& [location, entry] : map.slots(whole, step, slot))
    sketches.push_back(to_doubles(sketch_of(cut_as(*entry, *location, values))));
  return sketches;
}

std::optional<Guide::Scaled> Guide::gradient(const WholeTensor& whole, int step) const {
  const auto values = joined(whole, Role::Gradient, step);
  if (!values) return std::nullopt;
  return Scaled{*values, map.entries(whole, Role::Gradient, step).front()->scale()};
}

bool Guide::has_other_global_batch() const {
  return data.replica_ratio != 1 && !data.is_same_batch && !data.is_same_size &&
         probe.header().at("skipped_steps") == 0;
}

bool Guide::may_scale_by(double factor) const {
  const double n = data.replica_ratio;
  return has_other_global_batch() &&
         std::ranges::any_of(std::array{n, 1 / n, std::sqrt(n), 1 / std::sqrt(n)},
                             [&](double rule) { return std::abs(factor / rule - 1) < 1e-3; });
}

Freedom Guide::freedom(const std::string& setting) const {
  const auto [known, is_new] = freedoms_.try_emplace(setting);
  if (is_new) known->second = freedom_of(*this, setting);
  return known->second;
}

nlohmann::json Guide::settings(const WholeTensor& whole, int step, size_t turns_back) const {
  auto followed = nlohmann::json::object();
  if (!has_other_global_batch()) return followed;
  for (const Entry* gradient : map.entries(whole, Role::Gradient, step)) {
    if (turns_back >= gradient->turns()) continue;
    for (const auto& [key, value] : gradient->optimizer(turns_back).at("numbers").items()) {
      if (key != "step" && freedom(key) != Freedom::Fixed) followed.emplace(key, value);
    }
  }
  return followed;
}

nlohmann::json Guide::settings_to_take(const WholeTensor& whole, int step,
                                       const nlohmann::json& own) const {
  const Entry* probed = probe.find(Role::Gradient, step, whole.rank(), whole.name());
  const size_t turn = own.at("turn");
  const size_t turns_back =
      probed != nullptr && turn < probed->turns() ? probed->turns() - 1 - turn : 0;
  nlohmann::json taken = settings(whole, step, turns_back);
  for (const Entry* gradient : map.entries(whole, Role::Gradient, step)) {
    if (turns_back >= gradient->turns()) continue;
    const nlohmann::json& optimizer = gradient->optimizer(turns_back);
    if (optimizer.at("algorithm") != own.at("algorithm")) continue;
    for (const auto& [key, number] : optimizer.at("numbers").items()) {
      const double theirs = number;
      const double ours = own.at("numbers").value(key, theirs);
      const bool is_count = theirs == std::trunc(theirs) && ours == std::trunc(ours);
      if (theirs != ours && !is_count && std::abs(theirs / ours - 1) <= kBluntest)
        taken.emplace(key, theirs);
    }
    break;
  }
  return taken;
}

bool Guide::is_reduced_late(const WholeTensor& whole, int step) const {
  if (!is_apart(map, whole, step)) return false;
  const auto communicates = [](const Entry* entry) { return entry->is("optimizer_communicates"); };
  if (std::ranges::all_of(map.entries(whole, Role::Gradient, step), communicates)) return true;
  const auto [known, is_new] = keeps_weights_alike_.try_emplace(step);
  if (is_new) known->second = keeps_weights_alike(map, step);
  return known->second;
}

bool Guide::has_own_momentum(const WholeTensor& whole, int step) const {
  return is_reduced_late(whole, step) &&
         map.entries(whole, Role::Gradient, step)[0]->optimizer()["algorithm"] == "SGD";
}

ShardedTensor Guide::pieces(const WholeTensor& whole, Role role, int step,
                            const std::string& slot) const {
  ShardedTensor tensor = map.read(whole, role, step, slot);
  const bool is_gradient = role == Role::Gradient || role == Role::Unclipped;
  if (is_gradient ? !is_reduced_late(whole, step)
                  : role != Role::State || !has_own_momentum(whole, step + 1))
    return tensor;
  const double share = 1.0 / static_cast<double>(tensor.pieces.size());
  for (Piece& piece : tensor.pieces) {
    piece.term = piece.rank;
    piece.values = scaled(piece.values, share);
  }
  return tensor;
}

std::optional<TensorView> Guide::joined(const WholeTensor& whole, Role role, int step,
                                        const std::string& slot) const {
  const ShardedTensor tensor = pieces(whole, role, step, slot);
  if (tensor.pieces.empty()) return std::nullopt;
  return Tiling(tensor).read_all();
}

TensorView Guide::values(const RunLog& reference, const Entry& own) const {
  const auto base = own.fields.find("exceeds");
  if (base == own.fields.end()) return reference.values(own);
  const WholeTensor& whole = *map.find(own.rank, own.name);
  TensorView theirs = joined(whole, role_named(*base), own.step).value();
  const TensorView excess = reference.values(own);
  if (excess.numel() == 0) return theirs;
  std::vector<double> sum = to_doubles(theirs);
  std::ranges::transform(sum, to_doubles(excess), sum.begin(), std::plus());
  return view_of_doubles(std::move(sum), whole.shape());
}

}  // namespace rankwise::check
