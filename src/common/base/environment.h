#pragma once

#include <cstdlib>
#include <filesystem>
#include <string>

namespace rankwise {

/// `fallback` if it is not set, or empty.
inline std::string environment_variable(const char* name, const std::string& fallback = "") {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : fallback;
}

inline std::filesystem::path user_cache_folder() {
  return environment_variable("XDG_CACHE_HOME", environment_variable("HOME") + "/.cache");
}

}  // namespace rankwise
