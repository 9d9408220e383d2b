"""Measures each rank's own gradients, before they are summed with the other ranks'."""

import functools
import math

import torch

from rankwise import _torch
from rankwise._program.tensors import local_part


class Terms:
    """Terms may cancel in their sum, and their rounding does not."""

    def __init__(self) -> None:
        self._norms: dict[int, list[torch.Tensor]] = {}
        self._hooks: dict[int, torch.utils.hooks.RemovableHandle] = {}

    def watch(self, leaves: list[torch.Tensor], shards: dict[int, torch.Tensor]) -> None:
        """`shards` has the weights that some of the graph's `leaves` were gathered from."""
        for leaf in leaves:
            if id(leaf) not in self._hooks and leaf.requires_grad:
                measure = functools.partial(self._measure, id(shards.get(id(leaf), leaf)))
                self._hooks[id(leaf)] = leaf.register_hook(measure)  # type: ignore[no-untyped-call]

    def fields(self, weight: torch.Tensor) -> dict[str, float]:
        norm = math.hypot(*map(float, self._norms.get(id(weight), ())))
        return {"terms": norm} if 0 < norm < math.inf else {}

    def clear(self) -> None:
        for hook in self._hooks.values():
            hook.remove()
        self._hooks.clear()
        self._norms.clear()

    def _measure(self, key: int, gradient: torch.Tensor | None) -> None:
        with _torch.unobserved():
            is_dense = gradient is not None and gradient.layout == torch.strided
            if is_dense and (local := local_part(gradient)):
                self._norms.setdefault(key, []).append(torch.linalg.vector_norm(local.values))
