#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/intrusive_ptr.h>

#include <cstdint>
#include <memory>
#include <source_location>
#include <string>
#include <vector>

namespace c10d {
class Backend;
}

namespace rankwise {

enum class Reduction { Sum, Max, Min };

/// The line that makes a call, for errors and traces. A wrapper may pass on its caller's.
using Site = std::source_location;

/// A collective or message in flight. Its tensors must be left alone until `wait` returns.
class Pending {
 public:
  Pending() = default;
  /// Blocks until it is done, or throws at the timeout. Waiting again does nothing.
  void wait();

 private:
  friend class Group;
  struct State;
  std::shared_ptr<State> state_;
};

/// Some ranks that communicate. A cheap value; roots and peers are local ranks. Tensors may be
/// strided or empty. In a group of one, collectives do nothing, and return their argument
/// itself, so a serial run takes the same path.
class Group {
 public:
  /// The group of one.
  Group();
  /// `members` are global ranks, in local-rank order. Of `backend`, a group calls only barrier,
  /// allreduce, reduce, broadcast, allgather, reduce_scatter, alltoall, send and recv, and `wait`
  /// on what they return. Tensors are contiguous, and those in a list may differ in length.
  Group(c10::intrusive_ptr<c10d::Backend> backend, std::string name, std::vector<int> members);

  int rank() const;
  int size() const;
  const std::string& name() const;
  const std::vector<int>& members() const;

  void barrier(Site site = Site::current()) const;
  /// In place. Every rank ends with the same bits.
  void all_reduce(const at::Tensor& tensor, Reduction op = Reduction::Sum,
                  Site site = Site::current()) const;
  [[nodiscard]] Pending start_all_reduce(const at::Tensor& tensor, Reduction op = Reduction::Sum,
                                         Site site = Site::current()) const;
  /// In place on `root`; elsewhere the tensor's values are unspecified afterwards.
  void reduce(const at::Tensor& tensor, int root, Reduction op = Reduction::Sum,
              Site site = Site::current()) const;
  void broadcast(const at::Tensor& tensor, int root, Site site = Site::current()) const;

  /// Joins the ranks' tensors along dimension 0. `rows` lists their lengths if those differ.
  at::Tensor all_gather(const at::Tensor& tensor, const std::vector<int64_t>& rows = {},
                        Site site = Site::current()) const;
  [[nodiscard]] Pending start_all_gather(const at::Tensor& whole, const at::Tensor& tensor,
                                         const std::vector<int64_t>& rows,
                                         Site site = Site::current()) const;
  /// This rank's rows of the sum. `rows` lists every rank's share if those differ.
  at::Tensor reduce_scatter(const at::Tensor& tensor, const std::vector<int64_t>& rows = {},
                            Site site = Site::current()) const;
  [[nodiscard]] Pending start_reduce_scatter(const at::Tensor& own, const at::Tensor& tensor,
                                             const std::vector<int64_t>& rows,
                                             Site site = Site::current()) const;
  /// Sends `send_rows[i]` consecutive rows to rank i and joins what arrives; equal by default.
  at::Tensor all_to_all(const at::Tensor& tensor, const std::vector<int64_t>& send_rows = {},
                        const std::vector<int64_t>& receive_rows = {},
                        Site site = Site::current()) const;
  /// Every rank's tensor, all of one shape, on `root`; nothing elsewhere.
  std::vector<at::Tensor> gather(const at::Tensor& tensor, int root,
                                 Site site = Site::current()) const;
  /// Fills `tensor` with this rank's entry of `parts`, which only `root` gives.
  void scatter(const at::Tensor& tensor, const std::vector<at::Tensor>& parts, int root,
               Site site = Site::current()) const;

  /// A send may block until the peer receives, and NCCL ignores tags: order must suffice.
  void send(const at::Tensor& tensor, int peer, int tag = 0, Site site = Site::current()) const;
  void recv(const at::Tensor& tensor, int peer, int tag = 0, Site site = Site::current()) const;
  [[nodiscard]] Pending start_send(const at::Tensor& tensor, int peer, int tag = 0,
                                   Site site = Site::current()) const;
  [[nodiscard]] Pending start_recv(const at::Tensor& tensor, int peer, int tag = 0,
                                   Site site = Site::current()) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace rankwise
