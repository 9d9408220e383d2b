#pragma once

#include <ATen/ATen.h>
#include <gtest/gtest.h>

#include <functional>
#include <string>

#include "common/base/fail.h"
#include "rankwise/launch.h"
#include "support/scratch.h"

namespace rankwise {

/// Throws, because GoogleTest's own failures do not leave a forked rank.
inline void require(bool condition, Site site = Site::current()) {
  if (!condition) fail("check failed at line {}", site.line());
}

inline void require_equal(const at::Tensor& actual, const at::Tensor& expected,
                          Site site = Site::current()) {
  require(actual.dtype() == expected.dtype() && actual.equal(expected), site);
}

/// What a launch throws, or "no error".
inline std::string run_ranks(int ranks, const LaunchOptions& options,
                             const std::function<void(World&)>& body) {
  return error_of([&] {
    launch(ranks, options, [&](World& world) {
      body(world);
      return std::string();
    });
  });
}

class OnEachTransport : public testing::TestWithParam<Transport> {
 protected:
  static std::string run(int ranks, const std::function<void(World&)>& body) {
    return run_ranks(ranks, {.transport = GetParam(), .timeout = Seconds(60)}, body);
  }
};

#define ON_EACH_TRANSPORT(suite)                                                          \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::Values(Transport::Threads, Transport::Gloo), \
                           [](const auto& test) { return test.index == 0 ? "Threads" : "Gloo"; })

}  // namespace rankwise
