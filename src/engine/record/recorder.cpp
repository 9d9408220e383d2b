#include <cstdio>
#include <exception>

#include "checker/recording/recording.h"
#include "common/base/fail.h"
#include "common/base/text.h"
#include "engine/tensors/tensor_view.h"
#include "rankwise/record.h"

namespace rankwise {
namespace {

using recording::Ending;
using recording::Role;

Role role_of(Kind kind) {
  switch (kind) {
    case Kind::Weight:
    case Kind::Update:
      return Role::Weight;
    case Kind::Input:
      return Role::Input;
    case Kind::Activation:
      return Role::Activation;
    case Kind::Loss:
      return Role::Loss;
    case Kind::Gradient:
      return Role::Gradient;
    case Kind::GradNorm:
      return Role::GradNorm;
    case Kind::State:
    case Kind::Buffer:
    case Kind::Tensor:
      break;
  }
  return Role::Named;
}

nlohmann::json json_of(const Shard& shard) {
  nlohmann::json ranges = nlohmann::json::array();
  for (const auto& along : shard.ranges) {
    ranges.push_back(nlohmann::json::array());
    for (const Range& range : along) ranges.back().push_back({range.begin, range.end});
  }
  return {{"whole", shard.whole}, {"ranges", ranges}, {"term", shard.term}};
}

}  // namespace

struct Recorder::State {
  State(const std::filesystem::path& folder, const RecorderOptions& options)
      : writer(folder, options.rank, options.world, false) {}

  recording::RecordingWriter writer;
  int step = 1;
  bool step_is_open = false;
  int exceptions = std::uncaught_exceptions();
};

Recorder::Recorder(const std::filesystem::path& folder, const RecorderOptions& options)
    : state_(std::make_unique<State>(folder, options)) {}

Recorder::~Recorder() {
  try {
    if (std::uncaught_exceptions() > state_->exceptions) {
      state_->writer.end(Ending::Failed, "it threw an exception");
    } else if (state_->step_is_open) {
      state_->writer.end(Ending::Failed, "it did not call finish_step");
    } else {
      state_->writer.end(Ending::Finished);
    }
  } catch (const std::exception& error) {
    fmt::print(stderr, "rankwise: {}\n", error.what());
  }
}

void Recorder::add(Kind kind, const std::string& name, const at::Tensor& tensor,
                   const std::optional<Shard>& shard) {
  if (!tensor.defined()) fail("cannot record \"{}\": the tensor is undefined", printable(name));
  const TensorView values = view_of(tensor.detach());
  nlohmann::json line{{"role", name_of(role_of(kind))},
                      {"step", kind == Kind::Weight ? 0 : state_->step},
                      {"name", name}};
  if (shard) {
    if (shard->local_shape() != values.shape) {
      fail("cannot record \"{}\": it has shape {}, and its shard has shape {}", printable(name),
           values.shape, shard->local_shape());
    }
    line["shard"] = json_of(*shard);
  }
  state_->writer.add(std::move(line), values);
  state_->step_is_open = true;
}

void Recorder::finish_step() {
  state_->writer.finish_step(state_->step++);
  state_->step_is_open = false;
}

}  // namespace rankwise
