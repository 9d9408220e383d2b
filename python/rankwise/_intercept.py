"""Replaces a function for as long as an ExitStack is open."""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

_behind_the_first: dict[Callable[..., Any], SimpleNamespace] = {}
_replaced: dict[int, tuple[ModuleType, str]] = {}
"""Where each module's attribute was, by its id."""
_OWNERS = {"torch", "numpy", "rankwise", *sys.stdlib_module_names}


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
    replace(stack, owner, name, intercepted)


def replace(stack: contextlib.ExitStack, owner: Any, name: str, value: object) -> None:
    original = getattr(owner, name)
    setattr(owner, name, value)
    stack.callback(setattr, owner, name, original)
    if isinstance(owner, ModuleType) and id(original) not in _replaced:
        _replaced[id(original)] = (owner, name)
        stack.callback(_replaced.pop, id(original))


def reach_earlier_imports(stack: contextlib.ExitStack) -> None:
    """Replaces the names that a program has bound already, as by `from random import random`."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in _OWNERS or type(module) is not ModuleType:
            continue
        for key, value in list(vars(module).items()):
            if source := _replaced.get(id(value)):
                setattr(module, key, getattr(*source))
                stack.callback(setattr, module, key, value)
