#include "engine/comm/tracing/tracer.h"

#include <algorithm>
#include <mutex>

namespace rankwise {

struct Subscription::Listeners {
  std::mutex mutex;
  std::vector<std::shared_ptr<const Listener>> listeners;
};

namespace {

using collective_log::Arguments;
using collective_log::condensed;

thread_local std::shared_ptr<Subscription::Listeners> thread_listeners;

const std::shared_ptr<Subscription::Listeners>& rank_listeners() {
  // Never destroyed: a listener may belong to an interpreter that is gone by then.
  static const auto* of_process = new auto(std::make_shared<Subscription::Listeners>());
  return thread_listeners ? thread_listeners : *of_process;
}

std::string dtype_name(at::TensorList tensors) {
  const auto* moved = std::ranges::find_if(tensors, [](const auto& t) { return t.numel() > 0; });
  return moved == tensors.end() ? "" : std::string(c10::getDtypeNames(moved->scalar_type()).first);
}

std::vector<int64_t> element_counts(at::TensorList tensors) {
  std::vector<int64_t> counts(tensors.size());
  std::ranges::transform(tensors, counts.begin(), &at::Tensor::numel);
  return condensed(std::move(counts));
}

}  // namespace

void TracedCall::enter(const std::shared_ptr<collective_log::Writer>& log, const Call& call) {
  entries_.emplace_back(log, log->begin(call));
}

void TracedCall::mark(Status status) const {
  for (const auto& [log, position] : entries_) log->mark(position, status);
}

void TracedCall::set_source(int local_rank) const {
  for (const auto& [log, position] : entries_) log->set_source(position, local_rank);
}

TracedCall announce(const Call& call) {
  std::unique_lock lock(rank_listeners()->mutex);
  const auto listeners = rank_listeners()->listeners;
  lock.unlock();
  TracedCall traced_call;
  for (const auto& listener : listeners) (*listener)(call, traced_call);
  return traced_call;
}

void listen_by_thread() { thread_listeners = std::make_shared<Subscription::Listeners>(); }

bool listens_by_thread() { return thread_listeners != nullptr; }

Subscription::Subscription(Listener listener)
    : listeners_(rank_listeners()), listener_(std::make_shared<Listener>(std::move(listener))) {
  const std::scoped_lock lock(listeners_->mutex);
  listeners_->listeners.push_back(listener_);
}

Subscription::~Subscription() {
  const std::scoped_lock lock(listeners_->mutex);
  std::erase(listeners_->listeners, listener_);
}

Arguments arguments_of(std::string op, at::TensorList tensors) {
  Arguments arguments{.op = std::move(op), .dtype = dtype_name(tensors)};
  for (const auto& tensor : tensors) arguments.shapes.push_back(tensor.sizes().vec());
  return arguments;
}

Arguments arguments_by_rank(std::string op, at::TensorList tensors) {
  Arguments arguments = arguments_of(std::move(op), tensors);
  arguments.shapes = condensed(std::move(arguments.shapes));
  return arguments;
}

Arguments exchange_arguments(at::TensorList inputs, at::TensorList outputs) {
  const std::string sent = dtype_name(inputs);
  return {.op = "all_to_all",
          .dtype = sent.empty() ? dtype_name(outputs) : sent,
          .sent = element_counts(inputs),
          .received = element_counts(outputs)};
}

}  // namespace rankwise
