"""FSDP1 keeps the weights of each unit in one flat tensor, of which every rank has a slice."""

from collections.abc import Iterator

import torch
from torch import nn

from rankwise import _torch
from rankwise._check.held import NOWHERE, Placement, Segment

Weight = tuple[torch.Tensor, Placement | None]


def weights_by_module(root: nn.Module) -> dict[int, dict[str, Weight]]:
    """The own weights of each module, by its id. Modules no longer show those that FSDP1 took."""
    found: dict[int, dict[str, Weight]] = {
        id(module): {
            key: (weight, None)
            for key, weight in module.named_parameters(recurse=False, remove_duplicate=False)
            if not _torch.is_flat_parameter(weight)
        }
        for module in root.modules()
    }
    for module, key, weight in _flattened(root):
        found.setdefault(id(module), {})[key] = weight
    return found


def _flattened(root: nn.Module) -> Iterator[tuple[nn.Module, str, Weight]]:
    for flat in filter(None, map(_torch.flat_shard_of, root.modules())):
        for part in flat.parts:
            stored = Segment(flat.values, part.offset, part.begin, part.count)
            if part.count == 0:
                stepped = NOWHERE
            elif part.original is None:
                stepped = Segment(flat.parameter, part.offset, part.begin, part.count)
            else:
                stepped = Segment(part.original, 0, part.begin, part.count)
            tensor = flat.parameter if part.original is None else part.original
            weight = tensor, Placement(part.shape, stepped, stored)
            yield from ((module, key, weight) for module, key in part.owners)
