"""Names a model's modules, weights and buffers as the whole model, without wrappers, does."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from rankwise import _torch
from rankwise._check.adaptors import fsdp1
from rankwise._check.held import Placement
from rankwise._check.state_map import FilledMap

_WRAPPED = "module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|_forward_module"


class Named(NamedTuple):
    role: str
    name: str
    tensor: torch.Tensor
    flattened: Placement | None = None
    """Where FSDP1 has put it."""


def modules_of(
    root: nn.Module, prefix: str, state_map: FilledMap
) -> Iterator[tuple[str, nn.Module, list[Named]]]:
    """Each with its name and its own weights; one that is shared comes under each of its names."""
    prefix = "" if state_map.name_of(root) == "" else prefix
    by_module = fsdp1.weights_by_module(root)

    def name_of(part: nn.Module | torch.Tensor, parent: str, key: str) -> str:
        given = state_map.name_of(part)
        return _joined(parent, key) if given is None else _joined(prefix, given)

    pending = [(prefix, root)]
    while pending:
        name, module = pending.pop()
        weights = [
            Named("weight", name_of(weight, name, key), weight, flattened)
            for key, (weight, flattened) in by_module[id(module)].items()
        ]
        yield name, module, weights
        children = reversed(_torch.children_of(module).items())
        pending += [(name_of(child, name, key), child) for key, child in children]


def state_of(root: nn.Module, prefix: str, state_map: FilledMap) -> Iterator[Named]:
    modules = list(modules_of(root, prefix, state_map))
    for _, _, weights in modules:
        yield from weights
    for name, module, _ in modules:
        for key, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            yield Named("buffer", _joined(name, key), buffer)


def inside(module: nn.Module) -> nn.Module | None:
    """What `module` only wraps, if it does."""
    children = list(module.named_children())
    own: Iterator[Any] = itertools.chain(module.parameters(False), nn.Module.buffers(module, False))
    is_wrapper = len(children) == 1 and re.fullmatch(_WRAPPED, children[0][0])
    return children[0][1] if is_wrapper and next(own, None) is None else None


def unwrapped(module: nn.Module) -> nn.Module:
    """FSDP1's wrapper stays, since it alone knows where the weights are."""
    while (inner := inside(module)) is not None and _torch.flat_shard_of(module) is None:
        module = inner
    return module


def _joined(parent: str, key: str) -> str:
    return ".".join(part for part in (parent, key) if part and not re.fullmatch(_WRAPPED, part))
