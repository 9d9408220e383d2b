#pragma once

#include <gtest/gtest-spi.h>
#include <gtest/gtest.h>

#include <exception>
#include <functional>
#include <sstream>
#include <string>

#include "rankwise/error.h"
#include "rankwise/launch.h"
#include "rankwise/testing.h"

/// RANKWISE_EXPECT(rankwise::test::are_close(actual, expected)) << "more words";
#define RANKWISE_EXPECT(...) EXPECT_TRUE(::rankwise::test::holds(__VA_ARGS__))
#define RANKWISE_ASSERT(...) ASSERT_TRUE(::rankwise::test::holds(__VA_ARGS__))

namespace rankwise::test {

inline ::testing::AssertionResult holds(const Result& result) {
  return ::testing::AssertionResult(static_cast<bool>(result)) << result.message();
}

/// Runs `body` on `ranks` ranks. The first rank to throw, or to end with a failed expectation,
/// stops the others and fails the current test, also when ranks are processes.
inline void on_ranks(int ranks, const std::function<void(World&)>& body,
                     const LaunchOptions& options = {.timeout = Seconds(60)}) {
  const auto run = [&](World& world) {
    using Reporter = ::testing::ScopedFakeTestPartResultReporter;
    ::testing::TestPartResultArray parts;
    const Reporter reporter(Reporter::INTERCEPT_ONLY_CURRENT_THREAD, &parts);
    std::exception_ptr thrown;
    try {
      body(world);
    } catch (...) {
      thrown = std::current_exception();
    }
    std::ostringstream failures;
    std::string skipped;
    for (int i = 0; i < parts.size(); ++i) {
      const auto& part = parts.GetTestPartResult(i);
      if (part.failed()) failures << '\n' << part;
      if (part.skipped()) skipped = std::string("on rank 0: ") + part.message();
    }
    if (!failures.str().empty()) throw Error("an expectation failed" + failures.str());
    if (thrown) std::rethrow_exception(thrown);
    return skipped;
  };
  try {
    if (const auto skipped = launch(ranks, options, run); !skipped.empty()) GTEST_SKIP() << skipped;
  } catch (const std::exception& error) {
    ADD_FAILURE() << "on " << ranks << " ranks: " << error.what();
  }
}

}  // namespace rankwise::test
