#include "checker/explain/explain.h"

#include <fmt/format.h>

#include "cli/commands.h"

namespace rankwise::cli {

int run_explain(const ExplainArguments& arguments) {
  const auto explanation = collective_log::explain_folder(arguments.trace);
  fmt::print("{}", arguments.json ? to_json(explanation).dump() + "\n"
                                  : render_text(explanation, Palette(stdout)));
  if (explanation.is_inconclusive()) return kInconclusive;
  return explanation.fault ? kFault : kDone;
}

}  // namespace rankwise::cli
