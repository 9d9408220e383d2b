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
class PendingChecks {
 public:
  using Handler = std::function<void(const ShardedTensor&)>;

  void add(std::string name, Shape shape, Handler handler);
  /// Collective; only rank 0's checks count.
  void gather_and_check(const Group& everyone, c10::Device device,
                        const std::vector<LocalTensor>& locals) const;

 private:
  std::vector<TensorRequest> wanted_;
  std::vector<Handler> handlers_;
};

/// The name under which ranks hold a tensor for its check.
std::string key_of(Kind kind, const std::string& name);
/// The same for a parameter's value in the working dtype, beside its master weight.
inline std::string working_copy(const std::string& name) { return key_of(Kind::Weight, name); }

/// Rank 0's part in `verify`: it runs the serial references, and holds the run to them. Each
/// method makes the checks for one phase of a step.
class Verifier {
 public:
  Verifier(const Model& model, const EngineOptions& options, c10::Device device);

  PendingChecks initial_weights();
  /// Takes over the run's discrete choices, so that a flipped tie is not mistaken for a fault.
  PendingChecks choices(const std::vector<TensorRequest>& made);
  /// Runs the references on `batch`. `grad_norm` is the run's.
  PendingChecks forward_and_backward(const Batch& batch, double grad_norm);
  /// Whether those found a fault so slight that it may be bad luck in the measured noise.
  bool is_marginal() const { return is_marginal_; }
  /// Judges the same again, after measuring the noise more thoroughly.
  PendingChecks resample_noise(const Batch& batch, double grad_norm);
  /// Replays the update on the run's gradients, and leaves the references in the run's state.
  PendingChecks update(double grad_norm);
  void finish_step(double grad_norm) { references_.finish_step(grad_norm); }

  /// Whether further checks would tell nothing.
  bool decided() const { return checker_.diverged() || is_inconclusive_; }
  Report report();

 private:
  int step() { return static_cast<int>(references_.reference().steps) + 1; }
  PendingChecks judge_passes(Expectations expected, double grad_norm);
  /// Adds an item that reports a tensor which no rank holds, and passes any other to `judge`.
  void expect(PendingChecks& checks, const std::string& key, const Subject& subject,
              const at::Tensor& like, PendingChecks::Handler judge);
  void expect_close(PendingChecks& checks, const Expectation& expected);
  void expect_norm(PendingChecks& checks);
  void judge_replay(const Subject& subject, const ShardedTensor& tensor, const at::Tensor& replay,
                    const std::optional<TensorView>& before = std::nullopt);
  void set_inconclusive(std::string reason);

  EngineOptions options_;
  Checker checker_;
  References references_;
  bool is_inconclusive_ = false;
  bool is_marginal_ = false;
  bool saw_gradients_ = false;
};

}  // namespace rankwise
