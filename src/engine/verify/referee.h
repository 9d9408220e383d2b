#pragma once

#include <functional>
#include <string>
#include <vector>

#include "checker/judge/checker.h"
#include "engine/parallel/microbatch.h"
#include "engine/train/engine_core.h"
#include "engine/verify/references.h"
#include "rankwise/engine.h"

namespace rankwise {

/// The tensors that rank 0 wants from the run next, and what it will do with each.
class Agenda {
 public:
  using Handler = std::function<void(const ShardedTensor&)>;

  void add(std::string name, Shape shape, Handler handler);
  /// Collective; only rank 0's agenda counts.
  void hear(const Group& everyone, c10::Device device, const std::vector<Holding>& holdings) const;

 private:
  std::vector<Wanted> wanted_;
  std::vector<Handler> handlers_;
};

/// The name under which ranks hold a tensor for an agenda.
std::string docket(Kind kind, const std::string& name);
/// The same for a parameter's value in the working dtype, beside its master weight.
inline std::string working_copy(const std::string& name) { return docket(Kind::Weight, name); }

/// Rank 0's part in `verify`: it runs the serial references, and holds the run to them. Each
/// method makes the agenda for one phase of a step.
class Referee {
 public:
  Referee(const Model& model, const EngineOptions& options, c10::Device device);

  Agenda initial_weights();
  /// Takes over the run's discrete choices, so that a flipped tie is not mistaken for a fault.
  Agenda choices(const std::vector<Wanted>& made);
  /// Runs the references on `batch`. `grad_norm` is the run's.
  Agenda forward_and_backward(const Batch& batch, double grad_norm);
  /// Whether those found a fault so slight that it may be bad luck in the measured noise.
  bool has_doubts() const { return in_doubt_; }
  /// Judges the same again, after measuring the noise more thoroughly.
  Agenda second_opinion(const Batch& batch, double grad_norm);
  /// Replays the update on the run's gradients, and leaves the references in the run's state.
  Agenda update(double grad_norm);
  void finish_step(double grad_norm) { references_.finish_step(grad_norm); }

  /// Whether further checks would tell nothing.
  bool decided() const { return checker_.diverged() || unfair_; }
  Report report();

 private:
  int step() { return static_cast<int>(references_.reference().steps) + 1; }
  Agenda judge_passes(Expectations expected, double grad_norm);
  /// Adds an item that reports a tensor which no rank holds, and passes any other to `judge`.
  void demand(Agenda& agenda, const std::string& key, const Subject& subject,
              const at::Tensor& like, Agenda::Handler judge);
  void demand_near(Agenda& agenda, const Expectation& expected);
  void demand_norm(Agenda& agenda);
  void give_up(std::string reason);

  EngineOptions options_;
  Checker checker_;
  References references_;
  bool unfair_ = false;
  bool in_doubt_ = false;
  bool saw_gradients_ = false;
};

}  // namespace rankwise
