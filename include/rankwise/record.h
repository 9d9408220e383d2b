#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "rankwise/placement.h"
#include "rankwise/report.h"

namespace rankwise {

struct RecorderOptions {
  int rank = 0;
  int world = 1;
};

/// Writes one rank's tensors to a folder that `rankwise diff` compares with another run's.
class Recorder {
 public:
  explicit Recorder(const std::filesystem::path& folder, const RecorderOptions& options = {});
  /// Ends the recording. A step that was not finished is not compared.
  ~Recorder();

  /// Adds a tensor to the current step. `Kind::Weight` is a weight before the first step, and
  /// `Kind::Update` the same weight after this one; `Kind::Tensor` is any other value that must
  /// match. Without `shard`, its place in the whole is inferred.
  void add(Kind kind, const std::string& name, const at::Tensor& tensor,
           const std::optional<Shard>& shard = std::nullopt);

  void finish_step();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace rankwise
