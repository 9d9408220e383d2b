"""Sees every random draw, through kernels on the few operators that all others draw with.

Unlike a dispatch mode, they cost other operators nothing, and leave torch.compile working.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from rankwise import _torch
from rankwise._check.distributions import Distribution, distribution_of
from rankwise._intercept import intercept
from rankwise._program.randomness import watch_torch

_REMEMBERED = 1024

Listener = Callable[[torch.Tensor, int, Distribution], None]
"""Takes the values, which it may overwrite; the generator's state before; what they are from."""


def state_of(generator: torch.Generator) -> int:
    with _torch.untransformed():
        return hash(generator.get_state().numpy().tobytes())


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    devices = torch.get_device_module(device)
    index = devices.current_device() if device.index is None else device.index
    generator: torch.Generator = devices.default_generators[index]
    return generator


class Draws:
    def __init__(self, listener: Listener) -> None:
        self.count = 0
        self.is_on = True
        self._listener = listener
        self._is_drawing = threading.local()
        self._latest: deque[str] = deque(maxlen=_REMEMBERED)

    def since(self, count: int) -> str:
        """Names the distributions of the draws after that many."""
        recent = list(self._latest)[count - self.count :] if count < self.count else []
        return " and ".join(sorted(set(recent) - {""}))

    def attach(self, stack: contextlib.ExitStack) -> None:
        watch_torch(stack, self._draw)
        intercept(stack, torch.nn.functional, "scaled_dot_product_attention", self._attend)

    def _attend(self, attend: Callable[..., torch.Tensor], /, *a: Any, **k: Any) -> torch.Tensor:
        """A GPU's fused attention draws its masks where no operator shows them."""
        if not self.is_on or not (a[4] if len(a) > 4 else k.get("dropout_p")):
            return attend(*a, **k)
        with sdpa_kernel(SDPBackend.MATH):
            return attend(*a, **k)

    def _draw(self, name: str, op: _torch.Operator, keys: Any, /, *a: Any, **k: Any) -> Any:
        keys, is_meta, _ = op.read_keys(keys)
        with _torch.unobserved():
            if is_meta or not self.is_on or getattr(self._is_drawing, "now", False):
                return op.redispatch(keys, *a, **k)
            named = dict(zip(op.argument_names, a, strict=False)) | k
            # Otherwise it draws with `exponential_`.
            if name == "multinomial" and not (named.get("replacement") and a[1] > 1):
                return op.redispatch(keys, *a, **k)
            given = (*a, *k.values())
            device = next(value.device for value in given if isinstance(value, torch.Tensor))
            generator = next((value for value in given if isinstance(value, torch.Generator)), None)
            before = state_of(generator or default_generator(device))
            arguments = dict.fromkeys(op.argument_names) | op.defaults | named
            distribution = distribution_of(name, arguments)
            self._is_drawing.now = True
            try:
                result = op.redispatch(keys, *a, **k)
            finally:
                self._is_drawing.now = False
            self.count += 1
            self._latest.append(distribution.text())
            if name != "native_dropout":
                self._listener(result.data, before, distribution)
            elif 0 < a[1] < 1 and a[2] is not False:
                own = result[1].clone()
                self._listener(result[1], before, distribution)
                if not torch.equal(own, result[1]):
                    result[0].copy_(a[0] * result[1] / (1 - a[1]))
            return result
