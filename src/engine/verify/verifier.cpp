#include "engine/verify/verifier.h"

#include <cmath>

#include "checker/report/render.h"
#include "common/sharding/shares.h"
#include "engine/kernels/precision.h"
#include "engine/layout/rules.h"
#include "engine/tensors/tensor_view.h"

namespace rankwise {
namespace {

CheckerOptions checker_options(const EngineOptions& options) {
  const Layout& l = options.layout;
  return {.precision = dtype_of(options.dtype),
          .degrees = {{"the data-parallel degree", l.dp},
                      {"the context-parallel degree", l.cp},
                      {"the tensor-parallel degree", l.tp},
                      {"the tensor grid's side", grid_side(l)},
                      {"the expert-parallel degree", l.ep},
                      {"the microbatch count", l.microbatch_count()},
                      {"the pipeline's stage count", l.pp},
                      {"the world size", l.ranks()}}};
}

/// A tensor this many times over its allowance is wrong whatever the luck.
constexpr double kClearExcess = 16;

/// Whether the weights that layers read are kept apart from those that the optimizer writes.
bool has_working_copy(const EngineOptions& options) {
  return options.layout.zero_size() > 1 || options.dtype != wide_type(options.dtype);
}

void copy_from_run(const std::string& name, const ShardedTensor& theirs, const at::Tensor& own) {
  read_shard(name, theirs, whole_shard(theirs.shape), own);
}

}  // namespace

void PendingChecks::add(std::string name, Shape shape, Handler handler) {
  wanted_.push_back({std::move(name), std::move(shape)});
  handlers_.push_back(std::move(handler));
}

void PendingChecks::gather_and_check(const Group& everyone, c10::Device device,
                                     const std::vector<LocalTensor>& locals) const {
  collect(everyone, device, locals, wanted_,
          [&](size_t index, const ShardedTensor& tensor) { handlers_[index](tensor); });
}

std::string key_of(Kind kind, const std::string& name) {
  return fmt::format("{} {}", name_of(kind), name);
}

Verifier::Verifier(const Model& model, const EngineOptions& options, c10::Device device)
    : options_(options), checker_(checker_options(options)), references_(model, options, device) {}

void Verifier::expect(PendingChecks& checks, const std::string& key, const Subject& subject,
                      const at::Tensor& like, PendingChecks::Handler judge) {
  checks.add(key, like.sizes().vec(),
             [this, subject, judge = std::move(judge)](const ShardedTensor& tensor) {
               if (!tensor.pieces.empty()) {
                 judge(tensor);
               } else if (element_count(tensor.shape) > 0) {
                 checker_.missing(subject);
               }
             });
}

void Verifier::expect_close(PendingChecks& checks, const Expectation& expected) {
  const auto judge = [this, expected](const ShardedTensor& tensor) {
    const auto& [what, reference, noise] = expected;
    const bool is_root = !decided();
    if (options_.same_bits) return checker_.identical(what, tensor, view_of(reference));
    checker_.within_noise(what, tensor, view_of(reference), noise);
    if (is_root && decided()) {
      const Finding root = checker_.report().findings.front();
      is_marginal_ = noise.dominates() ||
                     (root.error > root.allowed && root.error < kClearExcess * root.allowed);
    }
    // The norm and the update are replayed on the run's own gradients.
    if (what.kind == Kind::Gradient && !decided()) copy_from_run(what.name, tensor, reference);
  };
  expect(checks, key_of(expected.subject.kind, expected.subject.name), expected.subject,
         expected.reference, judge);
}

void Verifier::judge_replay(const Subject& subject, const ShardedTensor& tensor,
                            const at::Tensor& replay, const std::optional<TensorView>& before) {
  if (options_.same_bits) return checker_.identical(subject, tensor, view_of(replay));
  checker_.replayed(subject, tensor, view_of(replay), before);
}

void Verifier::set_inconclusive(std::string reason) {
  is_inconclusive_ = true;
  checker_.inconclusive(std::move(reason));
}

PendingChecks Verifier::initial_weights() {
  PendingChecks checks;
  for (const ParameterPtr& parameter : references_.reference().parameters) {
    const Subject weight{0, Kind::Weight, parameter->name};
    expect(checks, working_copy(parameter->name), weight, parameter->value,
           [=, this](const ShardedTensor& tensor) {
             checker_.identical(weight, tensor, view_of(parameter->value));
           });
  }
  return checks;
}

PendingChecks Verifier::choices(const std::vector<TensorRequest>& made) {
  references_.choices.clear();
  PendingChecks checks;
  for (const TensorRequest& choice : made) {
    if (!references_.choices.emplace(choice.name, at::zeros(choice.shape, at::kLong)).second) {
      continue;
    }
    checks.add(choice.name, choice.shape, [this, name = choice.name](const ShardedTensor& tensor) {
      copy_from_run(name, tensor, references_.choices[name]);
    });
  }
  return checks;
}

PendingChecks Verifier::forward_and_backward(const Batch& batch, double grad_norm) {
  return judge_passes(references_.run(batch), grad_norm);
}

PendingChecks Verifier::resample_noise(const Batch& batch, double grad_norm) {
  checker_.retract(step());
  return judge_passes(references_.run_thoroughly(batch), grad_norm);
}

PendingChecks Verifier::judge_passes(Expectations expected, double grad_norm) {
  PendingChecks checks;
  is_marginal_ = false;
  const bool is_scaled = options_.dtype == at::kHalf;
  const bool reference_is_finite = std::isfinite(expected.grad_norm);
  if (expected.drew_random_numbers) {
    set_inconclusive(
        "the model draws from torch's global random generator, so no two runs agree. Use "
        "rankwise::dropout, or turn that randomness off.");
  } else if (!is_scaled && !reference_is_finite) {
    set_inconclusive(
        fmt::format("step {}: the serial reference's own gradient is not finite", step()));
  } else if (is_scaled && reference_is_finite != std::isfinite(grad_norm)) {
    set_inconclusive(
        fmt::format("step {}: only the {} overflowed at the loss scale. Verify in bf16 or fp32.",
                    step(), reference_is_finite ? "run" : "reference"));
  }
  if (is_inconclusive_) return checks;

  if (!reference_is_finite) {
    checker_.note(fmt::format(
        "step {}: the run and the reference overflowed at the loss scale, and both skipped it",
        step()));
    expected.backward.resize(1);
  }
  for (const auto* pass : {&expected.forward, &expected.backward}) {
    for (const Expectation& expectation : *pass) expect_close(checks, expectation);
  }
  if (reference_is_finite) expect_norm(checks);
  saw_gradients_ |= reference_is_finite;
  return checks;
}

void Verifier::expect_norm(PendingChecks& checks) {
  const Subject norm{step(), Kind::GradNorm, "grad_norm"};
  checks.add(key_of(norm.kind, norm.name), {}, [=, this](const ShardedTensor& tensor) {
    if (decided()) return;
    judge_replay(norm, tensor, judged_scalar(references_.reference().gradients.norm(), options_));
  });
}

PendingChecks Verifier::update(double grad_norm) {
  PendingChecks checks;
  auto& slots = references_.reference().optimizer.slots();
  for (OptimizerSlot& slot : slots) {
    const ParameterPtr parameter = slot.parameter;
    if (!parameter->trainable) {
      // A buffer may change in the forward pass, so the calibration run shows its noise.
      expect_close(checks, references_.expect_buffer(&slot - slots.data()));
      continue;
    }
    for (const auto& entry : slot.tensors()) {
      const at::Tensor own = entry.second;
      const bool is_weight = own.is_same(slot.master);
      const Subject updated{step(), is_weight ? Kind::Update : Kind::State, entry.first};
      expect(checks, key_of(Kind::State, entry.first), updated, own,
             [=, this, &slot](const ShardedTensor& tensor) {
               std::optional<TensorView> before;
               if (is_weight) {  // it comes first, and its moments move with it
                 before = view_of(own.clone());
                 references_.reference().update(slot, grad_norm);
               }
               judge_replay(updated, tensor, own, before);
               if (!decided()) copy_from_run(updated.name, tensor, own);
             });
    }
    if (!has_working_copy(options_)) continue;
    const Subject published{step(), Kind::Update, parameter->name};
    expect(checks, working_copy(parameter->name), published, slot.master,
           [=, this, &slot](const ShardedTensor& tensor) {
             if (!decided()) {
               checker_.identical(published, tensor, view_of(slot.master.to(options_.dtype)));
             }
           });
  }
  return checks;
}

Report Verifier::report() {
  if (!saw_gradients_ && !decided()) {
    checker_.inconclusive("every step overflowed, so no gradient was compared. Verify more steps.");
  }
  return checker_.report();
}

}  // namespace rankwise
