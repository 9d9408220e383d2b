#include "checker/diff/recording/allowances.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/numeric/compare.h"

namespace rankwise::recording {
namespace {

/// In a tensor of no more elements, the twin may agree with the reference by luck.
constexpr int64_t kTiny = 8;

/// The relative noise that honest runs stay under, where none was measured.
double noise_bound(DType precision) {
  return (size_of(precision) <= 2 ? 8 : 256) * unit_roundoff(precision);
}

}  // namespace

DType precision_of(const Run& reference) {
  DType precision = DType::Float64;
  bool has_floats = false;
  for (const auto& [role, step] :
       {std::pair(Role::Weight, 0), {Role::Activation, 1}, {Role::Gradient, 1}, {Role::Named, 1}}) {
    Entries entries = reference.all(role, step);
    // Master weights have a dtype of their own.
    if (!std::ranges::all_of(entries, is_loose)) std::erase_if(entries, is_loose);
    std::map<DType, size_t> counts;
    for (const Entry* entry : entries) ++counts[entry->dtype];
    for (const auto& [dtype, count] : counts) {
      if (!is_floating(dtype) || 4 * count < entries.size()) continue;
      has_floats = true;
      if (unit_roundoff(dtype) > unit_roundoff(precision)) precision = dtype;
    }
  }
  // The outputs that show autocast may not have been recorded.
  if (const auto passes = reference.pass_precision(); passes && size_of(*passes) <= 2)
    precision = std::ranges::max(precision, *passes, {}, unit_roundoff);
  return has_floats ? precision : DType::Float32;
}

void require_fair_twin(const Run& reference, const Run& twin) {
  const std::string folder = printable(twin.folder().string());
  const bool is_wide = precision_of(reference) == DType::Float64;
  const std::string remedy =
      is_wide ? "record the reference's command without --float64 or, if the program itself "
                "computes in fp64, leave out --calibrate"
              : "record the reference's own command with --float64, which widens a model when it "
                "is called, as in model(x); the same seed draws other values in float64";
  if (twin.world() != 1) fail("{} is a run of {} ranks: {}", folder, twin.world(), remedy);
  // Master weights that a program keeps by hand stay in fp32, which is wide enough beside 16 bits.
  // So does a bare parameter, such as a prompt, which is enough if the passes are wide.
  const Entries& outputs = twin.all(Role::Activation, 1);
  const bool has_wide_passes = !is_wide && !outputs.empty() && outputs[0]->dtype == DType::Float64;
  const bool is_wide_enough = precision_of(twin) == DType::Float32 &&
                              (size_of(precision_of(reference)) == 2 || has_wide_passes);
  if (!is_wide_enough && precision_of(twin) != (is_wide ? DType::Float32 : DType::Float64)) {
    fail("{} is a run in {}, which cannot calibrate one in {}: {}", folder,
         name_of(precision_of(twin)), name_of(precision_of(reference)), remedy);
  }
  const auto distance_between = [&](const Entry& in_twin, const Entry& own) {
    return compare(twin.values(in_twin), reference.values(own), {.equal_nan = true})
        .relative_error();
  };
  // One may be a statistic of the data, which the twin rounds otherwise.
  for (const Entry* weight : reference.all(Role::Weight, 0)) {
    const Entry* other = twin.find(Role::Weight, 0, 0, weight->name);
    if (other == nullptr || other->shape != weight->shape ||
        distance_between(*other, *weight) > kAnyOrder) {
      fail("{} did not start from the reference's weights ({} is not the same): {}", folder,
           printable(weight->name), remedy);
    }
  }
  for (int step = 1; step <= std::min(reference.steps(), twin.steps()); ++step) {
    const Entries& ours = twin.all(Role::Input, step);
    const Entries& theirs = reference.all(Role::Input, step);
    for (size_t i = 0; i < std::min(ours.size(), theirs.size()); ++i) {
      // Whatever the model's dtype, a frozen encoder may have made them in 16 bits.
      const double leeway = is_floating(theirs[i]->dtype) ? 4 * noise_bound(DType::BFloat16) : 0;
      if (ours[i]->shape != theirs[i]->shape || distance_between(*ours[i], *theirs[i]) > leeway) {
        fail("{} had other input data than the reference in step {}: seed the data, and {}", folder,
             step, remedy);
      }
    }
  }
}

bool overflows_alone(const Run& reference, const Run& twin) {
  return std::ranges::any_of(twin.entries(), [&](const Entry& wide) {
    const Entry* own = reference.find(Role::Gradient, wide.step, 0, wide.name);
    return wide.role == Role::Gradient && own != nullptr && own->shape == wide.shape &&
           !std::isfinite(
               compare(twin.values(wide), reference.values(*own), {.equal_nan = true}).distance());
  });
}

Allowances::Allowances(const Run& reference, const Run* twin, const RecordingDiffOptions& options,
                       std::vector<Degree> degrees)
    : reference_(reference),
      twin_(twin),
      options_(options),
      degrees_(std::move(degrees)),
      precision_(precision_of(reference)) {}

void Allowances::begin_step(int step, const std::map<std::string, Terms>& terms) {
  constexpr double kConfirmed = 1e-4;
  constexpr double kMostLent = 1e-3;
  step_ = step;
  drift_ = std::exchange(next_drift_, {});
  gradients_.clear();
  for (const Role role : {Role::Unclipped, Role::Gradient}) {
    for (const Entry* entry : reference_.all(role, step)) {
      gradients_[{role, entry->name, entry->slot}] = {noise(*entry), element_count(entry->shape)};
    }
    std::map<std::string, double> borrowed;
    for (const Entry* entry : reference_.all(role, step)) {
      // A sum whose terms cancel has the noise of its terms, which its own size does not show.
      const auto& [own, elements] = gradients_.at({role, entry->name, entry->slot});
      if (!(own.distance > 0) || (elements > kTiny && twin_ != nullptr)) continue;
      const double lent = neighbours_noise(*entry) * std::sqrt(elements) / (twin_ ? 1 : 8);
      // One whose digits the twin confirms is small for another reason, such as a gate.
      const bool is_confirmed = twin_ != nullptr && own.distance < kConfirmed * own.norm;
      borrowed[entry->name] = is_confirmed ? std::min(lent, kMostLent * own.norm) : lent;
    }
    std::vector<GradientNoise> pooled;
    for (auto& [key, gradient] : gradients_) {
      if (key.role != role) continue;
      gradient.noise.distance = std::max(gradient.noise.distance, borrowed[key.name]);
      pooled.push_back({&gradient.noise, gradient.elements,
                        terms.contains(key.name) ? terms.at(key.name) : Terms{}});
    }
    pool_noise(pooled, precision_);
    // Without a twin, a gradient that is zero on paper cannot be told from a small one.
    for (const GradientNoise& gradient : pooled)
      gradient.noise->is_negligible |= twin_ == nullptr && gradient.noise->dominates();
  }
}

Noise Allowances::noise(const TensorView& values, const std::optional<TensorView>& in_twin) const {
  if (!is_floating(values.dtype)) return {0, norm_of(values)};
  if (in_twin && in_twin->shape == values.shape) return measure_noise(values, *in_twin, precision_);
  const double norm = norm_of(values);
  return {noise_bound(precision_) * norm, norm};
}

Noise Allowances::noise(const Entry& entry) const {
  const Entry* other =
      twin_ ? twin_->find(entry.role, entry.step, 0, entry.name, entry.slot) : nullptr;
  return noise(reference_.values(entry),
               other ? std::optional(twin_->values(*other)) : std::nullopt);
}

Rule Allowances::rule(const Noise& noise, int64_t elements, double least) const {
  Rule rule{.below_noise = noise.is_negligible, .degrees = degrees_};
  if (options_.rtol || options_.atol) {
    rule.allowed = options_.rtol.value_or(0) * noise.norm +
                   options_.atol.value_or(0) * std::sqrt(static_cast<double>(elements));
    return rule;
  }
  double drift = 1;
  if (drift_.noise_squares > 0) {
    drift = std::max(drift, std::sqrt(drift_.squares / drift_.noise_squares));
    least = std::max(least, (twin_ ? 2 : 16) * std::sqrt(drift_.squares / drift_.weight_squares));
  }
  rule.allowed =
      noise_multiple(step_, elements) * std::max(noise.distance * drift, least * noise.norm);
  return rule;
}

/// For each element, of the noisiest of the nearest large gradients in the module tree.
double Allowances::neighbours_noise(const Entry& entry) const {
  std::string module = entry.name;
  double greatest = 0;
  while (greatest == 0 && !module.empty()) {
    module = parent_of(module);
    for (const auto& [key, other] : gradients_) {
      if (key.role != entry.role || other.elements <= kTiny || key.name == entry.name ||
          !is_within(key.name, module)) {
        continue;
      }
      greatest = std::max(greatest, other.noise.distance / std::sqrt(other.elements));
    }
    if (element_count(entry.shape) > kTiny) break;
  }
  return greatest;
}

Rule Allowances::gradient_rule(const Entry& entry) const {
  const auto& [noise, elements] = gradients_.at({entry.role, entry.name, entry.slot});
  const bool is_clipped = entry.role == Role::Gradient;
  return rule(noise, elements, is_clipped ? norm_noise() : 0);
}

double Allowances::norm_noise() const {
  double noise_squares = 0;
  double squares = 0;
  int64_t longest = 0;
  for (const auto& [key, gradient] : gradients_) {
    if (key.role != Role::Gradient || !key.slot.empty()) continue;
    noise_squares += gradient.noise.distance * gradient.noise.distance;
    squares += gradient.noise.norm * gradient.noise.norm;
    longest = std::max(longest, gradient.elements);
  }
  // torch adds up the squares one after another, in fp32 at least.
  const double summing = unit_roundoff(precision_ == DType::Float64 ? precision_ : DType::Float32) *
                         std::sqrt(longest) / 16;
  return std::max(summing, squares > 0 ? std::sqrt(noise_squares / squares) / 2 : 0);
}

void Allowances::note_drift(const Entry& entry, double distance) {
  const Entry* gradient = reference_.find(Role::Gradient, entry.step, 0, entry.name);
  if (gradient == nullptr || !std::isfinite(distance)) return;
  if (is_noise(*gradient)) {
    if (distance > 0) parted_by_rounding.insert(entry.name);
    const double last_digits = 16 * unit_roundoff(entry.dtype) * norm_of(reference_.values(entry));
    if (distance > last_digits)
      stepped_apart[entry.name] = std::max(stepped_apart[entry.name], distance);
    return;
  }
  const Noise own = noise(entry);
  if (entry.shape.size() > 1 && own.norm > 0) matrix_drift[entry.name] = distance / own.norm;
  next_drift_.noise_squares += own.distance * own.distance;
  next_drift_.squares += distance * distance;
  next_drift_.weight_squares += own.norm * own.norm;
}

std::optional<double> Allowances::runaway_drift() const {
  constexpr double kFar = 0.01;
  constexpr double kNoiseMultiple = 16;
  const double distance = std::sqrt(next_drift_.squares);
  const double norm = std::sqrt(next_drift_.weight_squares);
  if (distance <= std::max(kFar * norm, kNoiseMultiple * std::sqrt(next_drift_.noise_squares))) {
    return std::nullopt;
  }
  return distance / norm;
}

}  // namespace rankwise::recording
