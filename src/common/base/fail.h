#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <utility>

#include "rankwise/error.h"

namespace rankwise {

template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(fmt::format(message, std::forward<Args>(args)...));
}

}  // namespace rankwise
