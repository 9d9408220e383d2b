#pragma once

#include <optional>
#include <vector>

#include "engine/layout/schedule.h"
#include "engine/parallel/rank.h"
#include "rankwise/model.h"

namespace rankwise {

/// What a receiver must know of a tensor before it arrives.
struct Description {
  Shape shape;
  at::ScalarType dtype = at::kFloat;
  bool requires_grad = false;

  bool operator==(const Description&) const = default;
};
using Descriptions = std::vector<Description>;

Descriptions describe_all(const Tensors& tensors);

/// Which message this is: what `pass` of `microbatch` takes into `part` of the model.
struct MessageKey {
  Pass pass;
  int part;
  int microbatch;

  auto operator<=>(const MessageKey&) const = default;
};

/// Tensors on their way from or to a neighbouring stage.
struct PendingTransfer {
  Tensors buffers;
  Descriptions descriptions;
  std::vector<Pending> pending;

  void wait();
};

/// Carries activations and gradients between this stage and its neighbours.
class Boundary {
 public:
  explicit Boundary(Rank& rank);

  /// With `describe`, the tensors' descriptions go first.
  PendingTransfer send(const MessageKey& key, const Tensors& tensors, bool describe) const;
  PendingTransfer receive(const MessageKey& key, std::optional<Descriptions> known) const;
  /// Waits for what `receive` started.
  Tensors take(PendingTransfer transfer) const;

 private:
  int tag_of(const MessageKey& key) const;
  int sender_of(const MessageKey& key) const;
  Descriptions receive_descriptions(const MessageKey& key) const;

  Rank& rank_;
  const Group& stages_;
  /// The ranks that each carry a share of a tensor that all of them hold.
  Axis carriers_;
};

}  // namespace rankwise
