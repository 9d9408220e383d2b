"""Places what an optimizer steps beside a model's weights: masters, or ZeRO's slices, by hand."""

import itertools
from collections.abc import Iterator

import torch

from rankwise._check.held import NOWHERE, Placement, Segment
from rankwise._program.tensors import local_part


def placements(
    weights: list[torch.Tensor], loose: list[torch.Tensor], rank: int
) -> Iterator[tuple[torch.Tensor, Placement]]:
    """Each of `loose` is sought as an equal share of one of `weights`, or of them all, joined."""
    weights = [weight for weight in weights if _is_plain(weight)]
    for parameter in filter(_is_plain, loose):
        for group in (*([weight] for weight in weights), weights):
            if (share := _share_of(parameter, group, rank)) is not None:
                yield from _cut(parameter, group, share * parameter.numel())
                weights = [weight for weight in weights if all(weight is not w for w in group)]
                rank = share if parameter.numel() < sum(map(torch.numel, group)) else rank
                break


def _is_plain(tensor: torch.Tensor) -> bool:
    local = local_part(tensor)
    return local is not None and not local.fields and local.values.numel() == tensor.numel() > 0


def _share_of(parameter: torch.Tensor, group: list[torch.Tensor], likely: int) -> int | None:
    """A constant fits every share, so that which is `likely` is tried first."""
    length, total = parameter.numel(), sum(map(torch.numel, group))
    if not group or (parameter.dim() > 1 and [parameter.shape] != [w.shape for w in group]):
        return None
    shares = -(-total // length)
    if shares > (torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1):
        return None
    joined = torch.cat([weight.detach().flatten() for weight in group])
    values = parameter.detach().flatten().to(joined)
    for share in sorted(range(shares), key=lambda share: share != likely):
        part = joined[share * length :][:length]
        if torch.equal(part, values[: len(part)]) and not values[len(part) :].any():
            return share
    return None


def _cut(
    parameter: torch.Tensor, group: list[torch.Tensor], first: int
) -> Iterator[tuple[torch.Tensor, Placement]]:
    ends = itertools.accumulate(map(torch.numel, group))
    for weight, end in zip(group, ends, strict=True):
        start = end - weight.numel()
        low, high = max(start, first), min(end, first + parameter.numel())
        stepped = Segment(parameter, low - first, low - start, high - low)
        yield weight, Placement(weight.shape, stepped if low < high else NOWHERE)
