#pragma once

#include <fstream>
#include <map>

#include "checker/check/run_log.h"
#include "common/numeric/convert.h"
#include "support/scratch.h"

namespace rankwise::test {

/// Writes a run's log of one step, as the ranks' hooks would.
class Logs {
 public:
  Logs(const Scratch& scratch, const std::string& run, int world)
      : folder_(scratch.path() / run), store_(scratch.path() / "tensors"), lines_(world) {
    std::filesystem::create_directories(folder_);
    std::filesystem::create_directories(scratch.path() / "tensors");
  }

  Logs& add(int rank, const std::string& role, const std::string& name, const TensorView& values,
            const nlohmann::json& more = nlohmann::json::object()) {
    nlohmann::json line = {{"role", role},      {"step", role == "weight" ? 0 : 1},
                           {"name", name},      {"tensors", {store_.put(values)}},
                           {"model", ""},       {"aliases", nlohmann::json::array()},
                           {"use", name},       {"site", name},
                           {"paths", {""}},     {"where", "train.py:7"},
                           {"is_per_row", true}};
    line.update(more);
    lines_[rank].push_back(line);
    return *this;
  }

  std::filesystem::path write() const {
    for (int rank = 0; rank < std::ssize(lines_); ++rank) {
      std::ofstream file(check::rank_file(folder_, rank, "jsonl"));
      file << nlohmann::json{{"version", check::kRunLogVersion},
                             {"world", lines_.size()},
                             {"first_step", 1},
                             {"last_step", 1},
                             {"skipped_steps", 0},
                             {"is_compiled", false}}
           << "\n";
      for (const auto& line : lines_[rank]) file << line << "\n";
      file << R"({"role": "fact", "step": 1, "name": "called", "model": "", "tensors": []})" << "\n"
           << R"({"finished": 1})" << "\n";
    }
    return folder_;
  }

 private:
  std::filesystem::path folder_;
  check::TensorStore store_;
  std::vector<std::vector<nlohmann::json>> lines_;
};

inline TensorView integers(std::vector<int64_t> values, const Shape& shape) {
  const auto owned = std::make_shared<std::vector<int64_t>>(std::move(values));
  return TensorView::contiguous(owned->data(), DType::Int64, shape, owned);
}

}  // namespace rankwise::test
