"""Tells which modules draw random numbers themselves, rather than in a module that they call."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from rankwise import _torch
from rankwise._program.randomness import watch_python, watch_torch


@dataclass
class Call:
    drew: bool = False


class Draws:
    def __init__(self) -> None:
        self._calls: list[Call] = []
        self._states: dict[int, torch.Tensor] = {}
        self._has_drawn = False

    def attach(self, stack: contextlib.ExitStack) -> None:
        """The default generators show torch's draws, fused ones too. These hooks see the rest."""

        def note(_: object = None) -> None:
            self._has_drawn = True

        def draw(name: str, operator: _torch.Operator, keys: Any, /, *a: Any, **k: Any) -> Any:
            if any(isinstance(value, torch.Generator) for value in (*a, *k.values())):
                note()
            return operator.redispatch(operator.read_keys(keys)[0], *a, **k)

        watch_python(stack, note)
        watch_torch(stack, draw)

    @contextlib.contextmanager
    def of_module(self) -> Iterator[Call]:
        self._charge_innermost()
        self._calls.append(Call())
        try:
            yield self._calls[-1]
        finally:
            self._charge_innermost()
            self._calls.pop()

    def since_last_module(self) -> bool:
        """Whether anything was drawn since a module last began or returned."""
        generators = [torch.default_generator, *torch.cuda.default_generators]
        before, self._states = self._states, {id(g): g.get_state() for g in generators}
        has_drawn, self._has_drawn = self._has_drawn, False
        states = self._states.items()
        return has_drawn or not all(torch.equal(before.get(key, now), now) for key, now in states)

    def _charge_innermost(self) -> None:
        if self.since_last_module() and self._calls:
            self._calls[-1].drew = True
