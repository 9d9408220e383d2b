"""Tells which modules draw random numbers themselves, rather than in a module that they call."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn


@dataclass
class Call:
    drew: bool = False


class Draws:
    def __init__(self) -> None:
        self._calls: list[Call] = []
        self._states: dict[int, torch.Tensor] = {}
        self._own: dict[int, torch.Generator] = {}
        """Those that modules hold."""

    @contextlib.contextmanager
    def of_module(self, module: nn.Module) -> Iterator[Call]:
        self._own |= {id(g): g for g in vars(module).values() if isinstance(g, torch.Generator)}
        self._charge_innermost()
        self._calls.append(Call())
        try:
            yield self._calls[-1]
        finally:
            self._charge_innermost()
            self._calls.pop()

    def since_last_module(self) -> bool:
        """Whether anything was drawn since a module last began or returned."""
        generators = [torch.default_generator, *torch.cuda.default_generators, *self._own.values()]
        before, self._states = self._states, {id(g): g.get_state() for g in generators}
        return not all(torch.equal(before.get(key, now), now) for key, now in self._states.items())

    def _charge_innermost(self) -> None:
        if self.since_last_module() and self._calls:
            self._calls[-1].drew = True
