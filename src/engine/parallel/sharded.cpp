#include "rankwise/sharded.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "common/base/fail.h"
#include "common/base/shape.h"
#include "common/sharding/shares.h"
#include "engine/kernels/differentiable.h"
#include "engine/parallel/shard_ops.h"

namespace rankwise {
namespace {

std::vector<Axis> axes_of(const Placement& placement) {
  std::vector<Axis> axes = placement.partial;
  for (const Split& split : placement.splits) axes.push_back(split.axis);
  return axes;
}

void check_fits(const Placement& placement, const Group& group) {
  auto axes = axes_of(placement);
  std::erase_if(axes, [](Axis axis) { return axis.size == 1; });
  std::ranges::sort(axes, {}, &Axis::stride);
  int covered = 1;
  for (const Axis axis : axes) {
    if (axis.size < 1 || axis.stride < 1 || axis.stride % covered != 0 ||
        group.size() % (axis.size * axis.stride) != 0) {
      fail(
          "an axis of {} ranks, {} apart, does not fit in a group of {} beside the placement's "
          "other axes. Their sizes must multiply to a divisor of the group's.",
          axis.size, axis.stride, group.size());
    }
    covered = axis.size * axis.stride;
  }
}

/// Of the replicas of each source shard, a rank reads from the one that stands where it does.
bool supplies(int source, int target, const Placement& from) {
  const auto replica_of = [axes = axes_of(from)](int rank) {
    int replica = rank;
    for (const Axis axis : axes) replica -= axis.coordinate(rank) * axis.stride;
    return replica;
  };
  return replica_of(source) == replica_of(target);
}

/// The views of `local`, which holds `own`, on what `from` and `to` have in common.
Tensors overlaps(const Shard& from, const Shard& to, const Shard& own, const at::Tensor& local) {
  Tensors views;
  if (to.term > 0) return views;  // a sum is handed to its first term
  for (const Box& a : from.boxes()) {
    for (const Box& b : to.boxes()) {
      const Box& mine = &own == &from ? a : b;
      Shape origin = mine.local_origin;
      Shape extent = origin;
      for (size_t d = 0; d < origin.size(); ++d) {
        const int64_t begin = std::max(a.origin[d], b.origin[d]);
        const int64_t end = std::min(a.origin[d] + a.shape[d], b.origin[d] + b.shape[d]);
        origin[d] += begin - mine.origin[d];
        extent[d] = std::max<int64_t>(end - begin, 0);
      }
      if (element_count(extent) > 0) views.push_back(box_of(local, origin, extent));
    }
  }
  return views;
}

/// Any placement to any other, in one all-to-all.
at::Tensor moved(const at::Tensor& local, const Shape& whole, const Placement& from,
                 const Placement& to, const Group& group) {
  if (from == to) return local;
  const int me = group.rank();
  const Shard have = from.shard(whole, me);
  const Shard want = to.shard(whole, me);
  auto result = local.new_zeros(want.local_shape());
  Tensors outgoing{local.new_empty({0})};
  Tensors incoming;
  Shape sent(group.size());
  Shape received(group.size());
  for (int peer = 0; peer < group.size(); ++peer) {
    if (!supplies(peer, me, from)) continue;
    for (const auto& view : overlaps(have, to.shard(whole, peer), have, local)) {
      outgoing.push_back(view.reshape(-1));
      sent[peer] += view.numel();
    }
    for (const auto& view : overlaps(from.shard(whole, peer), want, want, result)) {
      incoming.push_back(view);
      received[peer] += view.numel();
    }
  }
  const auto arrived = group.all_to_all(at::cat(outgoing), sent, received);
  int64_t offset = 0;
  for (const auto& view : incoming) {
    view.add_(arrived.narrow(0, offset, view.numel()).view(view.sizes()));
    offset += view.numel();
  }
  return result;
}

/// `tensor` under `to`. Along `fanned_out`, ranks use their replicas differently, so each gets a
/// term of the gradient. The gradient of a term is that of the whole sum.
at::Tensor local_under(const Sharded& tensor, const Placement& to,
                       const std::vector<Axis>& fanned_out = {}) {
  const auto& [local, shape, from, group] = tensor;
  check_fits(from, group);
  check_fits(to, group);
  if (const Shape expected = from.shard(shape, group.rank()).local_shape();
      local.sizes() != at::IntArrayRef(expected)) {
    fail("a local tensor has shape {}, but this rank's part of {} under its placement is {}",
         local.sizes().vec(), shape, expected);
  }
  return conjugates(
      local,
      [&](const at::Tensor& x) {
        return moved(x, tensor.shape, tensor.placement, to, tensor.group);
      },
      [whole = tensor.shape, there = Placement{to.splits, fanned_out},
       here = Placement{tensor.placement.splits}, peers = tensor.group](
          const at::Tensor& gradient) { return moved(gradient, whole, there, here, peers); });
}

/// The splits of dimension `dim` of a weight, as splits of dimension `as`.
Placement splits_of(const Sharded& weight, int dim, size_t as) {
  if (weight.shape.size() != 2 || !weight.placement.partial.empty()) {
    fail(
        "a weight must be a matrix that is split or replicated, not of shape {} or partial. "
        "Redistribute it first.",
        weight.shape);
  }
  Placement placement;
  for (Split split : weight.placement.splits) {
    if (split.dim != dim) continue;
    split.dim = static_cast<int>(as);
    placement.splits.push_back(split);
  }
  return placement;
}

/// The sum of `term` over the axes that split dimension `in` of `weight`.
Sharded summed(const at::Tensor& term, Shape shape, const Sharded& weight, int in) {
  shape.push_back(weight.shape[1 - in]);
  const Placement outputs = splits_of(weight, 1 - in, shape.size() - 1);
  const Placement terms{outputs.splits, axes_of(splits_of(weight, in, 0))};
  return redistribute({term, shape, terms, weight.group}, outputs);
}

Sharded multiply(const Sharded& input, const Sharded& weight, int in) {
  const auto outputs = axes_of(splits_of(weight, 1 - in, 0));
  if (input.shape.empty() || input.shape.back() != weight.shape[in]) {
    fail("cannot multiply {} by a weight of shape {}: the input's last dimension must be {}",
         input.shape, weight.shape, weight.shape[in]);
  }
  const auto x = local_under(input, splits_of(weight, in, input.shape.size() - 1), outputs);
  return summed(at::matmul(x, in == 0 ? weight.local : weight.local.t()),
                {input.shape.begin(), input.shape.end() - 1}, weight, in);
}

/// `bias` as it is added to `result`, whose last dimension alone is split.
at::Tensor bias_for(const Sharded& bias, const Sharded& result) {
  Placement placement = result.placement;
  if (bias.shape.empty() || bias.shape.back() == 1) {
    return local_under(bias, {}, axes_of(placement));
  }
  for (Split& split : placement.splits) split.dim = static_cast<int>(bias.shape.size()) - 1;
  return local_under(bias, placement);
}

}  // namespace

Sharded distribute(const at::Tensor& whole, const Placement& placement, const Group& group) {
  return redistribute({whole, whole.sizes().vec(), {}, group}, placement);
}

Sharded redistribute(const Sharded& tensor, const Placement& placement) {
  return {local_under(tensor, placement), tensor.shape, placement, tensor.group};
}

at::Tensor gather(const Sharded& tensor) { return local_under(tensor, {}); }

Sharded linear(const Sharded& input, const Sharded& weight, const std::optional<Sharded>& bias) {
  Sharded result = multiply(input, weight, 1);
  if (bias) result.local = result.local + bias_for(*bias, result);
  return result;
}

Sharded addmm(const Sharded& bias, const Sharded& input, const Sharded& weight, double beta,
              double alpha) {
  Sharded result = multiply(input, weight, 0);
  result.local = at::add(result.local * alpha, bias_for(bias, result), beta);
  return result;
}

Sharded embedding(const at::Tensor& ids, const Sharded& weight) {
  const Shard rows = splits_of(weight, 0, 0).shard({weight.shape[0]}, weight.group.rank());
  if (ids.numel() > 0 && ((ids < 0) | (ids >= weight.shape[0])).any().item<bool>()) {
    fail("ids from {} to {} do not fit a table of {} rows", ids.min().item<int64_t>(),
         ids.max().item<int64_t>(), weight.shape[0]);
  }
  const auto flat = ids.flatten().to(at::kLong);
  auto local_ids = at::full_like(flat, -1);
  for (const Box& box : rows.boxes()) {
    const auto inside = (flat >= box.origin[0]) & (flat < box.origin[0] + box.shape[0]);
    local_ids = at::where(inside, flat - box.origin[0] + box.local_origin[0], local_ids);
  }
  const auto hits = at::nonzero(local_ids >= 0).squeeze(1);
  const auto found = weight.local.index_select(0, local_ids.index_select(0, hits));
  const auto term = found.new_zeros({flat.numel(), found.size(1)}).index_copy(0, hits, found);
  Shape local_shape = ids.sizes().vec();
  local_shape.push_back(found.size(1));
  return summed(term.view(local_shape), ids.sizes().vec(), weight, 0);
}

}  // namespace rankwise
