#pragma once

#include <stdexcept>

namespace rankwise {

/// Bad input or a failed run. The message names the value, the rule and the remedy.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace rankwise
