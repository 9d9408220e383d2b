#include "checker/check/guide.h"

#include <algorithm>
#include <functional>

#include "checker/check/sketch.h"
#include "checker/judge/tiling.h"
#include "common/numeric/convert.h"

namespace rankwise::check {
namespace {

const nlohmann::json& numbers_of(const Entry& gradient) {
  return gradient.fields.at("optimizer").at("numbers");
}

bool is_scheduled(const RunLog& run, const Entry& gradient, const std::string& key) {
  for (int step = run.first_step(); step <= run.last_step(); ++step) {
    const Entry* other = run.find(Role::Gradient, step, gradient.rank, gradient.name);
    if (other != nullptr &&
        numbers_of(*other).value(key, nlohmann::json()) != numbers_of(gradient).at(key))
      return true;
  }
  return false;
}

}  // namespace

Guide::Guide(const std::filesystem::path& candidate_folder,
             const std::filesystem::path& probe_folder, const AlignmentRules& rules,
             std::optional<size_t> share)
    : candidate(candidate_folder),
      probe(probe_folder),
      map(align(candidate, probe, rules)),
      data(plan_data(candidate, probe, share)) {}

std::optional<TensorView> Guide::state(const WholeTensor& whole, int step) const {
  if (!map.changes(whole, step)) return std::nullopt;
  return joined(whole, whole.role, step);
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

nlohmann::json Guide::settings(const WholeTensor& whole, int step) const {
  auto followed = nlohmann::json::object();
  if (!data.has_other_replicas || data.is_same_batch || probe.header().at("skipped_steps") > 0)
    return followed;
  for (const Entry* gradient : map.entries(whole, Role::Gradient, step)) {
    for (const auto& [key, value] : numbers_of(*gradient).items()) {
      if (key == "lr" || (key != "step" && is_scheduled(candidate, *gradient, key)))
        followed.emplace(key, value);
    }
  }
  return followed;
}

bool Guide::is_reduced_by_optimizer(const WholeTensor& whole, int step) const {
  const Entries entries = map.entries(whole, Role::Gradient, step);
  const auto is_whole_and_waiting = [&](const Entry* entry) {
    return entry->is("optimizer_communicates") && entry->tensor().shape == whole.shape() &&
           !entry->fields.contains("flat") && !entry->shard();
  };
  const auto differs = [&](const Entry* entry) {
    return entry->tensor().digest != entries[0]->tensor().digest;
  };
  return std::ranges::all_of(entries, is_whole_and_waiting) &&
         std::ranges::any_of(entries, differs);
}

ShardedTensor Guide::pieces(const WholeTensor& whole, Role role, int step,
                            const std::string& slot) const {
  ShardedTensor tensor = map.read(whole, role, step, slot);
  if ((role != Role::Gradient && role != Role::Unclipped) || !is_reduced_by_optimizer(whole, step))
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
