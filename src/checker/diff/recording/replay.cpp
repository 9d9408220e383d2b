#include "checker/diff/recording/replay.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "checker/judge/allowance.h"
#include "checker/judge/tiling.h"
#include "common/numeric/convert.h"

namespace rankwise::recording {
namespace {

/// One element of the weight, and then of each slot of its state.
using Element = std::array<double, 4>;

double setting(const OptimizerSettings& settings, const std::string& key) {
  const auto found = settings.numbers.find(key);
  return found == settings.numbers.end() ? 0 : found->second;
}

struct Formula {
  Formula(const OptimizerSettings& settings, bool has_state)
      : is_sgd(settings.algorithm == "SGD"),
        is_first(!has_state),
        nesterov(setting(settings, "nesterov") != 0),
        amsgrad(setting(settings, "amsgrad") != 0),
        sign(setting(settings, "maximize") != 0 ? -1 : 1),
        rate(setting(settings, "lr")),
        momentum(setting(settings, "momentum")),
        dampening(setting(settings, "dampening")),
        beta1(setting(settings, "beta1")),
        beta2(setting(settings, "beta2")),
        epsilon(setting(settings, "eps")),
        correction1(1 - std::pow(beta1, setting(settings, "step") + 1)),
        correction2(1 - std::pow(beta2, setting(settings, "step") + 1)) {
    const bool decouples =
        settings.algorithm == "AdamW" || setting(settings, "decoupled_weight_decay") != 0;
    (decouples ? decay : penalty) = setting(settings, "weight_decay");
  }

  std::vector<std::string> slots() const {
    if (is_sgd && momentum == 0) return {""};
    if (is_sgd) return {"", "momentum_buffer"};
    if (amsgrad) return {"", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"};
    return {"", "exp_avg", "exp_avg_sq"};
  }

  Element step(const Element& before, double gradient) const {
    auto [weight, mean, square, peak] = before;
    gradient = sign * gradient + penalty * weight;
    if (is_sgd) {
      mean = is_first ? gradient : momentum * mean + (1 - dampening) * gradient;
      return {weight - rate * (nesterov ? gradient + momentum * mean : mean), mean};
    }
    mean = beta1 * mean + (1 - beta1) * gradient;
    square = beta2 * square + (1 - beta2) * gradient * gradient;
    peak = std::max(peak, square);
    const double scale = std::sqrt((amsgrad ? peak : square) / correction2) + epsilon;
    return {weight * (1 - rate * decay) - rate * mean / correction1 / scale, mean, square, peak};
  }

  bool is_sgd, is_first, nesterov, amsgrad;
  double sign, rate, momentum, dampening, beta1, beta2, epsilon, correction1, correction2;
  /// Weight decay that is added to the gradient, and that which is not.
  double penalty = 0;
  double decay = 0;
};

/// The typical element of the terms that a partial gradient is summed from; 0 if it has one term.
double size_of_terms(const ShardedTensor& gradient) {
  double greatest = 0;
  int terms = 1;
  for (const Piece& piece : gradient.pieces) terms = std::max(terms, piece.term + 1);
  for (const Piece& piece : gradient.pieces) {
    if (terms > 1) {
      greatest = std::max(greatest, norm_of(piece.values) / std::sqrt(piece.values.numel()));
    }
  }
  return greatest * std::sqrt(terms);
}

}  // namespace

bool is_replayable(const OptimizerSettings& settings) {
  return settings.algorithm == "SGD" || settings.algorithm == "Adam" ||
         settings.algorithm == "AdamW";
}

Slots<Replayed> replay(const OptimizerSettings& settings, const Slots<ShardedTensor>& before,
                       const ShardedTensor& gradient) {
  const Formula formula(settings, before.size() > 1);
  const std::vector<std::string> slots = formula.slots();
  const Shape& shape = gradient.shape;
  const Tiling gradients(gradient);
  const double rounding = 2 * unit_roundoff(gradient.dtype);
  const double terms = size_of_terms(gradient);
  std::vector<Tiling> starts;
  std::vector<std::vector<double>> results(slots.size());
  for (size_t slot = 0; slot < slots.size(); ++slot) {
    const auto found = before.find(slots[slot]);
    starts.emplace_back(found == before.end() ? ShardedTensor{shape} : found->second);
    results[slot].reserve(element_count(shape));
  }

  Element slack{};
  for_each_block(shape, [&](const Shape& origin, const Shape& extent) {
    std::vector<std::vector<double>> blocks;
    blocks.reserve(starts.size());
    for (const Tiling& start : starts) blocks.push_back(to_doubles(start.read(origin, extent)));
    const std::vector<double> block = to_doubles(gradients.read(origin, extent));
    for (size_t i = 0; i < block.size(); ++i) {
      Element start{};
      for (size_t slot = 0; slot < slots.size(); ++slot) start[slot] = blocks[slot][i];
      const Element end = formula.step(start, block[i]);
      // Adam magnifies the rounding of a sum that nearly cancels.
      const double nudge = rounding * (std::abs(formula.penalty * start[0]) + terms);
      const Element above = nudge == 0 ? end : formula.step(start, block[i] + nudge);
      const Element below = nudge == 0 ? end : formula.step(start, block[i] - nudge);
      for (size_t slot = 0; slot < slots.size(); ++slot) {
        results[slot].push_back(end[slot]);
        const double moved =
            std::max(std::abs(above[slot] - end[slot]), std::abs(below[slot] - end[slot]));
        if (std::isfinite(moved)) slack[slot] += moved * moved;
      }
    }
    return true;
  });

  Slots<Replayed> replayed;
  for (size_t slot = 0; slot < slots.size(); ++slot) {
    replayed[slots[slot]] = {view_of_doubles(std::move(results[slot]), shape),
                             std::sqrt(slack[slot])};
  }
  return replayed;
}

}  // namespace rankwise::recording
