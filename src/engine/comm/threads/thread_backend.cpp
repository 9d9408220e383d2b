#include "engine/comm/threads/thread_backend.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "common/base/fail.h"
#include "engine/comm/reduce_op.h"

namespace rankwise {
namespace {

using Kind = Offer::Kind;
using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

class ThreadWork : public c10d::Work {
 public:
  ThreadWork(std::shared_ptr<Switchboard> switchboard, std::shared_ptr<Meeting> meeting,
             Seconds timeout)
      : switchboard_(std::move(switchboard)), meeting_(std::move(meeting)), timeout_(timeout) {}

  bool wait(std::chrono::milliseconds timeout) override {
    switchboard_->wait(*meeting_, timeout == kNoTimeout ? timeout_ : Seconds(timeout));
    return true;
  }

 private:
  std::shared_ptr<Switchboard> switchboard_;
  std::shared_ptr<Meeting> meeting_;
  Seconds timeout_;
};

class ThreadBackend : public c10d::Backend {
 public:
  ThreadBackend(std::shared_ptr<Switchboard> switchboard, int group, int rank, int size,
                Seconds timeout)
      : Backend(rank, size),
        switchboard_(std::move(switchboard)),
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
    Offer offer{.kind = Kind::Broadcast, .root = options.rootRank};
    (rank_ == options.rootRank ? offer.inputs : offer.outputs) = tensors;
    return collective(std::move(offer));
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
  WorkPtr collective(Offer offer) { return post({group_}, size_, rank_, std::move(offer)); }

  WorkPtr post(const Switchboard::Lane& lane, int seats, int seat, Offer offer) {
    for (const auto* tensors : {&offer.inputs, &offer.outputs}) {
      for (const auto& tensor : *tensors) {
        if (!tensor.is_cpu() || !tensor.is_contiguous()) {
          fail("thread ranks exchange only contiguous tensors on the CPU");
        }
      }
    }
    auto meeting = switchboard_->post(lane, seats, seat, std::move(offer));
    return c10::make_intrusive<ThreadWork>(switchboard_, std::move(meeting), timeout_);
  }

  std::shared_ptr<Switchboard> switchboard_;
  int group_;
  Seconds timeout_;
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> thread_backend(std::shared_ptr<Switchboard> switchboard,
                                                 int group, int rank, int size, Seconds timeout) {
  return c10::make_intrusive<ThreadBackend>(std::move(switchboard), group, rank, size, timeout);
}

}  // namespace rankwise
