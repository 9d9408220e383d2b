#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "common/base/text.h"
#include "rankwise/report.h"

namespace rankwise {

/// The words that JSON uses: "diverged", "grad_norm", "replicas_differ".
std::string_view name_of(Verdict verdict);
std::string_view name_of(Kind kind);
std::string_view name_of(Cause cause);

/// What `--json` prints: all but the measurements and the error map.
nlohmann::ordered_json to_json(const Report& report);
/// All of the report, for sending it to another process.
nlohmann::ordered_json to_full_json(const Report& report);
/// Reads what either of the two wrote.
Report report_from_json(const nlohmann::ordered_json& json);

/// "step 1: the gradient of h.0.bias is 2 times the reference", not yet made printable.
std::string describe(const Finding& finding);

/// Ends with a newline. Of a run's findings it shows the root and counts the rest; of a
/// checkpoint's (`Kind::Tensor`) it shows all, grouped by cause, in the report's order.
std::string to_text(const Report& report, const Palette& palette = {});

int exit_code(Verdict verdict);

}  // namespace rankwise
