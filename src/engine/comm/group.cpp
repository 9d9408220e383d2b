#include "rankwise/group.h"

#include <ATen/ATen.h>

#include <numeric>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <utility>

#include "common/base/fail.h"
#include "engine/comm/peer_error.h"
#include "engine/comm/processes/gloo_backend.h"
#include "engine/comm/reduce_op.h"
#include "engine/comm/tracing/tensor_metas.h"
#include "engine/comm/tracing/traced_work.h"

namespace rankwise {
namespace {

using collective_log::Direction;
using collective_log::GroupInfo;
using Tensors = std::vector<at::Tensor>;
using Rows = std::vector<int64_t>;

/// `tensor` as transports need it: outside autograd, and contiguous, if need be as a copy.
at::Tensor packed(const at::Tensor& tensor) {
  return (tensor.requires_grad() ? tensor.detach() : tensor).contiguous();
}

at::Tensor with_rows(const at::Tensor& model, int64_t rows) {
  auto shape = model.sizes().vec();
  shape[0] = rows;
  return at::empty(shape, model.options());
}

int64_t total(const Rows& rows) { return std::accumulate(rows.begin(), rows.end(), int64_t{0}); }

int64_t rows_of(const at::Tensor& tensor, std::string_view op) {
  if (tensor.dim() == 0) fail("{} works along dimension 0, which a scalar lacks: reshape it", op);
  return tensor.size(0);
}

void check_share(const at::Tensor& part, const at::Tensor& whole, int64_t rows,
                 std::string_view op) {
  auto shape = whole.sizes().vec();
  shape[0] = rows;
  if (part.sizes() == shape && part.dtype() == whole.dtype()) return;
  fail("{} needs this rank's part as {} of shape {}, not as {} of shape {}", op,
       c10::toString(whole.scalar_type()), shape, c10::toString(part.scalar_type()),
       part.sizes().vec());
}

collective_log::Arguments reducing(collective_log::Arguments arguments, Reduction op) {
  arguments.reduce_op = collective_log::reduce_op_name(reduce_op_of(op).op_);
  return arguments;
}

void check_reducible(const at::Tensor& tensor) {
  constexpr std::array kReducible = {at::kDouble, at::kFloat, at::kBFloat16, at::kHalf, at::kLong,
                                     at::kInt,    at::kChar,  at::kByte,     at::kBool};
  if (std::ranges::count(kReducible, tensor.scalar_type()) == 0) {
    fail("cannot reduce a tensor of type {}: convert it to float or int",
         c10::toString(tensor.scalar_type()));
  }
}

}  // namespace

struct Pending::State {
  std::shared_ptr<const GroupInfo> group;
  std::string op;
  Site site;
  c10::intrusive_ptr<c10d::Backend> backend;
  c10::intrusive_ptr<c10d::Work> work;
  /// The caller's strided tensor, and the contiguous one that stands in for it.
  at::Tensor destination;
  at::Tensor staged;

  /// Runs a step of the transport, whose errors name no call.
  template <typename Step>
  void attempt(Step step) const {
    try {
      step();
    } catch (const std::exception& error) {
      const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
      throw PeerError(fmt::format("{} on group {} at {}:{} failed: {}", op, group->name,
                                  site.file_name(), site.line(),
                                  from_torch ? from_torch->msg() : error.what()));
    }
  }
};

void Pending::wait() {
  if (!state_ || !state_->work) return;
  const auto work = std::move(state_->work);
  state_->attempt([&] { work->wait(); });
  if (state_->destination.defined()) state_->destination.detach().copy_(state_->staged);
  state_.reset();
}

struct Group::State {
  c10::intrusive_ptr<c10d::Backend> backend;
  std::shared_ptr<const GroupInfo> info;
  bool on_device;

  int size() const { return static_cast<int>(info->members.size()); }

  Call rooted(collective_log::Arguments arguments, int root) const {
    arguments.root = info->members[root];
    return {.arguments = std::move(arguments)};
  }

  Call message(Direction direction, const at::Tensor& tensor, int peer, int tag, bool async) const {
    check_peer(peer, tag);
    return {
        .arguments = arguments_of(direction == Direction::Send ? "send" : "recv", metas_of(tensor)),
        .direction = direction,
        .peer = info->members[peer],
        .tag = tag,
        .async = async};
  }

  template <typename Post>
  Pending start(Call call, Site site, Post post) const {
    call.rank = info->members[backend->getRank()];
    call.group = info.get();
    call.frames = fmt::format("{}:{}\n", site.file_name(), site.line());
    const TracedCall traced_call = announce(call);
    Pending pending;
    pending.state_ =
        std::make_shared<Pending::State>(Pending::State{info, call.arguments.op, site, backend});
    try {
      pending.state_->attempt(
          [&] { pending.state_->work = traced_work(post(), traced_call, on_device); });
    } catch (...) {
      traced_call.mark(Status::Failed);
      throw;
    }
    return pending;
  }

  /// For calls that overwrite `tensor`, which `post` gets as a list of one.
  template <typename Post>
  Pending start_in_place(Call call, Site site, const at::Tensor& tensor, Post post) const {
    Tensors staged = {packed(tensor)};
    Pending pending = start(std::move(call), site, [&] { return post(staged); });
    if (!tensor.is_contiguous()) {
      pending.state_->destination = tensor;
      pending.state_->staged = staged[0];
    }
    return pending;
  }

  Pending all_reduce(const at::Tensor& tensor, Reduction op, bool async, Site site) const {
    check_reducible(tensor);
    if (size() == 1) return {};
    Call call{.arguments = reducing(arguments_of("all_reduce", metas_of(tensor)), op),
              .async = async};
    return start_in_place(std::move(call), site, tensor, [&](Tensors& staged) {
      return backend->allreduce(staged, {.reduceOp = reduce_op_of(op)});
    });
  }

  Pending all_gather(const at::Tensor& whole, const at::Tensor& tensor, const Rows& shares,
                     bool async, Site site) const {
    Tensors inputs = {packed(tensor)};
    const Call call{
        .arguments = arguments_by_rank("all_gather", metas_of(whole.split_with_sizes(shares))),
        .async = async};
    return start_in_place(call, site, whole, [&](Tensors& staged) {
      std::vector<Tensors> outputs = {staged[0].split_with_sizes(shares)};
      return backend->allgather(outputs, inputs);
    });
  }

  Pending reduce_scatter(const at::Tensor& own, const at::Tensor& tensor, const Rows& shares,
                         bool async, Site site) const {
    std::vector<Tensors> inputs = {packed(tensor).split_with_sizes(shares)};
    const Call call{.arguments = reducing(arguments_by_rank("reduce_scatter", metas_of(inputs[0])),
                                          Reduction::Sum),
                    .async = async};
    return start_in_place(call, site, own,
                          [&](Tensors& staged) { return backend->reduce_scatter(staged, inputs); });
  }

  Pending send(const at::Tensor& tensor, int peer, int tag, bool async, Site site) const {
    Tensors staged = {packed(tensor)};
    return start(message(Direction::Send, tensor, peer, tag, async), site,
                 [&] { return backend->send(staged, peer, tag); });
  }

  Pending recv(const at::Tensor& tensor, int peer, int tag, bool async, Site site) const {
    return start_in_place(message(Direction::Receive, tensor, peer, tag, async), site, tensor,
                          [&](Tensors& staged) { return backend->recv(staged, peer, tag); });
  }

  void check_rank(int rank, std::string_view role) const {
    if (rank < 0 || rank >= size()) {
      fail("{} {} is not in group {}: give a local rank from 0 to {}", role, rank, info->name,
           size() - 1);
    }
  }

  void check_peer(int peer, int tag) const {
    check_rank(peer, "peer");
    if (!backend || peer == backend->getRank()) {
      fail("local rank {} of group {} cannot exchange a message with itself", peer, info->name);
    }
    if (tag < 0 || tag > kLastTag) fail("tag {} is not between 0 and {}", tag, kLastTag);
  }

  void check_rows(const Rows& rows, std::string_view op) const {
    if (std::ssize(rows) != size() || std::ranges::min(rows) < 0) {
      fail("{} on group {} needs a row count of 0 or more for each of {} ranks, not [{}]", op,
           info->name, size(), fmt::join(rows, ", "));
    }
  }

  /// How the rows of `tensor` are dealt to the ranks: as `given`, or equally.
  Rows deal(const at::Tensor& tensor, const Rows& given, std::string_view op) const {
    const int64_t length = rows_of(tensor, op);
    const Rows rows = given.empty() ? Rows(size(), length / size()) : given;
    check_rows(rows, op);
    if (total(rows) != length) {
      fail("{} on group {} cannot deal {} rows as [{}]: list shares that add up", op, info->name,
           length, fmt::join(rows, ", "));
    }
    return rows;
  }
};

Group::Group() : Group({}, "self", {0}) {}

Group::Group(c10::intrusive_ptr<c10d::Backend> backend, std::string name,
             std::vector<int> members) {
  const int ranks = backend ? backend->getSize() : 1;
  if (std::ssize(members) != ranks) {
    fail("group {} lists {} members, but its backend has {}", name, members.size(), ranks);
  }
  const bool on_device = backend && backend->getBoundDeviceId().has_value();
  auto info = std::make_shared<GroupInfo>(GroupInfo{std::move(name), std::move(members)});
  state_ = std::make_shared<State>(State{std::move(backend), std::move(info), on_device});
}

int Group::rank() const { return state_->backend ? state_->backend->getRank() : 0; }
int Group::size() const { return state_->size(); }
const std::string& Group::name() const { return state_->info->name; }
const std::vector<int>& Group::members() const { return state_->info->members; }

void Group::barrier(Site site) const {
  if (size() == 1) return;
  state_
      ->start({.arguments = collective_log::arguments_of("barrier")}, site,
              [&] { return state_->backend->barrier(); })
      .wait();
}

void Group::all_reduce(const at::Tensor& tensor, Reduction op, Site site) const {
  state_->all_reduce(tensor, op, false, site).wait();
}

Pending Group::start_all_reduce(const at::Tensor& tensor, Reduction op, Site site) const {
  return state_->all_reduce(tensor, op, true, site);
}

void Group::reduce(const at::Tensor& tensor, int root, Reduction op, Site site) const {
  check_reducible(tensor);
  state_->check_rank(root, "root");
  if (size() == 1) return;
  const auto post = [&](Tensors& staged) {
    return state_->backend->reduce(staged, {.reduceOp = reduce_op_of(op), .rootRank = root});
  };
  const Call call = state_->rooted(reducing(arguments_of("reduce", metas_of(tensor)), op), root);
  state_->start_in_place(call, site, tensor, post).wait();
}

void Group::broadcast(const at::Tensor& tensor, int root, Site site) const {
  state_->check_rank(root, "root");
  if (size() == 1) return;
  const auto post = [&](Tensors& staged) {
    return state_->backend->broadcast(staged, {.rootRank = root});
  };
  const Call call = state_->rooted(arguments_of("broadcast", metas_of(tensor)), root);
  state_->start_in_place(call, site, rank() == root ? packed(tensor) : tensor, post).wait();
}

at::Tensor Group::all_gather(const at::Tensor& tensor, const Rows& rows, Site site) const {
  const int64_t mine = rows_of(tensor, "all_gather");
  const Rows shares = rows.empty() ? Rows(size(), mine) : rows;
  state_->check_rows(shares, "all_gather");
  if (shares[rank()] != mine) {
    fail("all_gather on group {} was told that local rank {} has {} rows, but it has {}", name(),
         rank(), shares[rank()], mine);
  }
  if (size() == 1) return tensor;
  auto whole = with_rows(tensor, total(shares));
  state_->all_gather(whole, tensor, shares, false, site).wait();
  return whole;
}

Pending Group::start_all_gather(const at::Tensor& whole, const at::Tensor& tensor, const Rows& rows,
                                Site site) const {
  const Rows shares = state_->deal(whole, rows, "all_gather");
  check_share(tensor, whole, shares[rank()], "all_gather");
  if (size() > 1) return state_->all_gather(whole, tensor, shares, true, site);
  whole.detach().copy_(tensor.detach());
  return {};
}

at::Tensor Group::reduce_scatter(const at::Tensor& tensor, const Rows& rows, Site site) const {
  check_reducible(tensor);
  const Rows shares = state_->deal(tensor, rows, "reduce_scatter");
  if (size() == 1) return tensor;
  auto own = with_rows(tensor, shares[rank()]);
  state_->reduce_scatter(own, tensor, shares, false, site).wait();
  return own;
}

Pending Group::start_reduce_scatter(const at::Tensor& own, const at::Tensor& tensor,
                                    const Rows& rows, Site site) const {
  check_reducible(tensor);
  const Rows shares = state_->deal(tensor, rows, "reduce_scatter");
  check_share(own, tensor, shares[rank()], "reduce_scatter");
  if (size() > 1) return state_->reduce_scatter(own, tensor, shares, true, site);
  own.detach().copy_(tensor.detach());
  return {};
}

at::Tensor Group::all_to_all(const at::Tensor& tensor, const Rows& send_rows,
                             const Rows& receive_rows, Site site) const {
  const Rows sent = state_->deal(tensor, send_rows, "all_to_all");
  const Rows received = receive_rows.empty() ? Rows(size(), sent[rank()]) : receive_rows;
  state_->check_rows(received, "all_to_all");
  if (sent[rank()] != received[rank()]) {
    fail("all_to_all on group {} sends {} rows to this rank itself, but expects {}", name(),
         sent[rank()], received[rank()]);
  }
  if (size() == 1) return tensor;
  auto joined = with_rows(tensor, total(received));
  Tensors inputs = packed(tensor).split_with_sizes(sent);
  Tensors outputs = joined.split_with_sizes(received);
  Call call{.arguments = exchange_arguments(metas_of(inputs), metas_of(outputs))};
  if (tensor.dim() > 1) call.arguments.shapes = {tensor.sizes().slice(1).vec()};
  state_->start(call, site, [&] { return state_->backend->alltoall(outputs, inputs); }).wait();
  return joined;
}

Tensors Group::gather(const at::Tensor& tensor, int root, Site site) const {
  state_->check_rank(root, "root");
  if (size() == 1) return {tensor};
  Tensors inputs(size(), at::empty({0}, tensor.options()));
  Tensors outputs = inputs;
  inputs[root] = packed(tensor);
  if (rank() == root) {
    for (auto& output : outputs) output = at::empty(tensor.sizes(), tensor.options());
  }
  const Call call = state_->rooted(arguments_of("gather", metas_of(tensor)), root);
  state_->start(call, site, [&] { return state_->backend->alltoall(outputs, inputs); }).wait();
  return rank() == root ? outputs : Tensors();
}

void Group::scatter(const at::Tensor& tensor, const Tensors& parts, int root, Site site) const {
  state_->check_rank(root, "root");
  Tensors inputs(size(), at::empty({0}, tensor.options()));
  Tensors outputs = inputs;
  if (rank() == root) {
    if (std::ssize(parts) != size() || parts[root].sizes() != tensor.sizes() ||
        parts[root].dtype() != tensor.dtype()) {
      fail("scatter on group {} needs {} parts, each shaped and typed as its receiver's tensor",
           name(), size());
    }
    std::ranges::transform(parts, inputs.begin(), packed);
  }
  if (size() == 1) {
    tensor.detach().copy_(inputs[0]);
    return;
  }
  const auto post = [&](Tensors& staged) {
    outputs[root] = staged[0];
    return state_->backend->alltoall(outputs, inputs);
  };
  state_
      ->start_in_place(state_->rooted(arguments_of("scatter", metas_of(tensor)), root), site,
                       tensor, post)
      .wait();
}

void Group::send(const at::Tensor& tensor, int peer, int tag, Site site) const {
  state_->send(tensor, peer, tag, false, site).wait();
}

void Group::recv(const at::Tensor& tensor, int peer, int tag, Site site) const {
  state_->recv(tensor, peer, tag, false, site).wait();
}

Pending Group::start_send(const at::Tensor& tensor, int peer, int tag, Site site) const {
  return state_->send(tensor, peer, tag, true, site);
}

Pending Group::start_recv(const at::Tensor& tensor, int peer, int tag, Site site) const {
  return state_->recv(tensor, peer, tag, true, site);
}

}  // namespace rankwise
