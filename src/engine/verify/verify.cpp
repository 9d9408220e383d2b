#include "engine/verify/verify.h"

#include <ATen/Parallel.h>

#include "checker/report/render.h"
#include "common/base/fail.h"
#include "engine/comm/rank.h"
#include "engine/kernels/precision.h"
#include "engine/verify/referee.h"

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

/// Runs the layout, and shows rank 0's referee what happens in it. The run's own groups carry
/// nothing for the referee, so a fault in them cannot corrupt the evidence.
class Trial {
 public:
  Trial(World& world, const Model& model, const EngineOptions& options)
      : engine_(world, model, options),
        run_(engine_.core()),
        me_(world.rank()),
        device_(world.device()) {
    const auto ranks = run_.rank.mesh().world.members(me_);
    if (ranks.size() > 1) {
      witnesses_ = Group(world.connect("verify", ranks, std::max(kPatience, world.timeout())),
                         "verify", ranks);
    }
    if (me_ == 0) referee_.emplace(model, options, device_);
  }

  /// Each of these returns whether to go on.
  bool check_initial_weights() {
    return hear(weights(), [](Referee& referee) { return referee.initial_weights(); });
  }

  bool check_step(const Batch& batch) {
    Probe probe;
    run_.zero_grad();
    const double loss = run_.run(batch, true, &probe);
    const double norm = run_.finish_gradients();
    if (run_.model.experts > 0) impose_choices(probe, batch);
    const auto seen = passes(std::move(probe), loss, norm);
    const auto hear_with = [&](auto references) {
      return hear(seen, [&](Referee& referee) {
        const AllCores all_cores;
        return (referee.*references)(batch, norm);
      });
    };
    if (!hear_with(&Referee::forward_and_backward)) {
      if (!referee_says(&Referee::has_doubts) || !hear_with(&Referee::second_opinion)) return false;
    }

    run_.apply(norm);
    const bool goes_on = hear(state(), [&](Referee& referee) { return referee.update(norm); });
    if (referee_) referee_->finish_step(norm);
    return goes_on;
  }

  Report report() {
    const std::string text = broadcast_text(
        witnesses_, referee_ ? to_full_json(referee_->report()).dump() : "", device_);
    return report_from_json(nlohmann::ordered_json::parse(text));
  }

 private:
  bool hear(const std::vector<Holding>& holdings, const std::function<Agenda(Referee&)>& agenda) {
    (referee_ ? agenda(*referee_) : Agenda()).hear(witnesses_, device_, holdings);
    return !referee_says(&Referee::decided);
  }

  bool referee_says(bool (Referee::*question)() const) {
    return sum_over(witnesses_, referee_ && ((*referee_).*question)() ? 1 : 0, device_) > 0;
  }

  void impose_choices(const Probe& probe, const Batch& batch) {
    std::vector<Wanted> own;
    own.reserve(probe.choices.size());
    for (const Holding& choice : probe.choices) {
      own.push_back(
          {choice.name, {count_examples(batch) * batch.rows_per_example, choice.values.size(1)}});
    }
    const auto lists = gather_text(witnesses_, nlohmann::json(own).dump(), device_);
    hear(probe.choices, [&](Referee& referee) {
      std::vector<Wanted> all;
      for (const std::string& list : lists) {
        for (const auto& choice : nlohmann::json::parse(list)) all.push_back(choice);
      }
      return referee.choices(all);
    });
  }

  std::vector<Holding> weights() const {
    std::vector<Holding> holdings;
    holdings.reserve(run_.parameters.size());
    for (const ParameterPtr& p : run_.parameters) {
      holdings.push_back({working_copy(p->name), p->placement, me_, p->value});
    }
    return holdings;
  }

  std::vector<Holding> passes(Probe probe, double loss, double norm) const {
    std::vector<Holding> holdings = std::move(probe.activations);
    for (Holding& activation : holdings) {
      activation.name = docket(Kind::Activation, activation.name);
    }
    const auto scalar = [&](double value) {
      return at::scalar_tensor(value, wide_type(run_.options.dtype));
    };
    holdings.push_back({docket(Kind::Loss, "loss"), {}, me_, scalar(loss)});
    holdings.push_back({docket(Kind::GradNorm, "grad_norm"), {}, me_, scalar(norm)});
    for (const ParameterPtr& p : run_.parameters) {
      if (p->trainable) {
        holdings.push_back({docket(Kind::Gradient, p->name), p->placement, me_, p->gradient});
      }
    }
    return holdings;
  }

  std::vector<Holding> state() const {
    std::vector<Holding> holdings = weights();
    for (OptimizerSlot& slot : run_.optimizer.slots()) {
      for (const auto& [name, tensor] : slot.tensors()) {
        holdings.push_back(
            {docket(Kind::State, name), slot.parameter->state_placement(), me_, tensor});
      }
    }
    return holdings;
  }

  Engine engine_;
  EngineCore& run_;
  int me_;
  c10::Device device_;
  Group witnesses_;
  std::optional<Referee> referee_;
};

}  // namespace

Report verify_on(World& world, const Model& model, const Batches& batches,
                 const VerifyOptions& options, const StepListener& listener) {
  Trial trial(world, model, options.engine);
  bool goes_on = trial.check_initial_weights();
  for (int step = 1; goes_on && step <= options.steps; ++step) {
    if (listener && world.rank() == 0) listener(step);
    goes_on = trial.check_step(batches(step));
  }
  return trial.report();
}

Report verify(const Model& model, const Batches& batches, const VerifyOptions& options,
              const StepListener& listener) {
  if (options.steps < 1) fail("steps is {}. Verify at least one.", options.steps);
  check_options(model, options.engine);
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
