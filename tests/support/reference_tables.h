#pragma once

#include <fstream>
#include <nlohmann/json.hpp>
#include <string>

namespace rankwise {

/// Figures from ColossalAI and InternEvo; each file names its source.
inline nlohmann::json reference_table(const std::string& name, const std::string& part = "cases") {
  std::ifstream file(RANKWISE_SOURCE_DIR "/tests/fixtures/reference/" + name + ".json");
  return nlohmann::json::parse(file).at(part);
}

}  // namespace rankwise
