#include "engine/verify/references.h"

#include <ATen/CPUGeneratorImpl.h>

#include <ranges>
#include <set>

#include "checker/judge/gradient_noise.h"
#include "common/base/fail.h"
#include "common/base/text.h"
#include "common/sharding/shares.h"
#include "engine/kernels/precision.h"
#include "engine/parallel/shard_ops.h"
#include "engine/tensors/tensor_view.h"
#include "engine/train/engine_core.h"

namespace rankwise {
namespace {

constexpr int kFurtherSamples = 4;

/// The world of a serial run.
class SerialWorld final : public World {
 public:
  explicit SerialWorld(c10::Device device) : device_(device) {}
  int rank() const override { return 0; }
  int size() const override { return 1; }
  c10::Device device() const override { return device_; }
  Seconds timeout() const override { return {}; }
  c10::intrusive_ptr<c10d::Backend> connect(const std::string& name,
                                            const std::vector<int>& members,
                                            Seconds /*timeout*/) override {
    fail("the serial reference has one rank, and cannot form the group {} of {}", printable(name),
         members);
  }

 private:
  c10::Device device_;
};

EngineOptions serial(EngineOptions options, at::ScalarType dtype) {
  options.layout = {};
  options.hooks = {};
  options.dtype = dtype;
  return options;
}

struct Traced {
  Probe probe;
  at::Tensor loss;
  double grad_norm = 0;
};

Traced run_once(EngineCore& engine, const Batch& batch,
                const std::map<std::string, at::Tensor>& choices) {
  Traced traced{.probe = {.imposed = choices}};
  engine.zero_grad();
  engine.batches = 0;
  traced.loss = judged_scalar(engine.run(batch, true, &traced.probe), engine.options);
  traced.grad_norm = engine.finish_gradients();
  return traced;
}

// One calibration run is one sample of the noise, which for a scalar or a small tensor is often far
// too low by chance. So none is taken to be quieter than the median of its kind. The noisiest
// gradient, which sets the sensitivity, is not affected.
void pool_noise(std::vector<Expectation>& expectations) {
  std::vector<double> relative;
  for (const Expectation& expected : expectations) {
    if (!expected.noise.dominates()) {
      relative.push_back(expected.noise.distance / expected.noise.norm);
    }
  }
  if (relative.empty()) return;
  const auto median = relative.begin() + std::ssize(relative) / 2;
  std::ranges::nth_element(relative, median);
  for (Expectation& expected : expectations) {
    expected.noise.distance = std::max(expected.noise.distance, *median * expected.noise.norm);
  }
}

}  // namespace

at::Tensor judged_scalar(double value, const EngineOptions& options) {
  return at::scalar_tensor(value, options.same_bits ? at::kDouble : wide_type(options.dtype));
}

References::References(const Model& model, const EngineOptions& options, c10::Device device)
    : world_(std::make_unique<SerialWorld>(device)),
      reference_(*world_, model, serial(options, options.dtype)) {
  if (options.same_bits) return;
  calibration_.emplace(*world_, model,
                       serial(options, options.dtype == at::kDouble ? at::kFloat : at::kDouble));
}

References::~References() = default;

Expectation References::expect(Kind kind, const std::string& name, const at::Tensor& own) {
  return {{static_cast<int>(reference().steps) + 1, kind, name}, own};
}

void References::measure(Expectation& expected, const at::Tensor& calibration) {
  expected.noise = measure_noise(view_of(expected.reference), view_of(calibration),
                                 dtype_of(reference().options.dtype));
}

Expectation References::expect_buffer(size_t index) {
  const Parameter& own = *reference().parameters[index];
  Expectation expected = expect(Kind::Weight, own.name, own.value);
  if (calibration_) measure(expected, calibration_->core().parameters[index]->value);
  return expected;
}

Expectations References::run(const Batch& batch) {
  const auto& parameters = reference().parameters;
  for (size_t i = 0; calibration_ && i < parameters.size(); ++i) {
    calibration_->core().parameters[i]->value.detach().copy_(parameters[i]->value.detach());
  }
  Batch rounded = batch;  // the calibration run must see the inputs as the run does
  for (auto& [name, tensor] : rounded.tensors) {
    if (tensor.is_floating_point()) tensor = tensor.to(reference().options.dtype);
  }
  const at::Generator& generator = at::detail::getDefaultCPUGenerator();
  const auto random_state = generator.get_state();
  const Traced own = run_once(reference(), rounded, choices);

  Expectations expected{.grad_norm = own.grad_norm,
                        .drew_random_numbers = !at::equal(random_state, generator.get_state())};
  std::set<std::string> names;
  for (const LocalTensor& activation : own.probe.activations) {
    if (!names.insert(activation.name).second) {
      fail("two activations are recorded as {}. Give each its own name.",
           printable(activation.name));
    }
    expected.forward.push_back(expect(Kind::Activation, activation.name, activation.values));
  }
  expected.backward.push_back(expect(Kind::Loss, "loss", own.loss));
  for (const ParameterPtr& p : std::views::reverse(parameters)) {
    if (p->trainable) expected.backward.push_back(expect(Kind::Gradient, p->name, p->gradient));
  }
  if (calibration_) calibrate(expected, rounded);
  return expected;
}

void References::calibrate(Expectations& expected, const Batch& batch) {
  const Traced calibration = run_once(calibration_->core(), batch, choices);
  for (size_t i = 0; i < expected.forward.size(); ++i) {
    measure(expected.forward[i], calibration.probe.activations.at(i).values);
  }
  auto next = expected.backward.begin();
  measure(*next++, calibration.loss);
  for (const ParameterPtr& p : std::views::reverse(calibration_->core().parameters)) {
    if (p->trainable) measure(*next++, p->gradient);
  }
  pool_noise(expected.forward);
  pool_noise(expected.backward);
  std::vector<GradientNoise> gradients;
  for (Expectation& gradient : std::span(expected.backward).subspan(1))
    gradients.push_back({&gradient.noise, gradient.reference.numel()});
  rankwise::pool_noise(gradients, dtype_of(reference().options.dtype));
}

// Where a few tokens dominate a gradient, as in a model that has learnt its data, all tensors share
// their luck and pooling does not help. Moving the weights by an ulp or two leaves the problem as
// it is, and rounds it afresh.
Expectations References::run_thoroughly(const Batch& batch) {
  const auto& parameters = reference().parameters;
  const double roundoff = unit_roundoff(dtype_of(reference().options.dtype));
  Tensors saved;
  for (const ParameterPtr& parameter : parameters) {
    saved.push_back(parameter->value.detach().clone());
  }
  const auto set_weights = [&](double jitter, int sample) {
    for (size_t i = 0; i < parameters.size(); ++i) {
      const at::Tensor value = parameters[i]->value.detach().copy_(saved[i]);
      if (jitter == 0 || !parameters[i]->trainable) continue;
      const auto draws =
          random_normal(whole_shard(parameters[i]->shape), RandomKey(sample).with(i), 1);
      value.addcmul_(saved[i], draws.to(value.options()), jitter);
    }
  };
  std::map<std::pair<Kind, std::string>, double> greatest;
  const auto take_greatest = [&](Expectations expectations) {
    for (auto* pass : {&expectations.forward, &expectations.backward}) {
      for (auto& [subject, values, noise] : *pass) {
        double& known = greatest[{subject.kind, subject.name}];
        noise.distance = known = std::max(known, noise.distance);
      }
    }
    return expectations;
  };
  // An fp64 run's noise is measured in fp32, so it is there that the weights must move.
  for (int sample = 0; sample < kFurtherSamples; ++sample) {
    set_weights(2 * std::max(roundoff, unit_roundoff(DType::Float32)), sample);
    take_greatest(run(batch));
  }
  set_weights(0, 0);
  Expectations expected = take_greatest(run(batch));
  set_weights(0, 0);  // buffers have moved on once already
  // A gradient that is zero on paper can be exactly zero in one order of summing and not in
  // another.
  for (auto& [subject, values, noise] : expected.backward) {
    if (subject.kind == Kind::Gradient && noise.dominates()) {
      noise.distance = std::max(noise.distance, roundoff * expected.grad_norm);
    }
  }
  return expected;
}

void References::finish_step(double grad_norm) {
  reference().finish_step(grad_norm);
  if (calibration_) calibration_->core().finish_step(grad_norm);
}

}  // namespace rankwise
