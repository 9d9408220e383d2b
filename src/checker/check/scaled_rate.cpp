#include "checker/check/scaled_rate.h"

#include <algorithm>
#include <cmath>

#include "common/numeric/compare.h"

namespace rankwise::check {
namespace {

constexpr double kSameFactor = 1e-3;

bool is_near(double value, double due) {
  return std::abs(value - due) <= kSameFactor * std::abs(due);
}

const Entry* own_entry(const RunComparison& runs, const Gradient& gradient, Role role) {
  return runs.reference().find(role, gradient.own->step, gradient.own->rank, gradient.own->name);
}

bool has_divided_sgd(const RunComparison& runs, const Gradient& gradient, double factor) {
  const auto& own = own_entry(runs, gradient, Role::Gradient)->optimizer();
  const auto makes_up = [&](const Entry* entry) {
    const auto& theirs = entry->optimizer();
    const auto has = [&](const char* key, double times) {
      return is_near(theirs["numbers"].value(key, 0.0), own["numbers"].value(key, 0.0) * times);
    };
    return theirs["algorithm"] == "SGD" && has("lr", 1 / factor) && has("weight_decay", factor);
  };
  return own["algorithm"] == "SGD" && own["numbers"].value("lr", 0.0) != 0 &&
         std::ranges::all_of(
             runs.guide.map.entries(*gradient.whole, Role::Gradient, gradient.own->step), makes_up);
}

/// The reference has stepped on the run's gradients at its own rate, and so that much further.
bool moves_less_by_hand(const RunComparison& runs, const std::vector<Gradient>& gradients,
                        double factor) {
  double own_path = 0;
  double their_path = 0;
  for (const Gradient& gradient : gradients) {
    if (!own_entry(runs, gradient, Role::Gradient)->is_by_hand()) return false;
    const Entry* own = own_entry(runs, gradient, Role::Weight);
    const auto before = runs.guide.joined(*gradient.whole, Role::Weight, gradient.own->step - 1);
    const auto theirs = runs.guide.joined(*gradient.whole, Role::Weight, gradient.own->step);
    if (own == nullptr || !before || !theirs) return false;
    const double own_move = compare(runs.own_values(*own), *before).distance();
    const double their_move = compare(*theirs, *before).distance();
    // A loop has read its first gradient before the reference sees that it is an update.
    if (is_near(their_move, own_move)) continue;
    own_path += own_move;
    their_path += their_move;
  }
  return own_path > 0 && is_near(their_path * factor, own_path);
}

}  // namespace

bool is_divided_out(const RunComparison& runs, const std::vector<Gradient>& gradients,
                    double factor) {
  const auto fits = [&](const Gradient& it) { return has_divided_sgd(runs, it, factor); };
  return std::abs(factor - 1) > kBluntest &&
         (std::ranges::all_of(gradients, fits) || moves_less_by_hand(runs, gradients, factor));
}

}  // namespace rankwise::check
