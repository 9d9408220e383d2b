#include "engine/parallel/boundary.h"

#include <ATen/ATen.h>

#include "common/base/fail.h"
#include "common/base/shape.h"
#include "common/sharding/shares.h"

namespace rankwise {
namespace {

/// The envelope's tag, the count, and for each tensor its dtype, requires_grad, rank and sizes.
constexpr int64_t kHeaderWords = 256;

at::Tensor header_of(int tag, const Descriptions& descriptions) {
  Shape words{tag, std::ssize(descriptions)};
  for (const auto& [shape, dtype, requires_grad] : descriptions) {
    words.insert(words.end(), {static_cast<int64_t>(dtype), requires_grad, std::ssize(shape)});
    words.insert(words.end(), shape.begin(), shape.end());
  }
  if (words.size() > kHeaderWords) {
    fail(
        "the {} tensors between two stages take {} words to describe, and the limit is {}. Stack "
        "some of them.",
        descriptions.size(), words.size(), kHeaderWords);
  }
  words.resize(kHeaderWords);
  return at::tensor(words);
}

}  // namespace

Descriptions describe_all(const Tensors& tensors) {
  Descriptions descriptions;
  for (const at::Tensor& tensor : tensors) {
    descriptions.push_back({tensor.sizes().vec(), tensor.scalar_type(), tensor.requires_grad()});
  }
  return descriptions;
}

void Shipment::wait() {
  for (Pending& message : pending) message.wait();
}

Boundary::Boundary(Rank& rank) : rank_(rank), stages_(rank.group(rank.mesh().pipeline)) {
  if (rank.mesh().layout.scatter && rank.mesh().stream_is_replicated()) {
    carriers_ = rank.mesh().tensor;
  }
}

int Boundary::tag_of(const Envelope& envelope) const {
  const int microbatches = rank_.mesh().layout.microbatch_count();
  return (envelope.part * microbatches + envelope.microbatch) * 2 + static_cast<int>(envelope.pass);
}

int Boundary::sender_of(const Envelope& envelope) const {
  return (envelope.part + (envelope.pass == Pass::Forward ? -1 : 1)) % stages_.size();
}

Shipment Boundary::send(const Envelope& envelope, const Tensors& tensors, bool describe) const {
  Shipment shipment{.descriptions = describe_all(tensors)};
  if (stages_.size() == 1) {
    for (const at::Tensor& tensor : tensors) shipment.buffers.push_back(tensor.detach());
    return shipment;
  }
  const int tag = tag_of(envelope);
  if (describe) {
    shipment.buffers.push_back(header_of(tag, shipment.descriptions).to(rank_.device()));
  }
  for (const at::Tensor& tensor : tensors) {
    const Range mine = share(tensor.numel(), carriers_.size, carriers_.coordinate(rank_.index()));
    shipment.buffers.push_back(tensor.detach().reshape(-1).narrow(0, mine.begin, mine.size()));
  }
  for (const at::Tensor& buffer : shipment.buffers) {
    if (buffer.numel() == 0) continue;
    shipment.pending.push_back(stages_.start_send(buffer, envelope.part % stages_.size(), tag));
  }
  return shipment;
}

Descriptions Boundary::receive_descriptions(const Envelope& envelope) const {
  auto header = at::empty({kHeaderWords}, at::dtype(at::kLong).device(rank_.device()));
  stages_.recv(header, sender_of(envelope), tag_of(envelope));
  header = header.cpu();
  const auto* next = header.const_data_ptr<int64_t>();
  if (next[0] != tag_of(envelope)) {
    fail("stage {} sent message {} where microbatch {} of part {}, message {}, was due",
         sender_of(envelope), next[0], envelope.microbatch, envelope.part, tag_of(envelope));
  }
  Descriptions descriptions(next[1]);
  next += 2;
  for (Description& description : descriptions) {
    description = {Shape(next + 3, next + 3 + next[2]), static_cast<at::ScalarType>(next[0]),
                   next[1] != 0};
    next += 3 + next[2];
  }
  return descriptions;
}

Shipment Boundary::receive(const Envelope& envelope, std::optional<Descriptions> known) const {
  Shipment shipment{.descriptions = known ? std::move(*known) : receive_descriptions(envelope)};
  for (const Description& description : shipment.descriptions) {
    const Range mine = share(element_count(description.shape), carriers_.size,
                             carriers_.coordinate(rank_.index()));
    const auto& buffer = shipment.buffers.emplace_back(
        at::empty({mine.size()}, at::dtype(description.dtype).device(rank_.device())));
    if (buffer.numel() == 0) continue;
    shipment.pending.push_back(stages_.start_recv(buffer, sender_of(envelope), tag_of(envelope)));
  }
  return shipment;
}

Tensors Boundary::take(Shipment shipment) const {
  shipment.wait();
  Tensors tensors;
  for (size_t i = 0; i < shipment.buffers.size(); ++i) {
    const Description& description = shipment.descriptions[i];
    at::Tensor whole = shipment.buffers[i];
    if (stages_.size() > 1 && carriers_.size > 1) {
      whole = rank_.group(carriers_).all_gather(
          whole, share_sizes(element_count(description.shape), carriers_.size));
    }
    tensors.push_back(
        whole.reshape(description.shape).variable_data().requires_grad_(description.requires_grad));
  }
  return tensors;
}

}  // namespace rankwise
