#include "engine/comm/processes/gloo_backend.h"

#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "engine/comm/reduce_op.h"
#include "engine/comm/transfer.h"

namespace rankwise {
namespace {

using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

/// Work that is done when its parts are, and then takes a last step.
class CompoundWork : public c10d::Work {
 public:
  CompoundWork(std::vector<WorkPtr> parts, std::function<void()> last_step)
      : parts_(std::move(parts)), last_step_(std::move(last_step)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    for (const auto& part : std::exchange(parts_, {})) part->wait(timeout);
    if (const auto step = std::exchange(last_step_, {})) step();
    return true;
  }

 private:
  std::vector<WorkPtr> parts_;
  std::function<void()> last_step_;
};

/// Gloo, with what it lacks: lists of uneven tensors, a reduce-scatter that moves each element
/// once, and sums of 16-bit floats that are rounded once.
class GlooBackend : public c10d::ProcessGroupGloo {
 public:
  using ProcessGroupGloo::ProcessGroupGloo;

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return widened(tensors,
                   [&](Tensors& wide) { return ProcessGroupGloo::allreduce(wide, options); });
  }

  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return widened(tensors, [&](Tensors& wide) { return ProcessGroupGloo::reduce(wide, options); });
  }

  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& /*options*/) override {
    return exchange(outputs.at(0), Tensors(size_, inputs.at(0)));
  }

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& /*options*/) override {
    return exchange(outputs, inputs);
  }

  WorkPtr reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    Transfer sum{Tensors(size_, inputs.at(0).at(rank_)), outputs, reduction_of(options.reduceOp)};
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank_) sum.sources[peer] = at::empty_like(outputs.at(0));
    }
    return exchange(sum.sources, inputs[0], [sum] { sum.run(0, sum.targets[0].numel()); });
  }

 private:
  template <typename Post>
  WorkPtr widened(Tensors& tensors, Post post) {
    if (size_ <= 2 || !at::isReducedFloatingType(tensors.at(0).scalar_type())) return post(tensors);
    Tensors wide = {tensors[0].to(at::kFloat)};
    return c10::make_intrusive<CompoundWork>(std::vector{post(wide)},
                                             [tensors, wide] { tensors[0].copy_(wide[0]); });
  }

  /// Sends `inputs[i]` to rank i and receives `outputs[i]` from it.
  WorkPtr exchange(const Tensors& outputs, const Tensors& inputs,
                   std::function<void()> last_step = {}) {
    std::vector<WorkPtr> messages;
    for (int distance = 1; distance < size_; ++distance) {
      const int from = (rank_ + size_ - distance) % size_;
      const int to = (rank_ + distance) % size_;
      if (Tensors in = {outputs.at(from)}; in[0].numel() > 0) {
        messages.push_back(recv(in, from, kLastTag + 1));
      }
      if (Tensors out = {inputs.at(to)}; out[0].numel() > 0) {
        messages.push_back(send(out, to, kLastTag + 1));
      }
    }
    outputs[rank_].copy_(inputs[rank_]);
    return c10::make_intrusive<CompoundWork>(std::move(messages), std::move(last_step));
  }
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> gloo_backend(const c10::intrusive_ptr<c10d::Store>& store,
                                               int rank, int size, const std::string& address,
                                               std::chrono::milliseconds timeout) {
  using Gloo = c10d::ProcessGroupGloo;
  auto options =
      address.empty() ? Gloo::Options::create_default(timeout) : Gloo::Options::create(timeout);
  if (!address.empty()) options->devices = {Gloo::createDeviceForHostname(address)};
  return c10::make_intrusive<GlooBackend>(store, rank, size, options);
}

}  // namespace rankwise
