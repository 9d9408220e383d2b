#include "checker/explain/explain.h"

#include <fmt/format.h>

#include "cli/commands.h"

namespace rankwise::cli {

int run_explain(const ExplainArguments& arguments) {
  const auto explanation = collective_log::explain_folder(arguments.trace);
  fmt::print("{}",
             arguments.json ? render_json(explanation) : render_text(explanation, Palette(stdout)));
  return explanation.fault ? kFault : kDone;
}

}  // namespace rankwise::cli
