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
struct Envelope {
  Pass pass;
  int part;
  int microbatch;

  auto operator<=>(const Envelope&) const = default;
};

/// Tensors on their way from or to a neighbouring stage.
struct Shipment {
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
  Shipment send(const Envelope& envelope, const Tensors& tensors, bool describe) const;
  Shipment receive(const Envelope& envelope, std::optional<Descriptions> known) const;
  /// Waits for what `receive` started.
  Tensors take(Shipment shipment) const;

 private:
  int tag_of(const Envelope& envelope) const;
  int sender_of(const Envelope& envelope) const;
  Descriptions receive_descriptions(const Envelope& envelope) const;

  Rank& rank_;
  const Group& stages_;
  /// The ranks that each carry a share of a tensor that all of them hold.
  Axis carriers_;
};

}  // namespace rankwise
