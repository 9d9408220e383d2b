#pragma once

#include <string>

#include "engine/models/language_model.h"
#include "rankwise/verify.h"

namespace rankwise {

/// A model of `type` with six heads, an odd vocabulary and whatever dropout it can have.
LanguageModel tiny_model(const std::string& type, int layers = 2);

/// Seeded ids, of which about a fifth count for nothing.
Batches random_batches(int64_t vocabulary, int64_t sequences = 5, int64_t length = 7);

Report verify_under(const std::string& layout, const LanguageModel& model,
                    VerifyOptions options = {});

/// Runs `body` with an engine on each rank of `options.layout`.
void on_engines(const Model& model, const EngineOptions& options,
                const std::function<void(Engine&, World&)>& body);

}  // namespace rankwise

#define EXPECT_EQUAL_VERDICT(expression)                                                   \
  do {                                                                                     \
    const ::rankwise::Report& seen = (expression);                                         \
    EXPECT_TRUE(seen.verdict == ::rankwise::Verdict::Equal) << ::rankwise::describe(seen); \
  } while (false)
