#pragma once

#include <string>
#include <utility>
#include <vector>

#include "rankwise/report.h"

namespace rankwise {

/// One web page that loads nothing and runs no script. Titles and names stay text.
std::string to_html(const std::vector<std::pair<std::string, Report>>& titled_reports);

}  // namespace rankwise
