#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "checker/judge/allowance.h"
#include "checker/judge/judge.h"
#include "rankwise/engine.h"

namespace rankwise {

/// A loss or a norm, in the precision that it is judged in.
at::Tensor judged_scalar(double value, const EngineOptions& options);

/// What the reference computed for one tensor, and how far rounding alone moves it.
struct Expectation {
  Subject subject;
  at::Tensor reference;
  Noise noise;
};

struct Expectations {
  /// Activations; then the loss and the gradients. Both in execution order.
  std::vector<Expectation> forward, backward;
  double grad_norm = 0;
  bool drew_random_numbers = false;
};

/// Two serial runs of a model: the reference, in the run's dtype, and a calibration run that shows
/// its noise. With same bits there is no noise, and only the first.
class References {
 public:
  References(const Model& model, const EngineOptions& options, c10::Device device);
  ~References();

  EngineCore& reference() { return reference_.core(); }
  /// The run's discrete choices, which both take over.
  std::map<std::string, at::Tensor> choices;

  /// Runs both on `batch`, from the reference's weights.
  Expectations run(const Batch& batch);
  /// The same again, with the greatest noise among several further samples.
  Expectations run_thoroughly(const Batch& batch);
  /// For parameter `index`, if it is one that the forward pass may change.
  Expectation expect_buffer(size_t index);
  void finish_step(double grad_norm);

 private:
  /// Without noise.
  Expectation expect(Kind kind, const std::string& name, const at::Tensor& own);
  void measure(Expectation& expected, const at::Tensor& calibration);
  void calibrate(Expectations& expected, const Batch& batch);

  std::unique_ptr<World> world_;
  Engine reference_;
  std::optional<Engine> calibration_;
};

}  // namespace rankwise
