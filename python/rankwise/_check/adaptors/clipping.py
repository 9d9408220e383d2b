"""Frameworks' functions that clip gradients, and keep the norm nowhere that an adaptor can read."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from rankwise._check.state_map import StateMap
from rankwise._intercept import intercept

# By the module and name under which each is called. All have a `max_norm`; they take the
# `total_norm` or return it, and take `parameters` or are a method of their module.
_FUNCTIONS = (
    ("deepspeed.runtime.engine", "clip_grad_norm_"),
    ("megatron.core.optimizer.optimizer", "clip_grad_by_total_norm_fp32"),
    ("torch.distributed.fsdp", "FullyShardedDataParallel.clip_grad_norm_"),
)


class Clipping:
    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack, self._unwatched = stack, set(_FUNCTIONS)
        self._calls: list[tuple[list[Any], Any, float]] = []

    def watch(self) -> None:
        """Those that the program has imported by now."""
        for module, path in [entry for entry in self._unwatched if entry[0] in sys.modules]:
            self._unwatched.remove((module, path))
            *owners, name = path.split(".")
            with contextlib.suppress(AttributeError):
                owner = functools.reduce(getattr, owners, sys.modules[module])
                intercept(self._stack, owner, name, self._clip)

    def fill(self, state: StateMap) -> None:
        for call in self._calls:
            state.clipped(*call)

    def finish_step(self) -> None:
        self._calls.clear()

    def _clip(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        given = call.arguments
        parameters = list(given["self"].parameters() if "self" in given else given["parameters"])
        if "parameters" in given:
            given["parameters"] = parameters  # it may have been an iterator
        result = original(*call.args, **call.kwargs)
        self._calls.append((parameters, given.get("total_norm", result), given["max_norm"]))
        return result
