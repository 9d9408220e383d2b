"""Finds the state that no gradient reaches: buffers, and the weights of untrained models."""

import gc
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from rankwise import _core, _torch
from rankwise._host_memory import in_host_memory
from rankwise._program.models import sharded_by_unsharded
from rankwise._program.tensors import local_part


def described(tensor: torch.Tensor) -> dict[str, Any] | None:
    """The digest, dtype and shape of this rank's part."""
    local = local_part(tensor)
    return None if local is None else _core.store_put("", in_host_memory(local.values))


class Buffers:
    def __init__(
        self, trained: dict[str, nn.Module], list_as_unchecked: Callable[[str, str], None]
    ) -> None:
        """`trained` has the models that are recorded in full, by their prefixes. It may grow."""
        self._trained, self._list_as_unchecked = trained, list_as_unchecked
        self._digests: dict[str, str] = {}
        others = [root for root in _roots() if self._is_untrained(root)]
        kinds = [type(root).__name__.removeprefix("FSDP") for root in others]
        counts = Counter(kinds)
        self._others = {k: root for k, root in zip(kinds, others, strict=True) if counts[k] == 1}
        for kind in counts.keys() - self._others.keys():
            list_as_unchecked(
                f"untrained {kind} models", "several cannot be told apart; rankwise check can"
            )

    def changed(self) -> Iterator[tuple[str, torch.Tensor, bool]]:
        """Since the last call; at the first, all. Each with its name and whether it is a weight."""
        is_first = not self._digests
        for name, tensor, is_weight in self._all():
            if (description := described(tensor)) is None:
                continue
            digest = description["digest"]
            if not is_first and name not in self._digests:
                self._list_as_unchecked(name, "it was first seen after the first step began")
            elif self._digests.get(name) != digest:
                self._digests[name] = digest
                yield name, tensor, is_weight
        self._digests[""] = ""

    def _all(self) -> Iterator[tuple[str, torch.Tensor, bool]]:
        for prefix, root in self._trained.items():
            yield from ((name, buffer, False) for name, buffer in root.named_buffers(prefix))
        for prefix, root in self._others.items():
            if not self._is_untrained(root):
                continue
            sharded = dict(sharded_by_unsharded(root))
            for name, weight in root.named_parameters(prefix):
                yield name, sharded.get(id(weight), weight), True
            yield from ((name, buffer, False) for name, buffer in root.named_buffers(prefix))

    def _is_untrained(self, root: nn.Module) -> bool:
        own = {id(weight) for weight in root.parameters()}
        trained = (id(weight) for model in self._trained.values() for weight in model.parameters())
        return bool(own) and own.isdisjoint(trained)


def _roots() -> list[nn.Module]:
    modules = [
        other
        for other in gc.get_objects()
        if issubclass(type(other), nn.Module) and "_modules" in vars(other)
    ]
    inner = {id(child) for module in modules for child in _torch.children_of(module).values()}
    return [module for module in modules if id(module) not in inner]
