"""Finds the state that no gradient reaches: buffers, and the weights of untrained models."""

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from rankwise import _torch
from rankwise._program.models import all_roots, overwritten_buffers, sharded_by_unsharded
from rankwise._program.tensors import local_part
from rankwise._record.digests import Digests
from rankwise._record.models import Models


class Buffer(NamedTuple):
    name: str
    tensor: torch.Tensor
    fields: dict[str, Any]
    """What the manifest must say about it."""


class Buffers:
    """An untrained model is named by its class, and is whatever of it no trained model holds."""

    def __init__(self, trained: Models) -> None:
        self._trained = trained
        self.unnamed: set[str] = set()
        """The classes of the untrained models that could not be told apart when last seen."""
        self.named_late: set[str] = set()
        """Those of models that began alike, and were numbered once training had parted them."""
        self._untrained: dict[str, nn.Module] = {}
        self._digests = Digests()
        self._called: set[int] = set()

    def changed(self) -> Iterator[Buffer]:
        """Those that are new or have changed since the last call."""
        self._find_untrained()
        return (buffer for buffer in self._all() if self._digests.take(buffer.name, buffer.tensor))

    def forget_values(self) -> None:
        self._digests = Digests()

    def note_call(self, module: nn.Module) -> None:
        self._called.add(id(module))

    def pop_called(self) -> list[str]:
        """The untrained models of which a part has been called, other than a shared one."""
        called, self._called, known = self._called, set(), self._trained_ids()
        return [
            name
            for name, root in self._untrained.items()
            if any(id(part) in called and _own_state(part, "", known) for part in root.modules())
        ]

    def _all(self) -> Iterator[Buffer]:
        for prefix, root in self._trained.roots.items():
            idle = overwritten_buffers(root.modules())
            for name, buffer in root.named_buffers(prefix):
                if id(buffer) not in idle:
                    yield Buffer(name, buffer, {})
        known = self._trained_ids()
        for prefix, root in self._untrained.items():
            yield from _own_state(root, prefix, known)

    def _trained_ids(self) -> set[int]:
        buffers = (buffer for root in self._trained.roots.values() for buffer in root.buffers())
        return {*map(id, buffers), *(id(weight) for weight, _ in self._trained.parameters())}

    def _find_untrained(self) -> None:
        for name, roots in self._new_roots().items():
            named = {name: roots[0]} if len(roots) == 1 else _numbered(name, roots)
            if named and all(map(self._release, named)):
                self._untrained |= named
                if len(named) > 1 and name in self.unnamed:
                    self.named_late.add(name)
                self.unnamed.discard(name)
            else:
                self.unnamed.add(name)

    def _new_roots(self) -> dict[str, list[nn.Module]]:
        """By the names of their classes."""
        known, named = self._trained_ids(), set(map(id, self._untrained.values()))
        roots: dict[str, list[nn.Module]] = {}
        for root in all_roots():
            if id(root) not in named and _own_state(root, "", known):
                inner = root.module if isinstance(root, DistributedDataParallel) else root
                roots.setdefault(type(inner).__name__.removeprefix("FSDP"), []).append(root)
        return roots

    def _release(self, name: str) -> bool:
        """Frees a name, unless the program still holds its model. A target may be made anew."""
        model = weakref.ref(self._untrained.pop(name))() if name in self._untrained else None
        if model is not None:
            self._untrained[name] = model
        return model is None


def _numbered(name: str, roots: list[nn.Module]) -> dict[str, nn.Module]:
    """In the order of their first values, which most runs share. Nothing unless those differ."""
    by_value = {}
    for root in roots:
        first = next(root.parameters(), None)
        if first is None or _torch.is_dtensor(first) or not (local := local_part(first)):
            return {}
        by_value[tuple(local.values.flatten()[:1].float().tolist())] = root
    if len(by_value) < len(roots):
        return {}
    return {f"{name}~{i}": by_value[value] for i, value in enumerate(sorted(by_value), 1)}


def _own_state(root: nn.Module, model: str, known: set[int]) -> list[Buffer]:
    sharded = dict(sharded_by_unsharded(root))
    weights = [
        Buffer(name, sharded.get(id(weight), weight), {"model": model, "is_weight": True})
        for name, weight in root.named_parameters(model)
    ]
    buffers = [Buffer(name, buffer, {"model": model}) for name, buffer in root.named_buffers(model)]
    return [state for state in weights + buffers if id(state.tensor) not in known]
