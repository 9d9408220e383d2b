#include "checker/check/loss_terms.h"

#include <fmt/format.h>

#include <cmath>

namespace rankwise::check {
namespace {

/// One term of the loss, over a step's passes.
struct Term {
  std::string where;
  double factor = 0;
  bool divides = false;
  double pass_rows = 0;
  double total_factor = 0;
  double rows = 0;
  int64_t summed = 0;

  NLOHMANN_DEFINE_TYPE_INTRUSIVE(Term, where, factor, divides, pass_rows, total_factor, rows,
                                 summed)
};

bool is_about(double a, double b) { return std::abs(a - b) <= 1e-5 * std::abs(b); }

/// As in `sum / len(indices)`. A smaller divisor, such as the number of microbatches, counts no
/// rows.
bool keeps_its_divisor(const Term& own, const Term& joined) {
  return own.summed != joined.summed && own.divides && own.factor == joined.factor &&
         own.factor < 1 && own.factor * own.pass_rows <= 1 + 1e-5;
}

/// As in `mean * len(part) / len(batch)`.
bool outgrows_its_shares(const Term& own, const Term& joined) {
  if (own.summed > 0) return false;
  const bool has_parts = own.rows > own.pass_rows;
  const bool grows = is_about(joined.total_factor / own.total_factor, joined.rows / own.rows);
  if (is_about(own.total_factor, 1))
    return grows || (has_parts && !is_about(joined.total_factor, 1));
  return has_parts && grows && own.total_factor < 1;
}

}  // namespace

std::string doubt_from_fixed_divisor(const RunLog& probe, const RunLog& reference) {
  for (const Entry* fact : reference.facts("loss_terms")) {
    const Entry* before = probe.find(Role::Fact, fact->step, fact->rank, "loss_terms");
    if (before == nullptr) continue;
    for (const auto& [site, term] : fact->fields.at("by_site").items()) {
      const Term joined = term;
      const Term own = before->fields.at("by_site").value(site, term);
      if (own.rows == joined.rows ||
          !(keeps_its_divisor(own, joined) || outgrows_its_shares(own, joined)))
        continue;
      return fmt::format(
          "the loss at {} is divided by a number that stays the same when the reference gets the "
          "run's rows, so a sum over the ranks cannot be told from a mean. Take that number from "
          "the tensor that the model gets, or give the reference the global batch size",
          own.where);
    }
  }
  return "";
}

}  // namespace rankwise::check
