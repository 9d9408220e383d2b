#include "engine/models/rotary.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "engine/kernels/precision.h"

namespace rankwise {
namespace {

double positive(const Config& config, const std::string& key, std::optional<double> fallback = {}) {
  const double value = config.number(key, fallback);
  if (value == 0) config.refuse(key, "it must be positive");
  return value;
}

/// Slow frequencies are divided by the factor, fast ones kept, and those between blended.
double llama3_scaled(double frequency, const Config& rope, const Config& model) {
  const double low = rope.number("low_freq_factor", {});
  const double high = rope.number("high_freq_factor", {});
  if (high <= low) rope.refuse("high_freq_factor", "it must exceed low_freq_factor");
  const std::string key = "original_max_position_embeddings";
  const double context = model.has(key)
                             ? positive(model, key)
                             : positive(rope, key, model.number("max_position_embeddings", 2048));
  const double turns = context * frequency / (2 * std::numbers::pi);
  return std::lerp(frequency / positive(rope, "factor"), frequency,
                   std::clamp((turns - low) / (high - low), 0.0, 1.0));
}

}  // namespace

Rotary::Rotary(const Config& config, int64_t head_dim, double default_theta) {
  if (head_dim % 2 != 0) config.refuse("head_dim", "a head's features must pair up to be rotated");
  const Config scaling = config.object("rope_scaling");
  const Config rope = scaling.json().empty() ? config.object("rope_parameters") : scaling;
  config.require("rope_interleaved", false);
  config.require("partial_rotary_factor", 1);
  rope.require("partial_rotary_factor", 1);
  const double theta = positive(rope, "rope_theta", positive(config, "rope_theta", default_theta));
  const std::string type_key = rope.has("rope_type") ? "rope_type" : "type";
  const std::string type = rope.text(type_key, "default");
  if (type != "default" && type != "linear" && type != "llama3") {
    rope.refuse(type_key, "Rankwise implements only the RoPE types default, linear and llama3");
  }
  for (int64_t i = 0; i < head_dim; i += 2) {
    double frequency = std::pow(theta, -static_cast<double>(i) / static_cast<double>(head_dim));
    if (type == "linear") frequency /= positive(rope, "factor");
    if (type == "llama3") frequency = llama3_scaled(frequency, rope, config);
    frequencies_.push_back(frequency);
  }
}

at::Tensor Rotary::operator()(const at::Tensor& x, int64_t length) const {
  const int64_t half = std::ssize(frequencies_);
  const auto input = widened(x).view({x.size(0) / length, length, x.size(1) / (2 * half), 2, half});
  const auto angles = at::outer(at::arange(length, at::kDouble), at::tensor(frequencies_))
                          .view({length, 1, 1, half});
  const auto cosine = angles.cos().to(input.options());
  const auto sine = at::cat({-angles.sin(), angles.sin()}, 2).to(input.options());
  return at::addcmul(input * cosine, input.flip(3), sine).reshape(x.sizes()).to(x.scalar_type());
}

}  // namespace rankwise
