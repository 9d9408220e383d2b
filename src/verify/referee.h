#pragma once

#include <functional>
#include <string>
#include <vector>

#include "check/checker.h"
#include "parallel/microbatch.h"
#include "rankwise/engine.h"
#include "train/engine_core.h"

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
  /// Replays the update on the run's gradients, and leaves the references in the run's state.
  Agenda update(double grad_norm);
  void finish_step(double grad_norm);

  /// Whether further checks would tell nothing.
  bool decided() const { return checker_.diverged() || unfair_; }
  Report report();

 private:
  /// The world of a serial run.
  class Alone final : public World {
   public:
    explicit Alone(c10::Device device) : device_(device) {}
    int rank() const override { return 0; }
    int size() const override { return 1; }
    c10::Device device() const override { return device_; }
    Seconds timeout() const override { return {}; }
    c10::intrusive_ptr<c10d::Backend> connect(const std::string& name,
                                              const std::vector<int>& members,
                                              Seconds timeout) override;

   private:
    c10::Device device_;
  };

  struct Outcome {
    Probe probe;
    at::Tensor loss;
    double grad_norm = 0;
  };

  struct Expectation {
    Subject subject;
    at::Tensor reference;
    Noise noise;
  };

  static void pool_noise(std::vector<Expectation>& expectations);
  Outcome run_reference(Engine& engine, const Batch& batch);
  Subject subject(Kind kind, std::string name) {
    return {static_cast<int>(reference_.steps()) + 1, kind, std::move(name)};
  }
  /// Adds an item that reports a tensor which no rank holds, and passes any other to `judge`.
  void demand(Agenda& agenda, const std::string& key, const Subject& subject,
              const at::Tensor& like, Agenda::Handler judge);
  Expectation expect(Kind kind, const std::string& name, const at::Tensor& reference,
                     const at::Tensor& twin);
  void demand_near(Agenda& agenda, const std::vector<Expectation>& expectations);
  void demand_norm(Agenda& agenda);
  /// In fp16, whether the step overflowed on either side, so that its gradients say nothing.
  bool overflowed(double run_norm, double reference_norm);

  EngineOptions options_;
  Checker checker_;
  Alone alone_;
  /// In the run's dtype, and in the one that shows its rounding noise.
  Engine reference_, twin_;
  std::map<std::string, at::Tensor> choices_;
  bool unfair_ = false;
  bool saw_gradients_ = false;
};

}  // namespace rankwise
