#pragma once

#include <array>
#include <cstdint>
#include <exception>
#include <nlohmann/json.hpp>
#include <string>

#include "checker/assertions/values.h"

// The C functions that rankwise/_core.py calls. They know neither Python's ABI nor torch's, so one
// build serves every release of both. Each returns a Reply; whatever has parts crosses as JSON.
namespace rankwise::abi {

/// Its text is valid until the thread's next call.
struct Reply {
  const char* error;
  const char* text;
  void* handle;
};

/// Followed in memory by its shape, and then its strides in elements.
struct Tensor {
  const void* data;
  std::array<char, 32> dtype;
  int64_t dims;

  test::Values values() const {
    const auto* shape = reinterpret_cast<const int64_t*>(this + 1);
    return {data, dtype.data(), {shape, shape + dims}, {shape + dims, shape + 2 * dims}};
  }
};

inline Reply text_reply(std::string text) {
  thread_local std::string kept;
  kept = std::move(text);
  return {.text = kept.c_str()};
}

inline Reply json_reply(const nlohmann::json& value) {
  return text_reply(value.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
}

/// What `body` replies, if anything, or its error.
template <typename Body>
Reply guarded(const Body& body) noexcept {
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return {};
    } else {
      return body();
    }
  } catch (const std::exception& error) {
    return {.error = text_reply(error.what()).text};
  }
}

}  // namespace rankwise::abi
