#include "engine/verify/verify.h"

#include <ATen/Parallel.h>

#include "checker/report/render.h"
#include "common/base/fail.h"
#include "engine/comm/rank.h"
#include "engine/verify/verifier.h"

namespace rankwise {
namespace {

/// Ranks wait for the serial references, which can take far longer than any peer.
constexpr Seconds kPatience{6 * 3600};

/// Gives this thread all cores for a while, since the other ranks are waiting for it.
class AllCores {
 public:
  AllCores() { at::set_num_threads(core_count()); }
  ~AllCores() { at::set_num_threads(before_); }
  AllCores(const AllCores&) = delete;
  AllCores& operator=(const AllCores&) = delete;

 private:
  int before_ = at::get_num_threads();
};

/// Runs the layout, and shows rank 0's verifier what happens in it. The run's own groups carry
/// nothing for the verifier, so a fault in them cannot corrupt the evidence.
class VerifiedRun {
 public:
  VerifiedRun(World& world, const Model& model, const EngineOptions& options)
      : engine_(world, model, options),
        run_(engine_.core()),
        me_(world.rank()),
        device_(world.device()) {
    const auto ranks = run_.rank.mesh().world.members(me_);
    if (ranks.size() > 1) {
      verify_group_ = Group(world.connect("verify", ranks, std::max(kPatience, world.timeout())),
                            "verify", ranks);
    }
    if (me_ == 0) verifier_.emplace(model, options, device_);
  }

  /// Each of these returns whether to go on.
  bool check_initial_weights() {
    return gather_and_check(weights(),
                            [](Verifier& verifier) { return verifier.initial_weights(); });
  }

  bool check_step(const Batch& batch) {
    Probe probe;
    run_.zero_grad();
    const double loss = run_.run(batch, true, &probe);
    const double norm = run_.finish_gradients();
    if (run_.model.experts > 0) impose_choices(probe, batch);
    const auto seen = passes(std::move(probe), loss, norm);
    const auto judge_with = [&](auto references) {
      return gather_and_check(seen, [&](Verifier& verifier) {
        const AllCores all_cores;
        return (verifier.*references)(batch, norm);
      });
    };
    if (!judge_with(&Verifier::forward_and_backward)) {
      if (!verifier_says(&Verifier::is_marginal) || !judge_with(&Verifier::resample_noise))
        return false;
    }

    run_.apply(norm);
    const bool goes_on =
        gather_and_check(state(), [&](Verifier& verifier) { return verifier.update(norm); });
    if (verifier_) verifier_->finish_step(norm);
    return goes_on;
  }

  Report report() {
    const std::string text = broadcast_text(
        verify_group_, verifier_ ? to_full_json(verifier_->report()).dump() : "", device_);
    return report_from_json(nlohmann::ordered_json::parse(text));
  }

 private:
  bool gather_and_check(const std::vector<LocalTensor>& locals,
                        const std::function<PendingChecks(Verifier&)>& checks) {
    (verifier_ ? checks(*verifier_) : PendingChecks())
        .gather_and_check(verify_group_, device_, locals);
    return !verifier_says(&Verifier::decided);
  }

  bool verifier_says(bool (Verifier::*question)() const) {
    return sum_over(verify_group_, verifier_ && ((*verifier_).*question)() ? 1 : 0, device_) > 0;
  }

  void impose_choices(const Probe& probe, const Batch& batch) {
    std::vector<TensorRequest> own;
    own.reserve(probe.choices.size());
    for (const LocalTensor& choice : probe.choices) {
      own.push_back(
          {choice.name, {count_examples(batch) * batch.rows_per_example, choice.values.size(1)}});
    }
    const auto lists = gather_text(verify_group_, nlohmann::json(own).dump(), device_);
    gather_and_check(probe.choices, [&](Verifier& verifier) {
      std::vector<TensorRequest> all;
      for (const std::string& list : lists) {
        for (const auto& choice : nlohmann::json::parse(list)) all.push_back(choice);
      }
      return verifier.choices(all);
    });
  }

  std::vector<LocalTensor> weights() const {
    std::vector<LocalTensor> locals;
    locals.reserve(run_.parameters.size());
    for (const ParameterPtr& p : run_.parameters) {
      locals.push_back({working_copy(p->name), p->value_placement(), me_, p->kept_value});
    }
    return locals;
  }

  std::vector<LocalTensor> passes(Probe probe, double loss, double norm) const {
    std::vector<LocalTensor> locals = std::move(probe.activations);
    for (LocalTensor& activation : locals) {
      activation.name = key_of(Kind::Activation, activation.name);
    }
    const auto scalar = [&](double value) { return judged_scalar(value, run_.options); };
    locals.push_back({key_of(Kind::Loss, "loss"), {}, me_, scalar(loss)});
    locals.push_back({key_of(Kind::GradNorm, "grad_norm"), {}, me_, scalar(norm)});
    for (const ParameterPtr& p : run_.parameters) {
      if (p->trainable) {
        locals.push_back(
            {key_of(Kind::Gradient, p->name), p->gradient_placement(), me_, p->kept_gradient});
      }
    }
    return locals;
  }

  std::vector<LocalTensor> state() const {
    std::vector<LocalTensor> locals = weights();
    for (OptimizerSlot& slot : run_.optimizer.slots()) {
      for (const auto& [name, tensor] : slot.tensors()) {
        locals.push_back(
            {key_of(Kind::State, name), slot.parameter->state_placement(), me_, tensor});
      }
    }
    return locals;
  }

  Engine engine_;
  EngineCore& run_;
  int me_;
  c10::Device device_;
  Group verify_group_;
  std::optional<Verifier> verifier_;
};

}  // namespace

Report verify_on(World& world, const Model& model, const Batches& batches,
                 const VerifyOptions& options, const StepListener& listener) {
  VerifiedRun run(world, model, options.engine);
  bool goes_on = run.check_initial_weights();
  for (int step = 1; goes_on && step <= options.steps; ++step) {
    if (listener && world.rank() == 0) listener(step);
    goes_on = run.check_step(batches(step));
  }
  return run.report();
}

Report verify(const Model& model, const Batches& batches, const VerifyOptions& options,
              const StepListener& listener) {
  if (options.steps < 1) fail("steps is {}. Verify at least one.", options.steps);
  check_options(model, options.engine, options.launch.device);
  const std::string text = launch(options.engine.layout.ranks(), options.launch, [&](World& world) {
    return to_full_json(verify_on(world, model, batches, options, listener)).dump();
  });
  return report_from_json(nlohmann::ordered_json::parse(text));
}

Report verify(const Model& model, const Batches& batches, const VerifyOptions& options) {
  return verify(model, batches, options, {});
}

std::string describe(const Report& report) { return to_text(report); }

}  // namespace rankwise
