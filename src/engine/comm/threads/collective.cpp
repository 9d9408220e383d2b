#include "engine/comm/threads/collective.h"

#include <algorithm>

#include "checker/trace/call.h"

namespace rankwise {
namespace {

/// Bytes read and written by one slice: worth a thread's waking, yet few enough to share out.
constexpr int64_t kSliceBytes = 1 << 19;
constexpr int64_t kLeastSliceElements = 2048;

/// The transfer in which a rank's tensor at `index` of its inputs or outputs takes part.
size_t transfer_of(Operands::Kind kind, bool is_input, size_t rank, size_t index, size_t ranks) {
  switch (kind) {
    case Operands::Kind::AllGather:
      return is_input ? rank : index;
    case Operands::Kind::ReduceScatter:
      return is_input ? index : rank;
    case Operands::Kind::AllToAll:
      return is_input ? rank * ranks + index : index * ranks + rank;
    default:
      return 0;
  }
}

bool is_uniform(const Transfer& transfer) {
  const auto& model = transfer.sources.front();
  const auto fits = [&](const at::Tensor& tensor) {
    if (tensor.numel() == 0 && model.numel() == 0) return true;
    return tensor.dtype() == model.dtype() && tensor.device() == model.device() &&
           (tensor.sizes() == model.sizes() ||
            collective_log::same_shape(tensor.sizes().vec(), model.sizes().vec()));
  };
  return std::ranges::all_of(transfer.sources, fits) && std::ranges::all_of(transfer.targets, fits);
}

}  // namespace

bool Collective::record_arrival(int member, Operands operands) {
  operands_[member] = std::move(operands);
  return --missing_ == 0;
}

bool Collective::plan() {
  const Operands& first = *operands_[0];
  for (size_t rank = 0; rank < operands_.size(); ++rank) {
    Operands& operands = *operands_[rank];
    if (operands.kind != first.kind || operands.reduction != first.reduction ||
        operands.root != first.root) {
      return false;
    }
    for (const bool is_input : {true, false}) {
      auto& tensors = is_input ? operands.inputs : operands.outputs;
      for (size_t index = 0; index < tensors.size(); ++index) {
        const size_t at = transfer_of(first.kind, is_input, rank, index, operands_.size());
        if (at >= transfers_.size()) transfers_.resize(at + 1, {.reduction = first.reduction});
        auto& side = is_input ? transfers_[at].sources : transfers_[at].targets;
        side.push_back(std::move(tensors[index]));
      }
    }
  }
  if (!std::ranges::all_of(transfers_, is_uniform)) return false;

  for (size_t index = 0; index < transfers_.size(); ++index) {
    const auto& [sources, targets, reduction] = transfers_[index];
    const auto parties = static_cast<int64_t>(sources.size() + targets.size());
    const int64_t length = sources[0].numel();
    const int64_t step =
        sources[0].is_cpu()
            ? std::max(kLeastSliceElements, kSliceBytes / (parties * sources[0].element_size()))
            : length;
    for (int64_t begin = 0; begin < length; begin += step) {
      slices_.push_back({index, begin, std::min(begin + step, length)});
    }
  }
  return true;
}

bool Collective::work() {
  // A collective without data still has one turn, so that somebody finishes it.
  const size_t turns = std::max<size_t>(slices_.size(), 1);
  for (size_t turn = claimed_++; turn < turns; turn = claimed_++) {
    if (turn < slices_.size()) {
      const Slice& slice = slices_[turn];
      transfers_[slice.transfer].run(slice.begin, slice.end);
    }
    if (++finished_ == turns) {
      transfers_.clear();
      return true;
    }
  }
  return false;
}

}  // namespace rankwise
