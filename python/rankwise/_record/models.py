"""Finds a program's models from the modules that it calls, and names their parts."""

import gc
import itertools
from collections.abc import Iterator

import torch
from torch import nn

from rankwise import _torch
from rankwise._record.tensors import local_part

_SAMPLE = 256


def has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def outermost(module: nn.Module) -> nn.Module:
    """The largest model that `module` is part of.

    A program need not call that one: it may call its `forward`, another method, or its layers.
    """
    parents: dict[int, list[nn.Module]] = {}
    for other in gc.get_objects():
        if issubclass(type(other), nn.Module):
            for child in _torch.children_of(other):
                parents.setdefault(id(child), []).append(other)
    climbed = {id(module)}
    while above := [other for other in parents.get(id(module), []) if id(other) not in climbed]:
        module = max(above, key=lambda other: len(list(other.parameters())))
        climbed.add(id(module))
    return module


class Models:
    """Every model that has been called, and every parameter that an optimizer holds besides."""

    def __init__(self) -> None:
        self._roots: dict[str, nn.Module] = {}
        self._module_names: dict[int, tuple[nn.Module, str]] = {}
        self._loose: dict[str, torch.Tensor] = {}

    def name_of(self, module: nn.Module) -> str | None:
        known = self._module_names.get(id(module))
        return known[1] if known else None

    def adopt(self, module: nn.Module) -> bool:
        """Takes in the model that `module` is part of. Returns whether that is a new one."""
        if self.name_of(module) is not None or not has_parameters(module):
            return False
        root = outermost(module)
        known = [prefix for prefix, other in self._roots.items() if other is root]
        number = f"{type(root).__name__}#{len(self._roots) + 1}" if self._roots else ""
        prefix = known[0] if known else number
        self._roots[prefix] = root
        for name, part in root.named_modules(prefix=prefix):
            self._module_names.setdefault(id(part), (part, name))
        return True

    def adopt_parameters(self, parameters: list[torch.Tensor]) -> None:
        known = {id(parameter) for parameter, _ in self.parameters()}
        for parameter in parameters:
            if id(parameter) not in known:
                self._loose[f"parameter#{len(self._loose) + 1}"] = parameter

    def parameters(self) -> list[tuple[torch.Tensor, list[str]]]:
        """Each once, with its names. They are looked up anew, since wrappers replace them."""
        found: dict[int, tuple[torch.Tensor, list[str]]] = {}
        sharded = dict(itertools.chain(*map(_sharded_by_unsharded, self._roots.values())))
        for prefix, root in self._roots.items():
            for name, visible in root.named_parameters(prefix, remove_duplicate=False):
                parameter = sharded.get(id(visible), visible)
                found.setdefault(id(parameter), (parameter, []))[1].append(name)
        for name, loose in self._loose.items():
            found.setdefault(id(loose), (loose, [name]))
        return list(found.values())


class Samples:
    """Some values of each trained weight, as the last call of its module left them."""

    def __init__(self) -> None:
        self._taken: dict[int, tuple[torch.Tensor, torch.Size, torch.Tensor]] = {}

    def take(self, module: nn.Module) -> None:
        self._taken |= {id(sample[0]): sample for sample in _samples_of(module)}

    def differ_from(self, module: nn.Module) -> bool:
        for parameter, shape, now in _samples_of(module):
            _, old_shape, then = self._taken.get(id(parameter), (parameter, shape, now))
            is_alike = (shape, now.dtype) == (old_shape, then.dtype)
            if is_alike and not torch.allclose(now, then, rtol=0, atol=0, equal_nan=True):
                return True
        return False


def _samples_of(module: nn.Module) -> Iterator[tuple[torch.Tensor, torch.Size, torch.Tensor]]:
    for parameter in module.parameters():
        if parameter.requires_grad and (local := local_part(parameter)):
            values = local.values.flatten()
            sample = values[:: len(values) // _SAMPLE + 1].to("cpu", copy=True)
            yield parameter, local.values.shape, sample


def _sharded_by_unsharded(root: nn.Module) -> Iterator[tuple[int, torch.Tensor]]:
    """While FSDP has gathered a parameter, the module shows that copy in place of the shard."""
    for module in root.modules():
        for unsharded, sharded in _torch.fsdp_gathered_parameters(module):
            yield id(unsharded), sharded
