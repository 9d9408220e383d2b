#pragma once

#include <functional>
#include <string>
#include <vector>

#include "rankwise/launch.h"

namespace rankwise {

/// A collective or a receive that has just finished on one rank.
struct TappedCall {
  std::string op;
  std::string group;
  std::vector<int> members;
  int local_rank;
  /// Counts the group's collectives or, apart from those, this rank's receives on it.
  int index;
  /// Copies of what went in, and the tensors that now hold the result.
  std::vector<at::Tensor> inputs, outputs;
};

/// A world whose backends show each call to `tap`, which may change its result.
class TappedWorld final : public World {
 public:
  using Tap = std::function<void(const TappedCall&)>;
  TappedWorld(World& inner, Tap tap) : inner_(inner), tap_(std::move(tap)) {}

  int rank() const override { return inner_.rank(); }
  int size() const override { return inner_.size(); }
  c10::Device device() const override { return inner_.device(); }
  Seconds timeout() const override { return inner_.timeout(); }
  c10::intrusive_ptr<c10d::Backend> connect(const std::string& name,
                                            const std::vector<int>& members,
                                            Seconds timeout) override;

 private:
  World& inner_;
  Tap tap_;
};

}  // namespace rankwise
