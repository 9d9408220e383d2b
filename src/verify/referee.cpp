#include "verify/referee.h"

#include <ATen/CPUGeneratorImpl.h>

#include <cmath>
#include <set>

#include "base/fail.h"
#include "base/text.h"
#include "check/render.h"
#include "comm/tensor_view.h"
#include "kernels/precision.h"
#include "layout/rules.h"
#include "layout/shares.h"

namespace rankwise {
namespace {

CheckerOptions checker_options(const EngineOptions& options) {
  const Layout& l = options.layout;
  return {.precision = dtype_of(options.dtype),
          .degrees = {{"the data-parallel degree", l.dp},
                      {"the tensor-parallel degree", l.tp},
                      {"the tensor grid's side", grid_side(l)},
                      {"the expert-parallel degree", l.ep},
                      {"the microbatch count", l.microbatch_count()},
                      {"the pipeline's stage count", l.pp},
                      {"the world size", l.ranks()}}};
}

EngineOptions serial(EngineOptions options, at::ScalarType dtype) {
  options.layout = {};
  options.hooks = {};
  options.dtype = dtype;
  return options;
}

/// The twin must see the inputs as the run does: rounded first, and only then widened.
Batch rounded(Batch batch, at::ScalarType dtype) {
  for (auto& [name, tensor] : batch.tensors) {
    if (tensor.is_floating_point()) tensor = tensor.to(dtype);
  }
  return batch;
}

/// Whether the weights that layers read are kept apart from those that the optimizer writes.
bool has_working_copy(const EngineOptions& options) {
  return options.layout.zero_size() > 1 || options.dtype != wide_type(options.dtype);
}

void take_over(const std::string& name, const ShardedTensor& theirs, const at::Tensor& own) {
  read_shard(name, theirs, whole_shard(theirs.shape), own);
}

}  // namespace

void Agenda::add(std::string name, Shape shape, Handler handler) {
  wanted_.push_back({std::move(name), std::move(shape)});
  handlers_.push_back(std::move(handler));
}

void Agenda::hear(const Group& everyone, c10::Device device,
                  const std::vector<Holding>& holdings) const {
  collect(everyone, device, holdings, wanted_,
          [&](size_t index, const ShardedTensor& tensor) { handlers_[index](tensor); });
}

std::string docket(Kind kind, const std::string& name) {
  return fmt::format("{} {}", name_of(kind), name);
}

c10::intrusive_ptr<c10d::Backend> Referee::Alone::connect(const std::string& name,
                                                          const std::vector<int>& members,
                                                          Seconds /*timeout*/) {
  fail("the serial reference has one rank, and cannot form the group {} of {}", printable(name),
       members);
}

Referee::Referee(const Model& model, const EngineOptions& options, c10::Device device)
    : options_(options),
      checker_(checker_options(options)),
      alone_(device),
      reference_(alone_, model, serial(options, options.dtype)),
      twin_(alone_, model,
            serial(options, options.dtype == at::kDouble ? at::kFloat : at::kDouble)) {}

void Referee::demand(Agenda& agenda, const std::string& key, const Subject& subject,
                     const at::Tensor& like, Agenda::Handler judge) {
  agenda.add(key, like.sizes().vec(),
             [this, subject, judge = std::move(judge)](const ShardedTensor& tensor) {
               if (!tensor.pieces.empty()) {
                 judge(tensor);
               } else if (element_count(tensor.shape) > 0) {
                 checker_.missing(subject);
               }
             });
}

Referee::Expectation Referee::expect(Kind kind, const std::string& name,
                                     const at::Tensor& reference, const at::Tensor& twin) {
  return {subject(kind, name), reference,
          measure_noise(view_of(reference), view_of(twin), dtype_of(options_.dtype))};
}

// One twin is one sample of the noise, which for a scalar or a small tensor is often far too low by
// chance. So none is taken to be quieter than the median of its kind. The noisiest gradient, which
// sets the sensitivity, is not affected.
void Referee::pool_noise(std::vector<Expectation>& expectations) {
  std::vector<double> relative;
  for (const Expectation& expected : expectations) {
    if (!expected.noise.drowns_tensor())
      relative.push_back(expected.noise.distance / expected.noise.norm);
  }
  if (relative.empty()) return;
  const auto median = relative.begin() + std::ssize(relative) / 2;
  std::ranges::nth_element(relative, median);
  for (Expectation& expected : expectations) {
    expected.noise.distance = std::max(expected.noise.distance, *median * expected.noise.norm);
  }
}

void Referee::demand_near(Agenda& agenda, const std::vector<Expectation>& expectations) {
  for (const Expectation& expected : expectations) {
    const auto judge = [this, expected](const ShardedTensor& tensor) {
      const auto& [what, reference, noise] = expected;
      checker_.within_noise(what, tensor, view_of(reference), noise);
      // The norm and the update are replayed on the run's own gradients.
      if (what.kind == Kind::Gradient && !decided()) take_over(what.name, tensor, reference);
    };
    demand(agenda, docket(expected.subject.kind, expected.subject.name), expected.subject,
           expected.reference, judge);
  }
}

Agenda Referee::initial_weights() {
  Agenda agenda;
  for (const ParameterPtr& parameter : reference_.core().parameters) {
    const Subject weight{0, Kind::Weight, parameter->name};
    demand(agenda, working_copy(parameter->name), weight, parameter->value,
           [=, this](const ShardedTensor& tensor) {
             checker_.identical(weight, tensor, view_of(parameter->value));
           });
  }
  return agenda;
}

Agenda Referee::choices(const std::vector<Wanted>& made) {
  choices_.clear();
  Agenda agenda;
  for (const Wanted& choice : made) {
    if (!choices_.emplace(choice.name, at::zeros(choice.shape, at::kLong)).second) continue;
    agenda.add(choice.name, choice.shape, [this, name = choice.name](const ShardedTensor& tensor) {
      take_over(name, tensor, choices_[name]);
    });
  }
  return agenda;
}

Referee::Outcome Referee::run_reference(Engine& engine, const Batch& batch) {
  Outcome outcome{.probe = {.imposed = choices_}};
  engine.zero_grad();
  const double loss = engine.core().run(batch, true, &outcome.probe);
  outcome.loss = at::scalar_tensor(loss, wide_type(engine.core().options.dtype));
  outcome.grad_norm = engine.core().finish_gradients();
  return outcome;
}

Agenda Referee::forward_and_backward(const Batch& batch, double grad_norm) {
  const auto& parameters = reference_.core().parameters;
  for (size_t i = 0; i < parameters.size(); ++i) {
    twin_.core().parameters[i]->value.detach().copy_(parameters[i]->value.detach());
  }
  const at::Generator generator = at::detail::getDefaultCPUGenerator();
  const auto random_state = generator.get_state();
  const Outcome reference = run_reference(reference_, rounded(batch, options_.dtype));
  const Outcome twin = run_reference(twin_, rounded(batch, options_.dtype));
  Agenda agenda;
  if (!at::equal(random_state, generator.get_state())) {
    unfair_ = true;
    checker_.inconclusive(
        "the model draws from torch's global random generator, so no two runs agree. "
        "Use rankwise::dropout, or turn that randomness off.");
    return agenda;
  }

  std::vector<Expectation> forward;
  std::set<std::string> names;
  for (size_t i = 0; i < reference.probe.activations.size(); ++i) {
    const Holding& activation = reference.probe.activations[i];
    if (!names.insert(activation.name).second) {
      fail("two activations are recorded as {}. Give each its own name.",
           printable(activation.name));
    }
    forward.push_back(expect(Kind::Activation, activation.name, activation.values,
                             twin.probe.activations.at(i).values));
  }
  std::vector<Expectation> backward{expect(Kind::Loss, "loss", reference.loss, twin.loss)};
  const bool has_gradients = !overflowed(grad_norm, reference.grad_norm);
  for (size_t i = parameters.size(); has_gradients && i-- > 0;) {
    const Parameter& own = *parameters[i];
    if (!own.trainable) continue;
    backward.push_back(
        expect(Kind::Gradient, own.name, own.gradient, twin_.core().parameters[i]->gradient));
  }
  for (auto* pass : {&forward, &backward}) {
    pool_noise(*pass);
    demand_near(agenda, *pass);
  }
  if (has_gradients) demand_norm(agenda);
  saw_gradients_ |= has_gradients;
  return agenda;
}

bool Referee::overflowed(double run_norm, double reference_norm) {
  if (options_.dtype != at::kHalf || (std::isfinite(run_norm) && std::isfinite(reference_norm)))
    return false;
  const int64_t step = reference_.steps() + 1;
  if (std::isfinite(run_norm) == std::isfinite(reference_norm)) {
    checker_.note(fmt::format(
        "step {}: the run and the reference overflowed at the loss scale, and both skipped it",
        step));
  } else {
    unfair_ = true;
    checker_.inconclusive(
        fmt::format("step {}: only the {} overflowed at the loss scale. Verify in bf16 or fp32.",
                    step, std::isfinite(run_norm) ? "reference" : "run"));
  }
  return true;
}

void Referee::demand_norm(Agenda& agenda) {
  const Subject norm = subject(Kind::GradNorm, "grad_norm");
  agenda.add(docket(norm.kind, norm.name), {}, [=, this](const ShardedTensor& tensor) {
    if (decided()) return;
    const auto replay =
        at::scalar_tensor(reference_.core().gradients.norm(), wide_type(options_.dtype));
    checker_.replayed(norm, tensor, view_of(replay));
  });
}

Agenda Referee::update(double grad_norm) {
  Agenda agenda;
  for (OptimizerSlot& slot : reference_.core().optimizer.slots()) {
    const ParameterPtr parameter = slot.parameter;
    if (!parameter->trainable) {
      // A buffer may change in the forward pass, so the twin shows its noise.
      const auto index = &slot - reference_.core().optimizer.slots().data();
      demand_near(agenda, {expect(Kind::Weight, parameter->name, parameter->value,
                                  twin_.core().parameters[index]->value)});
      continue;
    }
    for (const auto& entry : slot.tensors()) {
      const at::Tensor own = entry.second;
      const bool is_weight = own.is_same(slot.master);
      const Subject updated = subject(is_weight ? Kind::Update : Kind::State, entry.first);
      demand(agenda, docket(Kind::State, entry.first), updated, own,
             [=, this, &slot](const ShardedTensor& tensor) {
               std::optional<TensorView> before;
               if (is_weight) {  // it comes first, and its moments move with it
                 before = view_of(own.clone());
                 reference_.core().update(slot, grad_norm);
               }
               checker_.replayed(updated, tensor, view_of(own), before);
               if (!decided()) take_over(updated.name, tensor, own);
             });
    }
    if (!has_working_copy(options_)) continue;
    const Subject published = subject(Kind::Update, parameter->name);
    demand(agenda, working_copy(parameter->name), published, slot.master,
           [=, this, &slot](const ShardedTensor& tensor) {
             if (!decided())
               checker_.identical(published, tensor, view_of(slot.master.to(options_.dtype)));
           });
  }
  return agenda;
}

void Referee::finish_step(double grad_norm) {
  reference_.core().finish_step(grad_norm);
  twin_.core().finish_step(grad_norm);
}

Report Referee::report() {
  if (!saw_gradients_ && !decided()) {
    checker_.inconclusive("every step overflowed, so no gradient was compared. Verify more steps.");
  }
  return checker_.report();
}

}  // namespace rankwise
