"""Sees the program's own code ask a DataLoader's length, which may depend on the world size."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from rankwise._check.places import users_call
from rankwise._intercept import intercept


def attach(stack: contextlib.ExitStack, followed: dict[str, int]) -> dict[str, int]:
    """Returns the lengths by the line that asks, as they come. `followed` replaces them."""
    seen: dict[str, int] = {}

    def length(original: Callable[[Any], int], loader: Any, /) -> int:
        own = original(loader)
        if line := users_call(through="__len__"):
            seen.setdefault(line, own)
        return followed.get(line, own)

    intercept(stack, DataLoader, "__len__", length)
    return seen
