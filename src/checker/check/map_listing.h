#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "checker/check/state_map.h"

namespace rankwise::check {

/// For each of the reference's tensors, its parts on the ranks.
nlohmann::ordered_json list_map(const StateMap& map);
std::string listing_to_text(const nlohmann::ordered_json& listing);

}  // namespace rankwise::check
