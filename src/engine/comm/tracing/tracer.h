#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "checker/trace/writer.h"

namespace rankwise {

using collective_log::Call;
using collective_log::Status;

/// A call's entries in the logs that hold it. Any thread may update them.
class TracedCall {
 public:
  void enter(const std::shared_ptr<collective_log::Writer>& log, const Call& call);
  void mark(Status status) const;
  void set_source(int local_rank) const;
  bool empty() const { return entries_.empty(); }

 private:
  std::vector<std::pair<std::shared_ptr<collective_log::Writer>, collective_log::Writer::Position>>
      entries_;
};

using Listener = std::function<void(const Call&, TracedCall&)>;

/// Tells every listener of the calling rank, before the call starts.
TracedCall announce(const Call& call);

/// Gives the calling thread listeners of its own, in place of the process's: it is a rank.
void listen_by_thread();
bool listens_by_thread();

/// While it lives, `listener` hears the calls of the rank that made it.
class Subscription {
 public:
  explicit Subscription(Listener listener);
  ~Subscription();
  Subscription(const Subscription&) = delete;
  Subscription& operator=(const Subscription&) = delete;

  struct Listeners;

 private:
  std::shared_ptr<Listeners> listeners_;
  std::shared_ptr<const Listener> listener_;
};

/// The arguments of `op` with the type and shapes of `tensors`.
collective_log::Arguments arguments_of(std::string op, at::TensorList tensors = {});
/// The same, for a list with a tensor for each rank.
collective_log::Arguments arguments_by_rank(std::string op, at::TensorList tensors);
/// The arguments of an all-to-all.
collective_log::Arguments exchange_arguments(at::TensorList inputs, at::TensorList outputs);

}  // namespace rankwise
