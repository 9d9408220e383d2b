"""Replaces a function for as long as an ExitStack is open."""

import contextlib
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

_behind_the_first: dict[Callable[..., Any], SimpleNamespace] = {}


def intercept(
    stack: contextlib.ExitStack,
    owner: Any,
    name: str,
    handler: Callable[..., Any],
    *,
    stays_first: bool = False,
) -> None:
    """Has calls of `owner.name(...)` go to `handler(original, ...)`, unless torch is compiling.

    A later handler runs before this one, unless this one `stays_first`.
    """
    original = getattr(owner, name)
    if original in _behind_the_first:
        return intercept(stack, _behind_the_first[original], "function", handler)
    behind = SimpleNamespace(function=original)

    @functools.wraps(original)
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(*args, **kwargs)
        return handler(behind.function, *args, **kwargs)

    if stays_first:
        _behind_the_first[intercepted] = behind
        stack.callback(_behind_the_first.pop, intercepted)
    setattr(owner, name, intercepted)
    stack.callback(setattr, owner, name, original)
