#include "engine/parallel/collect.h"

#include <ATen/ATen.h>

#include <nlohmann/json.hpp>
#include <unordered_map>

#include "common/base/fail.h"
#include "common/base/text.h"
#include "engine/parallel/rank.h"
#include "engine/parallel/shard_ops.h"
#include "engine/tensors/tensor_view.h"

namespace rankwise {

namespace {

/// Small tensors travel together until they have this many elements.
constexpr int64_t kWindowElements = 1 << 20;

/// A box of one wanted tensor.
struct PackedShard {
  int64_t index;
  int64_t term;
  Shape origin;
  at::Tensor values;
};

int64_t words_for(const at::Tensor& values) {
  return static_cast<int64_t>(values.nbytes() + 7) / 8;
}

at::Tensor values_at(const at::Tensor& words, int64_t offset, at::ScalarType type,
                     const Shape& shape) {
  return words.slice(0, offset).view(type).narrow(0, 0, element_count(shape)).view(shape);
}

/// Each shard becomes the words: index, term, dtype, origin..., shape..., values...
at::Tensor pack(const std::vector<PackedShard>& packed_shards) {
  int64_t length = 0;
  for (const PackedShard& packed : packed_shards) {
    length += 3 + 2 * packed.values.dim() + words_for(packed.values);
  }
  auto words = at::empty({length}, at::kLong);
  auto* const first = words.data_ptr<int64_t>();
  auto* next = first;
  for (const auto& [index, term, origin, values] : packed_shards) {
    *next++ = index;
    *next++ = term;
    *next++ = static_cast<int64_t>(values.scalar_type());
    next = std::ranges::copy(origin, next).out;
    next = std::ranges::copy(values.sizes(), next).out;
    values_at(words, next - first, values.scalar_type(), values.sizes().vec()).copy_(values);
    next += words_for(values);
  }
  return words;
}

std::vector<PackedShard> unpack(const at::Tensor& words, const std::vector<TensorRequest>& wanted) {
  std::vector<PackedShard> packed_shards;
  const auto* const first = words.data_ptr<int64_t>();
  for (const auto* next = first; next < first + words.numel();) {
    const size_t dims = wanted.at(next[0]).shape.size();
    const auto* const origin = next + 3;
    const auto* const shape = origin + dims;
    const auto values = values_at(words, shape + dims - first, static_cast<at::ScalarType>(next[2]),
                                  Shape(shape, shape + dims));
    packed_shards.push_back({next[0], next[1], Shape(origin, shape), values});
    next = shape + dims + words_for(values);
  }
  return packed_shards;
}

void add_parcels(std::vector<PackedShard>& packed_shards, const LocalTensor& local, int64_t index,
                 const Shape& whole) {
  const Shard shard = local.placement.shard(whole, local.position);
  if (local.values.sizes() != at::IntArrayRef(shard.local_shape())) {
    fail("{} has shape {} here, but this rank's part of the whole {} is {}", printable(local.name),
         local.values.sizes().vec(), whole, shard.local_shape());
  }
  for (const Box& box : shard.boxes()) {
    packed_shards.push_back({index, shard.term, box.origin,
                             box_of(local.values.detach(), box.local_origin, box.shape)});
  }
}

/// On rank 0, every rank's shards. The gather comes first, so that no rank runs far ahead.
std::vector<std::vector<PackedShard>> deliver(const Group& everyone, c10::Device device,
                                              std::vector<PackedShard> mine,
                                              const std::vector<TensorRequest>& wanted) {
  const auto words = pack(everyone.rank() == 0 ? std::vector<PackedShard>{} : mine).to(device);
  const auto lengths = everyone.gather(at::full({1}, words.numel(), words.options()), 0);
  if (everyone.rank() != 0) {
    if (words.numel() > 0) everyone.send(words, 0);
    return {};
  }
  std::vector<std::vector<PackedShard>> by_rank{std::move(mine)};
  for (int rank = 1; rank < everyone.size(); ++rank) {
    const auto theirs = at::empty({lengths[rank].item<int64_t>()}, words.options());
    if (theirs.numel() > 0) everyone.recv(theirs, rank);
    by_rank.push_back(unpack(theirs.cpu(), wanted));
  }
  return by_rank;
}

}  // namespace

void collect(const Group& everyone, c10::Device device, const std::vector<LocalTensor>& locals,
             const std::vector<TensorRequest>& wanted,
             const std::function<void(size_t, const ShardedTensor&)>& visit) {
  const at::NoGradGuard no_grad;
  std::string encoded;
  nlohmann::json::to_msgpack(wanted, encoded);
  const auto agenda = nlohmann::json::from_msgpack(broadcast_text(everyone, encoded, device))
                          .get<std::vector<TensorRequest>>();
  std::unordered_map<std::string, std::vector<const LocalTensor*>> held;
  for (const LocalTensor& local : locals) held[local.name].push_back(&local);

  for (int64_t begin = 0, end = 0; begin < std::ssize(agenda); begin = end) {
    std::vector<PackedShard> mine;
    std::vector<ShardedTensor> tensors;
    for (int64_t elements = 0; end < std::ssize(agenda) && elements < kWindowElements; ++end) {
      const auto& [name, shape] = agenda[end];
      for (const LocalTensor* local : held[name]) add_parcels(mine, *local, end, shape);
      tensors.push_back({.shape = shape});
      elements += element_count(shape);
    }
    const auto by_rank = deliver(everyone, device, std::move(mine), agenda);
    if (everyone.rank() != 0) continue;
    for (int rank = 0; rank < everyone.size(); ++rank) {
      for (const auto& [index, term, origin, values] : by_rank[rank]) {
        ShardedTensor& tensor = tensors[index - begin];
        tensor.dtype = dtype_of(values.scalar_type());
        tensor.pieces.push_back({rank, origin, view_of(values), static_cast<int>(term)});
      }
    }
    for (int64_t index = begin; index < end; ++index) visit(index, tensors[index - begin]);
  }
}

void read_shard(const std::string& name, const ShardedTensor& tensor, const Shard& shard,
                const at::Tensor& local) {
  if (tensor.shape != shard.whole) {
    fail("{} has shape {} there, and {} in this model. Use the model that it was saved from.",
         printable(name), tensor.shape, shard.whole);
  }
  const at::NoGradGuard no_grad;
  tensor.read(name, shard, [&](const Shape& origin, const TensorView& values) {
    box_of(local, origin, values.shape).copy_(tensor_of(values));
  });
}

}  // namespace rankwise
