"""Prints calls as they start."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rankwise import _core
from rankwise._trace.kernels import intercepting

# Longer names first, for those that begin with a shorter one.
_OPS = (
    "reduce_scatter",
    "all_reduce",
    "all_gather",
    "all_to_all",
    "monitored_barrier",
    "barrier",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
    "send",
    "recv",
)
_ALIASES = {"isend": {"send"}, "irecv": {"recv"}, "batch_isend_irecv": {"send", "recv"}}


@contextlib.contextmanager
def distributed_debug_mode(
    num_stacks: int = 1,
    funcs_to_patch: Iterable[Callable[..., Any] | str] | None = None,
    enable: bool = True,
) -> Iterator[None]:
    """Prints each collective before it starts: rank, group, shapes, and `num_stacks` callers.

    `funcs_to_patch` limits it to some functions of torch.distributed. It adds no communication, so
    any subset of the ranks may use it.
    """
    if not enable:
        yield
        return
    if num_stacks < 0:
        raise _core.Error(f"num_stacks is {num_stacks}: give 0 or more frames")
    wanted = set(_OPS) if funcs_to_patch is None else set().union(*map(_ops_of, funcs_to_patch))

    def show(call: _core.ParsedCall, stack: str) -> None:
        op, summary, frames = call.describe(stack)
        if op in wanted:
            # One write, so that ranks do not interleave; flushed, because a hang may follow.
            sys.stdout.write("\n    from ".join([summary, *frames[:num_stacks]]) + "\n")
            sys.stdout.flush()

    with intercepting(show):
        yield


def _ops_of(function: Callable[..., Any] | str) -> set[str]:
    name = function if isinstance(function, str) else getattr(function, "__name__", repr(function))
    if name in _ALIASES:
        return _ALIASES[name]
    for op in _OPS:
        if name.lstrip("_").startswith(op):
            return {op}
    raise _core.Error(f"{name} is not a collective: funcs_to_patch takes {', '.join(_OPS)}")
