#include "checker/diff/recording/moving_average.h"

#include <algorithm>
#include <cmath>

#include "checker/judge/tiling.h"
#include "common/numeric/convert.h"

namespace rankwise::recording {
namespace {

/// Some rate fits fewer elements, or a smaller multiple of the rounding, by chance.
constexpr int64_t kLeastElements = 4;
constexpr double kLeastChange = 4;

/// From where an average is to the weight that it follows.
struct Path {
  TensorView start;
  TensorView end;

  double length() const { return compare(start, end).distance(); }

  TensorView at(double rate) const {
    std::vector<double> values = to_doubles(start);
    std::ranges::transform(values, to_doubles(end), values.begin(),
                           [&](double from, double to) { return std::lerp(from, to, rate); });
    return view_of_doubles(std::move(values), start.shape);
  }

  /// Nothing unless `values` lie on the path, up to `rounding`.
  std::optional<double> rate_of(const TensorView& values, double rounding) const {
    if (!(compare(values, start).distance() > kLeastChange * rounding)) return std::nullopt;
    const double rate =
        std::clamp(compare(difference(values, start), difference(end, start)).slope(), 0., 1.);
    return compare(values, at(rate)).distance() <= rounding ? std::optional(rate) : std::nullopt;
  }
};

std::optional<TensorView> in_reference(const Pairing& pairing, const Weight& weight, int step) {
  const Entry* entry = pairing.reference.find(Role::Weight, step, 0, weight.name());
  if (entry == nullptr || entry->shape != weight.reference->shape) return std::nullopt;
  return pairing.reference.values(*entry);
}

std::optional<TensorView> in_candidate(const Pairing& pairing, const Weight& weight, int step) {
  const Tiling tiling(assemble(pairing.candidate, weight, Role::Weight, step).tensor);
  return tiling.gap() == nullptr ? std::optional(tiling.read_all()) : std::nullopt;
}

}  // namespace

std::vector<const Weight*> likely_sources(const Pairing& pairing, const Entry& entry) {
  std::vector<const Weight*> sources;
  int64_t longest = 1;
  const std::string name = "." + pairing.reference.bare(entry.name);
  for (const Weight& weight : pairing.weights) {
    if (weight.reference->shape != entry.shape) continue;
    const std::string other = "." + pairing.reference.bare(weight.name());
    const int64_t ending =
        std::mismatch(name.rbegin(), name.rend(), other.rbegin(), other.rend()).first -
        name.rbegin();
    if (ending > longest) sources.clear();
    longest = std::max(longest, ending);
    if (ending == longest) sources.push_back(&weight);
  }
  return sources;
}

std::optional<Replayed> replay_average(const Pairing& pairing, const Carried& state) {
  const TensorView after = pairing.reference.values(state.entry);
  if (!is_floating(after.dtype) || after.numel() < kLeastElements ||
      state.before.has_value() != state.reference_before.has_value())
    return std::nullopt;
  const int step = state.subject.step;
  for (const Weight* source : state.sources) {
    if (pairing.allowances.inexact.contains(source->name())) continue;
    // An average may be taken after the optimizer's step or before it. A new one begins as a copy.
    for (const int taken : {step, step - 1}) {
      const auto path_in = [&](const auto& weight_in, const std::optional<TensorView>& before) {
        const auto start = before ? before : weight_in(pairing, *source, step - 1);
        const auto end = weight_in(pairing, *source, taken);
        return start && end ? std::optional(Path{*start, *end}) : std::nullopt;
      };
      const std::optional<Path> theirs = path_in(in_reference, state.reference_before);
      if (!theirs) continue;
      const double rounding = replay_allowance(after, &theirs->start, after.dtype);
      const std::optional<double> rate = theirs->rate_of(after, rounding);
      if (!rate) continue;
      // The rate is known only as well as the reference's rounding shows it.
      if (const std::optional<Path> ours = path_in(in_candidate, state.before))
        return Replayed{ours->at(*rate), rounding * ours->length() / theirs->length()};
    }
  }
  return std::nullopt;
}

}  // namespace rankwise::recording
