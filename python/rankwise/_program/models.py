"""Finds the model that a module is part of, and tells when its weights were replaced."""

import gc
from collections.abc import Iterator

import torch
from torch import nn

from rankwise import _torch
from rankwise._program.tensors import local_part

_SAMPLE = 256


def has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def outermost(module: nn.Module) -> nn.Module:
    """The largest model that `module` is part of.

    A program need not call that one: it may call its `forward`, another method, or its layers.
    """
    parents: dict[int, list[nn.Module]] = {}
    for other in _all_modules():
        for child in _torch.children_of(other).values():
            parents.setdefault(id(child), []).append(other)
    climbed = {id(module)}
    while above := [other for other in parents.get(id(module), []) if id(other) not in climbed]:
        module = max(above, key=lambda other: len(list(other.parameters())))
        climbed.add(id(module))
    return module


def all_roots() -> list[nn.Module]:
    """Every module that is part of no other."""
    modules = [module for module in _all_modules() if "_modules" in vars(module)]
    inner = {id(child) for module in modules for child in _torch.children_of(module).values()}
    return [module for module in modules if id(module) not in inner]


def _all_modules() -> list[nn.Module]:
    return [other for other in gc.get_objects() if issubclass(type(other), nn.Module)]


class Samples:
    """Some values of each trained weight, as the last call of its module left them."""

    def __init__(self) -> None:
        self._taken: dict[int, tuple[torch.Tensor, torch.Size, torch.Tensor]] = {}

    def take(self, module: nn.Module) -> None:
        self._taken |= {id(sample[0]): sample for sample in _samples_of(module)}

    def differ_from(self, module: nn.Module) -> bool:
        return self.share_changed(module) > 0

    def share_changed(self, module: nn.Module) -> float:
        changed = total = 0
        for parameter, shape, now in _samples_of(module):
            _, old_shape, then = self._taken.get(id(parameter), (parameter, shape, now))
            if (shape, now.dtype) == (old_shape, then.dtype):
                changed += int((~torch.isclose(now, then, rtol=0, atol=0, equal_nan=True)).sum())
            total += len(now)
        return changed / max(total, 1)


def _samples_of(module: nn.Module) -> Iterator[tuple[torch.Tensor, torch.Size, torch.Tensor]]:
    for parameter in module.parameters():
        if parameter.requires_grad and (local := local_part(parameter)):
            values = local.values.flatten()
            sample = values[:: len(values) // _SAMPLE + 1].to("cpu", copy=True)
            yield parameter, local.values.shape, sample


def sharded_by_unsharded(root: nn.Module) -> Iterator[tuple[int, torch.Tensor]]:
    """While FSDP has gathered a parameter, the module shows that copy in place of the shard."""
    for module in root.modules():
        for unsharded, sharded in _torch.fsdp_gathered_parameters(module):
            yield id(unsharded), sharded
