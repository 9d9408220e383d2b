#include "engine/parallel/boundary.h"

#include <ATen/ATen.h>

#include "common/base/fail.h"
#include "common/base/shape.h"
#include "common/sharding/shares.h"

namespace rankwise {
namespace {

/// The message's tag, the count, and for each tensor its dtype, requires_grad, rank and sizes.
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

void PendingTransfer::wait() {
  for (Pending& message : pending) message.wait();
}

Boundary::Boundary(Rank& rank) : rank_(rank), stages_(rank.group(rank.mesh().pipeline)) {
  if (rank.mesh().layout.scatter && rank.mesh().stream_is_replicated()) {
    carriers_ = rank.mesh().tensor;
  }
}

int Boundary::tag_of(const MessageKey& key) const {
  const int microbatches = rank_.mesh().layout.microbatch_count();
  return (key.part * microbatches + key.microbatch) * 2 + static_cast<int>(key.pass);
}

int Boundary::sender_of(const MessageKey& key) const {
  return (key.part + (key.pass == Pass::Forward ? -1 : 1)) % stages_.size();
}

PendingTransfer Boundary::send(const MessageKey& key, const Tensors& tensors, bool describe) const {
  PendingTransfer transfer{.descriptions = describe_all(tensors)};
  if (stages_.size() == 1) {
    for (const at::Tensor& tensor : tensors) transfer.buffers.push_back(tensor.detach());
    return transfer;
  }
  const int tag = tag_of(key);
  if (describe) {
    transfer.buffers.push_back(header_of(tag, transfer.descriptions).to(rank_.device()));
  }
  for (const at::Tensor& tensor : tensors) {
    const Range mine = share(tensor.numel(), carriers_.size, carriers_.coordinate(rank_.index()));
    transfer.buffers.push_back(tensor.detach().reshape(-1).narrow(0, mine.begin, mine.size()));
  }
  for (const at::Tensor& buffer : transfer.buffers) {
    if (buffer.numel() == 0) continue;
    transfer.pending.push_back(stages_.start_send(buffer, key.part % stages_.size(), tag));
  }
  return transfer;
}

Descriptions Boundary::receive_descriptions(const MessageKey& key) const {
  auto header = at::empty({kHeaderWords}, at::dtype(at::kLong).device(rank_.device()));
  stages_.recv(header, sender_of(key), tag_of(key));
  header = header.cpu();
  const auto* next = header.data_ptr<int64_t>();
  if (next[0] != tag_of(key)) {
    fail("stage {} sent message {} where microbatch {} of part {}, message {}, was due",
         sender_of(key), next[0], key.microbatch, key.part, tag_of(key));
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

PendingTransfer Boundary::receive(const MessageKey& key, std::optional<Descriptions> known) const {
  PendingTransfer transfer{.descriptions = known ? std::move(*known) : receive_descriptions(key)};
  for (const Description& description : transfer.descriptions) {
    const Range mine = share(element_count(description.shape), carriers_.size,
                             carriers_.coordinate(rank_.index()));
    const auto& buffer = transfer.buffers.emplace_back(
        at::empty({mine.size()}, at::dtype(description.dtype).device(rank_.device())));
    if (buffer.numel() == 0) continue;
    transfer.pending.push_back(stages_.start_recv(buffer, sender_of(key), tag_of(key)));
  }
  return transfer;
}

Tensors Boundary::take(PendingTransfer transfer) const {
  transfer.wait();
  Tensors tensors;
  for (size_t i = 0; i < transfer.buffers.size(); ++i) {
    const Description& description = transfer.descriptions[i];
    at::Tensor whole = transfer.buffers[i];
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
