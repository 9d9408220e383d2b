#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "checker/diff/recording/run.h"
#include "checker/diff/recordings.h"
#include "checker/judge/allowance.h"
#include "checker/judge/gradient_noise.h"
#include "checker/judge/judge.h"

namespace rankwise::recording {

/// What the reference computes in, which may be narrower than its weights.
DType precision_of(const Run& reference);

/// Throws unless `twin` is the same run as `reference` in the other precision.
void require_fair_twin(const Run& reference, const Run& twin);

/// Whether `twin` has a gradient that is not finite where the reference's is.
bool overflows_alone(const Run& reference, const Run& twin);

/// How far each tensor of a step may be from the reference's.
class Allowances {
 public:
  /// Without a twin, the noise is a bound from the dtype.
  Allowances(const Run& reference, const Run* twin, const RecordingDiffOptions& options,
             std::vector<Degree> degrees);

  DType precision() const { return precision_; }
  const std::vector<Degree>& degrees() const { return degrees_; }

  /// Whether the noise was neither measured nor given.
  bool is_only_a_bound() const { return twin_ == nullptr && !options_.rtol && !options_.atol; }

  /// `terms` has, by the reference's names, those of each gradient.
  void begin_step(int step, const std::map<std::string, Terms>& terms);

  Noise noise(const TensorView& values, const std::optional<TensorView>& in_twin) const;
  /// Of the tensor that `entry` of the reference describes.
  Noise noise(const Entry& entry) const;
  /// `least` is a floor under the noise, relative.
  Rule rule(const Noise& noise, int64_t elements, double least = 0) const;
  /// For one of the reference's gradients.
  Rule gradient_rule(const Entry& entry) const;
  /// Whether there is little in that gradient but rounding.
  bool is_noise(const Entry& entry) const {
    return gradients_.at({entry.role, entry.name, entry.slot}).noise.dominates();
  }
  /// The relative noise of a norm over all gradients, and so of what is clipped by it.
  double norm_noise() const;

  /// The runs cannot be restarted from one state, so each update, though right, takes them apart.
  /// The next step is allowed more for this distance between the candidate's weight and `entry`.
  void note_drift(const Entry& entry, double distance);
  /// How far apart this step has left the weights, relative, if that is both far and beyond what
  /// rounding does to the twin. Allowing for such a drift would hide whatever caused it.
  std::optional<double> runaway_drift() const;

  /// The weights whose replicas have been stepped on gradients that differ by rounding.
  std::set<std::string> inexact;
  /// Those whose optimizer's state has the reference's names, and another scale.
  std::set<std::string> with_other_state;
  /// Those that a gradient of nothing but rounding has moved apart. That changes no gradient, but
  /// may shift an output, as a critic's last bias does.
  std::set<std::string> parted_by_rounding;
  /// Those of them that are further apart than their last digits, as under Adam, and how far.
  std::map<std::string, double> stepped_apart;
  /// How far each matrix is from the reference's, relative. One that began at zero may be far.
  std::map<std::string, double> matrix_drift;

 private:
  struct Key {
    Role role;
    std::string name;
    std::string slot;

    auto operator<=>(const Key&) const = default;
  };

  struct Gradient {
    Noise noise;
    int64_t elements = 0;
  };
  /// Sums over the weights.
  struct Drift {
    double squares = 0;
    double noise_squares = 0;
    double weight_squares = 0;
  };
  double neighbours_noise(const Entry& entry) const;

  const Run& reference_;
  const Run* twin_;
  const RecordingDiffOptions& options_;
  std::vector<Degree> degrees_;
  DType precision_;
  int step_ = 0;
  std::map<Key, Gradient> gradients_;
  Drift drift_;
  Drift next_drift_;
};

}  // namespace rankwise::recording
