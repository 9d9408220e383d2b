#include "support/tapped_world.h"

#include <ATen/ATen.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace rankwise {
namespace {

using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

class TappedBackend final : public c10d::Backend {
 public:
  TappedBackend(c10::intrusive_ptr<c10d::Backend> inner, std::string name, std::vector<int> members,
                TappedWorld::Tap tap)
      : Backend(inner->getRank(), inner->getSize()),
        inner_(std::move(inner)),
        name_(std::move(name)),
        members_(std::move(members)),
        tap_(std::move(tap)) {}

  WorkPtr barrier(const c10d::BarrierOptions& options) override { return inner_->barrier(options); }
  WorkPtr send(Tensors& tensors, int peer, int tag) override {
    return inner_->send(tensors, peer, tag);
  }

  WorkPtr recv(Tensors& tensors, int peer, int tag) override {
    return tapped("recv", {}, tensors, [&] { return inner_->recv(tensors, peer, tag); });
  }
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return tapped("all_reduce", tensors, tensors,
                  [&] { return inner_->allreduce(tensors, options); });
  }
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return tapped("reduce", tensors, rank_ == options.rootRank ? tensors : Tensors(),
                  [&] { return inner_->reduce(tensors, options); });
  }
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return tapped("broadcast", {}, rank_ == options.rootRank ? Tensors() : tensors,
                  [&] { return inner_->broadcast(tensors, options); });
  }
  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override {
    return tapped("all_gather", inputs, outputs[0],
                  [&] { return inner_->allgather(outputs, inputs, options); });
  }
  WorkPtr reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    return tapped("reduce_scatter", inputs[0], outputs,
                  [&] { return inner_->reduce_scatter(outputs, inputs, options); });
  }
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override {
    return tapped("all_to_all", inputs, outputs,
                  [&] { return inner_->alltoall(outputs, inputs, options); });
  }

 private:
  WorkPtr tapped(const std::string& op, Tensors inputs, const Tensors& outputs,
                 const std::function<WorkPtr()>& start) {
    for (at::Tensor& input : inputs) input = input.clone();
    auto work = start();
    work->wait();
    tap_(
        {op, name_, members_, rank_, op == "recv" ? receives_++ : collectives_++, inputs, outputs});
    return work;
  }

  c10::intrusive_ptr<c10d::Backend> inner_;
  std::string name_;
  std::vector<int> members_;
  TappedWorld::Tap tap_;
  int collectives_ = 0;
  int receives_ = 0;
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> TappedWorld::connect(const std::string& name,
                                                       const std::vector<int>& members,
                                                       Seconds timeout) {
  return c10::make_intrusive<TappedBackend>(inner_.connect(name, members, timeout), name, members,
                                            tap_);
}

}  // namespace rankwise
