"""Starting ranks from a test, and running a test again."""

import functools
import itertools
import os
import re
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch

from rankwise._spawn import RankError, reserved_port, run_on_ranks

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class _RankAssertionError(RankError, AssertionError):
    pass


def _run_rank(func: Callable[..., Any], kwargs: dict[str, Any]) -> None:
    # A forked rank would draw what all the others draw, and hide a missing broadcast.
    torch.default_generator.seed()
    np.random.seed()
    rank, world_size, port = (int(os.environ[n]) for n in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
    func(rank, world_size=world_size, port=port, **kwargs)


def spawn(func: Callable[..., Any], nprocs: int = 1, **kwargs: Any) -> None:
    """Calls `func(rank, world_size=, port=, **kwargs)` in `nprocs` processes.

    The port is held for them, so nobody can take it first. A failure ends all ranks and is raised
    here with its traceback, as an AssertionError if it was one.
    """
    __tracebackhide__ = True
    body = functools.partial(_run_rank, func, kwargs)
    try:
        run_on_ranks(body, nprocs, timeout=None, process_group=False)
    except RankError as failure:
        kind = _RankAssertionError if isinstance(failure.error, AssertionError) else RankError
        raise kind(str(failure), failure.rank, failure.error) from None


def free_port() -> int:
    """A port that is free now. `spawn` does better: it holds its port."""
    with reserved_port() as port:
        return port


def rerun_on_exception(
    exception_type: type[BaseException] | tuple[type[BaseException], ...] = Exception,
    pattern: str | None = None,
    max_try: int | None = 5,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """A decorator: tries up to `max_try` times, or for ever if that is None, while the function
    raises `exception_type` with `pattern` in a line of its message."""
    if max_try is not None and max_try < 1:
        raise ValueError(f"max_try is {max_try}, so the test would never run: give 1 or more")
    expression = re.compile(pattern or "")

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(function)
        def rerun(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            attempts = itertools.count(1)
            while True:
                try:
                    return function(*args, **kwargs)
                except exception_type as error:
                    matches = any(map(expression.search, str(error).split("\n")))
                    if next(attempts) == max_try or not matches:
                        raise

        return rerun

    return decorate


def rerun_if_address_is_in_use() -> Callable[
    [Callable[Arguments, Result]], Callable[Arguments, Result]
]:
    """A decorator: tries again when somebody else took the test's port."""
    return rerun_on_exception(pattern="[Aa]ddress already in use|EADDRINUSE")
