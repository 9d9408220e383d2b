"""Tells which modules draw random numbers themselves, and what a loop draws outside them."""

import contextlib
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from rankwise import _torch
from rankwise._intercept import intercept
from rankwise._program.optimizers import all_optimizers
from rankwise._program.randomness import watch_python, watch_torch
from rankwise._program.tensors import local_part, tensors_in
from rankwise._record.digests import described


@dataclass
class Call:
    drew: bool = False


class Draws:
    def __init__(self) -> None:
        self.is_in_loop = False
        """Before the first optimizer or pass, what is drawn makes the weights."""
        self._calls: list[Call] = []
        self._states: dict[int, torch.Tensor] = {}
        self._has_drawn = False
        self._outside: list[object] = []
        """What was drawn outside the recorded modules, since the last backward."""

    def attach(self, stack: contextlib.ExitStack, is_on: Callable[[], bool]) -> None:
        """The default generators show torch's draws, fused ones too. These hooks see the rest."""

        def is_outside() -> bool:
            return self.is_in_loop and not self._calls and not _torch.in_backward() and is_on()

        def note(result: object) -> None:
            self._has_drawn = True
            if is_outside():
                self._outside.append(repr(result))

        def draw(name: str, operator: _torch.Operator, keys: Any, /, *a: Any, **k: Any) -> Any:
            if any(isinstance(value, torch.Generator) for value in (*a, *k.values())):
                self._has_drawn = True
            result = operator.redispatch(operator.read_keys(keys)[0], *a, **k)
            is_a_loaders_seed = name == "random_" and result.dim() == 0
            if is_outside() and not is_a_loaders_seed:
                # Only what is left a dict may be noise, and labels may have a bias's shape.
                self._outside += [
                    described(tensor) if tensor.is_floating_point() else repr(described(tensor))
                    for _, tensor in tensors_in(result)
                ]
            return result

        def build(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            self.is_in_loop, self._outside = True, []

        self.is_in_loop = bool(all_optimizers())
        intercept(stack, Optimizer, "__init__", build)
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

    def pop_of_loss(self) -> str:
        """A digest of what was drawn since the last backward, or "" if nothing was."""
        drawn, self._outside = self._outside, []
        return _digest(drawn)

    def of_update(self, weights: Iterable[torch.Tensor]) -> str:
        """The same, of noise for these or their gradients. A batch may have one's shape too."""
        if not self._outside:
            return ""
        trained = (local_part(weight) for weight in weights if weight.requires_grad)
        shapes = [list(local.values.shape) for local in trained if local]
        noise = [it for it in self._outside if isinstance(it, dict) and it["shape"] in shapes]
        is_for_most = len(noise) >= max(len(shapes) / 2, min(len(shapes), 2))
        return _digest(noise if is_for_most else [])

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


def _digest(drawn: Sequence[object]) -> str:
    return hashlib.blake2b(repr(drawn).encode(), digest_size=8).hexdigest() if drawn else ""
