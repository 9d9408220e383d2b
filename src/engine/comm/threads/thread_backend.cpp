#include "engine/comm/threads/thread_backend.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "common/base/fail.h"
#include "engine/comm/reduce_op.h"

namespace rankwise {
namespace {

using Kind = Operands::Kind;
using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

class ThreadWork : public c10d::Work {
 public:
  ThreadWork(std::shared_ptr<Coordinator> coordinator, std::shared_ptr<Collective> collective,
             Seconds timeout)
      : coordinator_(std::move(coordinator)),
        collective_(std::move(collective)),
        timeout_(timeout) {}

  bool wait(std::chrono::milliseconds timeout) override {
    coordinator_->wait(*collective_, timeout == kNoTimeout ? timeout_ : Seconds(timeout));
    return true;
  }

 private:
  std::shared_ptr<Coordinator> coordinator_;
  std::shared_ptr<Collective> collective_;
  Seconds timeout_;
};

class ThreadBackend : public c10d::Backend {
 public:
  ThreadBackend(std::shared_ptr<Coordinator> coordinator, int group, int rank, int size,
                Seconds timeout)
      : Backend(rank, size),
        coordinator_(std::move(coordinator)),
        group_(group),
        timeout_(timeout) {}

  const std::string getBackendName() const override { return "threads"; }

  WorkPtr barrier(const c10d::BarrierOptions& /*options*/) override {
    return collective({Kind::Barrier});
  }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return collective({Kind::AllReduce, tensors, tensors, reduction_of(options.reduceOp)});
  }

  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return collective({Kind::Reduce, tensors, rank_ == options.rootRank ? tensors : Tensors(),
                       reduction_of(options.reduceOp), options.rootRank});
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    Operands operands{.kind = Kind::Broadcast, .root = options.rootRank};
    (rank_ == options.rootRank ? operands.inputs : operands.outputs) = tensors;
    return collective(std::move(operands));
  }

  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& /*options*/) override {
    return collective({Kind::AllGather, inputs, outputs.at(0)});
  }

  WorkPtr reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    return collective({Kind::ReduceScatter, inputs.at(0), outputs, reduction_of(options.reduceOp)});
  }

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& /*options*/) override {
    return collective({Kind::AllToAll, inputs, outputs});
  }

  WorkPtr send(Tensors& tensors, int peer, int tag) override {
    return post({group_, rank_, peer, tag}, 2, 0, {.kind = Kind::Message, .inputs = tensors});
  }

  WorkPtr recv(Tensors& tensors, int peer, int tag) override {
    return post({group_, peer, rank_, tag}, 2, 1, {.kind = Kind::Message, .outputs = tensors});
  }

 private:
  WorkPtr collective(Operands operands) {
    return post({group_}, size_, rank_, std::move(operands));
  }

  WorkPtr post(const Coordinator::Lane& lane, int members, int member, Operands operands) {
    for (const auto* tensors : {&operands.inputs, &operands.outputs}) {
      for (const auto& tensor : *tensors) {
        if (!tensor.is_contiguous()) fail("thread ranks exchange only contiguous tensors");
      }
    }
    auto collective = coordinator_->post(lane, members, member, std::move(operands));
    return c10::make_intrusive<ThreadWork>(coordinator_, std::move(collective), timeout_);
  }

  std::shared_ptr<Coordinator> coordinator_;
  int group_;
  Seconds timeout_;
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> thread_backend(std::shared_ptr<Coordinator> coordinator,
                                                 int group, int rank, int size, Seconds timeout) {
  return c10::make_intrusive<ThreadBackend>(std::move(coordinator), group, rank, size, timeout);
}

}  // namespace rankwise
