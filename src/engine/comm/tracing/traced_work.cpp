#include "engine/comm/tracing/traced_work.h"

#include <torch/version.h>

namespace rankwise {
namespace {

using c10::ivalue::Future;

/// Gloo turns down an unsupported dtype or reduce op only once the call has its number. That ends
/// the call and leaves the group whole, so a program may catch the error and go on.
void mark_end(const TracedCall& call, const std::exception_ptr& error) {
  if (!error) return call.mark(Status::Done);
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& thrown) {
    call.mark(is_argument_check(thrown) ? Status::Done : Status::Failed, thrown.what());
  } catch (...) {
    call.mark(Status::Failed);
  }
}

class TracedWork : public c10d::Work {
 public:
  TracedWork(c10::intrusive_ptr<Work> work, TracedCall traced_call, bool on_device,
             bool from_any_rank)
      : Work(-1, work->retrieveOpType()),
        work_(std::move(work)),
        traced_call_(std::move(traced_call)),
        on_device_(on_device),
        from_any_rank_(from_any_rank) {}

  bool wait(std::chrono::milliseconds timeout) override {
    traced_call_.mark(Status::Waiting);
    try {
      const bool completed = work_->wait(timeout);
      if (completed && from_any_rank_) traced_call_.set_source(work_->sourceRank());
      // On a device a wait only orders streams, so it proves nothing.
      traced_call_.mark(on_device_ ? Status::Promised : completed ? Status::Done : Status::Started);
      return completed;
    } catch (const std::exception& thrown) {
      if (const auto error = work_->exception())
        mark_end(traced_call_, error);
      else
        traced_call_.mark(Status::Failed, thrown.what());  // only this wait timed out
      throw;
    }
  }

  c10::intrusive_ptr<Future> getFuture() override {
    auto future = work_->getFuture();
    traced_call_.mark(Status::Promised);
    if (on_device_) return future;
    future->addCallback(
        [traced_call = traced_call_](Future& done) { mark_end(traced_call, done.exception_ptr()); },
        /*uses_future=*/false);
    return future;
  }

  /// A rank that polls is waiting too, though it may do other things between polls.
  bool isCompleted() override {
    const bool completed = work_->isCompleted();
    traced_call_.mark(Status::Promised);
    if (completed) mark_end(traced_call_, work_->exception());
    return completed;
  }

  bool isSuccess() const override { return work_->isSuccess(); }
  std::exception_ptr exception() const override { return work_->exception(); }
  int sourceRank() const override { return work_->sourceRank(); }
  std::vector<at::Tensor> result() override { return work_->result(); }
  void synchronize() override { work_->synchronize(); }
  void blockCurrentStream() override { work_->blockCurrentStream(); }
  void abort() override { work_->abort(); }
  c10::intrusive_ptr<Future> getFutureResult() override { return work_->getFutureResult(); }
  float getDuration() const override { return work_->getDuration(); }
  uint64_t getSequencenumber() const override { return work_->getSequencenumber(); }
#if TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= 214
  std::chrono::milliseconds getTimeout() const override { return work_->getTimeout(); }
#endif
#if TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= 216
  bool hasFutureResult() const override { return work_->hasFutureResult(); }
#endif

 private:
  c10::intrusive_ptr<Work> work_;
  TracedCall traced_call_;
  bool on_device_;
  bool from_any_rank_;
};

}  // namespace

bool is_argument_check(const std::exception& error) {
  return (dynamic_cast<const c10::Error*>(&error) != nullptr &&
          dynamic_cast<const c10::DistError*>(&error) == nullptr) ||
         dynamic_cast<const std::logic_error*>(&error) != nullptr;
}

c10::intrusive_ptr<c10d::Work> traced_work(c10::intrusive_ptr<c10d::Work> work,
                                           TracedCall traced_call, bool on_device,
                                           bool from_any_rank) {
  if (!work) traced_call.mark(on_device ? Status::Promised : Status::Done);
  if (!work || traced_call.empty()) return work;
  return c10::make_intrusive<TracedWork>(std::move(work), std::move(traced_call), on_device,
                                         from_any_rank);
}

}  // namespace rankwise
