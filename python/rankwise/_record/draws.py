"""Tells which modules draw random numbers themselves, and what a loss draws after them."""

import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from rankwise import _torch
from rankwise._program.randomness import watch_python, watch_torch
from rankwise._program.tensors import tensors_in
from rankwise._record.digests import described


@dataclass
class Call:
    drew: bool = False


class Draws:
    def __init__(self) -> None:
        self._calls: list[Call] = []
        self._states: dict[int, torch.Tensor] = {}
        self._has_drawn = False
        self._of_teachers: list[object] = []
        """What was drawn in passes without gradients, since the last backward."""
        self._after_pass: list[object] | None = None
        """What was drawn since a model returned, until backward."""

    def attach(self, stack: contextlib.ExitStack) -> None:
        """The default generators show torch's draws, fused ones too. These hooks see the rest."""

        def note(result: object) -> None:
            self._has_drawn = True
            if self._after_pass is not None:
                self._after_pass.append(result)

        def draw(name: str, operator: _torch.Operator, keys: Any, /, *a: Any, **k: Any) -> Any:
            if any(isinstance(value, torch.Generator) for value in (*a, *k.values())):
                self._has_drawn = True
            result = operator.redispatch(operator.read_keys(keys)[0], *a, **k)
            if self._after_pass is not None:
                self._after_pass += [described(tensor) for _, tensor in tensors_in(result)]
            return result

        watch_python(stack, note)
        watch_torch(stack, draw)

    @contextlib.contextmanager
    def of_module(self) -> Iterator[Call]:
        self._charge_innermost()
        self._calls.append(Call())
        self._after_pass = None
        try:
            yield self._calls[-1]
        finally:
            self._charge_innermost()
            self._calls.pop()
            self._after_pass = None if self._calls else []

    @contextlib.contextmanager
    def of_teacher(self) -> Iterator[None]:
        """Around a pass without gradients, whose output may be a target."""
        before, self._after_pass = self._after_pass, self._of_teachers
        try:
            yield
        finally:
            self._after_pass = before

    def pop_of_loss(self) -> str:
        """A digest of what was drawn by teachers and after the last model, or "" if nothing was."""
        drawn = self._of_teachers + (self._after_pass or [])
        self._of_teachers, self._after_pass = [], None
        return hashlib.blake2b(repr(drawn).encode(), digest_size=8).hexdigest() if drawn else ""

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
