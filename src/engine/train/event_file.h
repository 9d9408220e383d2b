#pragma once

#include <nlohmann/json.hpp>
#include <string>

// The bytes of a TensorBoard event file.

namespace rankwise {

/// The file's start. TensorBoard drops what earlier files have from `first_step` on.
std::string opening_events(int64_t first_step);

/// One line of metrics.jsonl, as scalars.
std::string events_of(const nlohmann::ordered_json& metrics);

}  // namespace rankwise
