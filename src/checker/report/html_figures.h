#pragma once

#include <string>
#include <string_view>

#include "rankwise/report.h"

// The parts of the page that are SVG. Their classes are styled in html.cpp.
namespace rankwise::html {

/// Users' text, safe in an element or an attribute.
std::string escaped(std::string_view text);

/// A relative error, to two digits.
std::string number(double value);

/// Error against allowance for every tensor, in execution order.
std::string error_chart(const Report& report);

/// Where in one tensor the error lies.
std::string heat_map(const ErrorMap& map);

}  // namespace rankwise::html
