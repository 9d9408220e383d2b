"""Finds the model that a module is part of, and tells when its weights were replaced."""

import gc
from collections.abc import Iterable, Iterator

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from rankwise import _torch
from rankwise._program.tensors import local_part

_SAMPLE = 256
_NEARLY_ALL = 0.95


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
    """Some values of each trained weight, or each frozen one, as they were when last taken."""

    def __init__(self, of_frozen: bool = False) -> None:
        self._of_frozen = of_frozen
        self._taken: dict[int, tuple[torch.Tensor, torch.Size, torch.Tensor]] = {}

    def take(self, module: nn.Module) -> None:
        self._taken |= {id(sample[0]): sample for sample in _samples_of(module, self._of_frozen)}

    def differ_from(self, module: nn.Module) -> bool:
        return self._share_changed(module) > 0

    def are_replaced_in(self, module: nn.Module) -> bool:
        """As by an average's, for evaluation or export.

        A rank that gathers the others' updates, or clamps some weights, leaves more as they are.
        """
        return self._share_changed(module, counts_casts=True) > _NEARLY_ALL

    def _share_changed(self, module: nn.Module, counts_casts: bool = False) -> float:
        changed = total = 0
        for parameter, shape, now in _samples_of(module, self._of_frozen):
            _, old_shape, then = self._taken.get(id(parameter), (parameter, shape, now))
            if shape == old_shape and counts_casts and now.dtype != then.dtype:
                changed += len(now)
            elif shape == old_shape:
                narrower = min(now.dtype, then.dtype, key=lambda dtype: dtype.itemsize)
                same = torch.isclose(now.to(narrower), then.to(narrower), 0, 0, equal_nan=True)
                changed += int((~same).sum())
            total += len(now)
        return changed / max(total, 1)


class AsUpdated:
    """Tells what a program has done to its models' weights since their update."""

    def __init__(self) -> None:
        self._trained, self._frozen = Samples(), Samples(of_frozen=True)

    def take(self, module: nn.Module) -> None:
        self._trained.take(module)
        self._frozen.take(module)

    def is_changed(self, module: nn.Module) -> bool:
        return self._trained.differ_from(module) or self._frozen.differ_from(module)

    def is_merged(self, module: nn.Module) -> bool:
        """Whether adapters may have been added to its frozen weights, to evaluate it."""
        is_trained = any(weight.requires_grad for weight in module.parameters())
        inner = module.module if isinstance(module, DistributedDataParallel) else module
        return is_trained and not inner.training and self._frozen.differ_from(module)

    def is_replaced(self, module: nn.Module) -> bool:
        return self.is_merged(module) or self._trained.are_replaced_in(module)


def _samples_of(
    module: nn.Module, of_frozen: bool
) -> Iterator[tuple[torch.Tensor, torch.Size, torch.Tensor]]:
    for parameter in module.parameters():
        if parameter.requires_grad != of_frozen and (local := local_part(parameter)):
            values = local.values.flatten()
            sample = values[:: len(values) // _SAMPLE + 1].to("cpu", copy=True)
            yield parameter, local.values.shape, sample


def overwritten_buffers(modules: Iterable[nn.Module]) -> set[int]:
    """The ids of those that DDP will replace with another rank's before they are next used."""
    return {
        id(buffer)
        for module in modules
        if isinstance(module, DistributedDataParallel)
        and getattr(module, "broadcast_buffers", False)
        and module.process_group.rank() > 0
        for name, buffer in module.module.named_buffers()
        if name not in module.parameters_to_ignore
    }


def extra_state(root: nn.Module) -> Iterator[tuple[str, str]]:
    """What its `state_dict` has beside weights and buffers, and why that is not compared."""
    for module in root.modules():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            yield f"the extra state of {type(module).__name__}", "it is in no weight or buffer"


def sharded_by_unsharded(root: nn.Module) -> Iterator[tuple[int, torch.Tensor]]:
    """While FSDP has gathered a parameter, the module shows that copy in place of the shard."""
    for module in root.modules():
        for unsharded, sharded in _torch.fsdp_gathered_parameters(module):
            yield id(unsharded), sharded
