"""Tells which modules draw random numbers themselves, rather than in a module that they call."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch


@dataclass
class Call:
    drew: bool = False


class Draws:
    def __init__(self) -> None:
        self._calls: list[Call] = []
        self._states: list[torch.Tensor] = []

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
        before, self._states = self._states, [torch.get_rng_state()]
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            self._states.append(torch.cuda.get_rng_state())
        return not all(map(torch.equal, before, self._states))

    def _charge_innermost(self) -> None:
        if self.since_last_module() and self._calls:
            self._calls[-1].drew = True
