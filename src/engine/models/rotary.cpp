#include "engine/models/rotary.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <mutex>
#include <numbers>

#include "engine/kernels/precision.h"

namespace rankwise {
namespace {

double positive(const Config& config, const std::string& key, std::optional<double> fallback = {}) {
  const double value = config.number(key, fallback);
  if (value == 0) config.refuse(key, "it must be positive");
  return value;
}

/// The length that the model was trained at, before its positions were stretched.
double original_context(const Config& rope, const Config& model) {
  const std::string key = "original_max_position_embeddings";
  return model.has(key) ? positive(model, key)
                        : positive(rope, key, model.number("max_position_embeddings", 2048));
}

/// Slow frequencies are divided by the factor, fast ones kept, and those between blended.
double llama3_scaled(double frequency, const Config& rope, const Config& model) {
  const double low = rope.number("low_freq_factor", {});
  const double high = rope.number("high_freq_factor", {});
  if (high <= low) rope.refuse("high_freq_factor", "it must exceed low_freq_factor");
  const double context = original_context(rope, model);
  const double turns = context * frequency / (2 * std::numbers::pi);
  return std::lerp(frequency / positive(rope, "factor"), frequency,
                   std::clamp((turns - low) / (high - low), 0.0, 1.0));
}

/// YaRN (arXiv 2309.00071), with the keys and defaults of transformers. It blends as Llama 3 does,
/// but by a frequency's index. Returns the amplitude.
double scale_by_yarn(std::vector<double>& frequencies, double theta, const Config& rope,
                     const Config& model) {
  const auto given = [&](const char* key, double fallback) {
    return rope.has(key) ? positive(rope, key) : fallback;
  };
  const double context = original_context(rope, model);
  const double factor = rope.has("factor") ? positive(rope, "factor")
                                           : positive(model, "max_position_embeddings") / context;
  const auto pairs = static_cast<double>(frequencies.size());
  const auto index_with = [&](double turns) {
    return pairs * std::log(context / (turns * 2 * std::numbers::pi)) / std::log(theta);
  };
  const bool rounds = rope.flag("truncate", true);
  const double fast = index_with(given("beta_fast", 32));
  const double slow = index_with(given("beta_slow", 1));
  const double first = std::max(rounds ? std::floor(fast) : fast, 0.0);
  const double last = std::min(rounds ? std::ceil(slow) : slow, 2 * pairs - 1);
  for (size_t i = 0; i < frequencies.size(); ++i) {
    const double blend = (static_cast<double>(i) - first) / (last == first ? 1e-3 : last - first);
    frequencies[i] =
        std::lerp(frequencies[i], frequencies[i] / factor, std::clamp(blend, 0.0, 1.0));
  }
  const auto gain = [&](double slope) { return 1 + 0.1 * slope * std::log(std::max(factor, 1.0)); };
  const bool has_slopes = std::ranges::all_of(
      std::array{"mscale", "mscale_all_dim"},
      [&](const char* key) { return rope.has(key) && rope.number(key, {}) != 0; });
  return given("attention_factor",
               has_slopes ? gain(given("mscale", 1)) / gain(given("mscale_all_dim", 1)) : gain(1));
}

}  // namespace

/// Shared by all layers, and by ranks that are threads.
struct Rotary::Table {
  std::mutex mutex;
  at::Tensor factors;
};

Rotary::Rotary(const Config& config, int64_t head_dim, double default_theta)
    : table_(std::make_shared<Table>()) {
  if (head_dim % 2 != 0) config.refuse("head_dim", "a head's features must pair up to be rotated");
  const Config scaling = config.object("rope_scaling");
  const Config rope = scaling.json().empty() ? config.object("rope_parameters") : scaling;
  config.require("rope_interleaved", false);
  config.require("partial_rotary_factor", 1);
  rope.require("partial_rotary_factor", 1);
  const double theta =
      positive(rope.has("rope_theta") ? rope : config, "rope_theta", default_theta);
  const std::string type_key = rope.has("rope_type") ? "rope_type" : "type";
  const std::string type = rope.text(type_key, "default");
  if (type != "default" && type != "linear" && type != "llama3" && type != "yarn") {
    rope.refuse(type_key,
                "Rankwise implements only the RoPE types default, linear, llama3 and yarn");
  }
  for (int64_t i = 0; i < head_dim; i += 2) {
    double frequency = std::pow(theta, -static_cast<double>(i) / static_cast<double>(head_dim));
    if (type == "linear") frequency /= positive(rope, "factor");
    if (type == "llama3") frequency = llama3_scaled(frequency, rope, config);
    frequencies_.push_back(frequency);
  }
  if (type == "yarn") amplitude_ = scale_by_yarn(frequencies_, theta, rope, config);
}

// One element at a time: a vector library's last bits may depend on where an element stands.
at::Tensor Rotary::factors(int64_t positions) const {
  const std::scoped_lock lock(table_->mutex);
  if (table_->factors.defined() && table_->factors.size(0) >= positions) return table_->factors;
  const int64_t half = std::ssize(frequencies_);
  const auto factors = at::empty({positions, 2, 2, half}, at::kDouble);
  auto factor = factors.accessor<double, 4>();
  for (int64_t position = 0; position < positions; ++position) {
    for (int64_t i = 0; i < half; ++i) {
      const double angle = static_cast<double>(position) * frequencies_[i];
      factor[position][0][0][i] = factor[position][0][1][i] = std::cos(angle) * amplitude_;
      factor[position][1][1][i] = std::sin(angle) * amplitude_;
      factor[position][1][0][i] = -factor[position][1][1][i];
    }
  }
  return table_->factors = factors;
}

at::Tensor Rotary::operator()(const at::Tensor& x, const at::Tensor& positions) const {
  const int64_t length = positions.size(1);
  if (positions.numel() == 0) return x;
  const int64_t half = std::ssize(frequencies_);
  const auto input = widened(x).view({x.size(0) / length, length, x.size(1) / (2 * half), 2, half});
  const auto own = factors(positions.max().item<int64_t>() + 1)
                       .index_select(0, positions.flatten())
                       .view({positions.size(0), length, 2, 1, 2, half})
                       .to(input.options());
  return (input * own.select(2, 0) + input.flip(3) * own.select(2, 1))
      .reshape(x.sizes())
      .to(x.scalar_type());
}

}  // namespace rankwise
