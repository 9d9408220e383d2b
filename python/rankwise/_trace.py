"""Logs or prints every collective and message of this process."""

import contextlib
import functools
import multiprocessing.process
import multiprocessing.spawn
import os
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from rankwise import _core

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
def trace(folder: str | os.PathLike[str]) -> Iterator[None]:
    """Logs this rank's collectives and messages in `folder`, for `rankwise explain`.

    Enter and leave it at the same point of the program on every rank. Entering it again with the
    same folder continues the log.
    """
    with _session(folder):
        yield


@contextlib.contextmanager
def _session(folder: str | os.PathLike[str]) -> Iterator[_core.TraceSession]:
    session = _open(folder, *_place_in_job())
    raised = True
    try:
        yield session
        raised = False
    except SystemExit as exit:
        raised = exit.code not in (None, 0)
        raise
    finally:
        session.close(raised)


@contextlib.contextmanager
def trace_program(folder: str | os.PathLike[str]) -> Iterator[None]:
    """As `trace`, and also in the processes that the program starts through multiprocessing."""
    _trace_children(path := os.path.abspath(folder))
    with _session(path) as session:
        exit_now = os._exit

        def close_and_exit(status: int) -> NoReturn:
            session.close(status != 0)
            exit_now(status)

        os._exit = close_and_exit  # scripts leave this way to avoid waiting for their group
        yield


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

    def show(op: str, summary: str, frames: list[str]) -> None:
        if op in wanted:
            # One write, so that ranks do not interleave; flushed, because a hang may follow.
            sys.stdout.write("\n    from ".join([summary, *frames[:num_stacks]]) + "\n")
            sys.stdout.flush()

    _use_python_frames()
    with contextlib.closing(_core.CallWatcher(show)):
        yield


def _ops_of(function: Callable[..., Any] | str) -> set[str]:
    name = function if isinstance(function, str) else getattr(function, "__name__", repr(function))
    if name in _ALIASES:
        return _ALIASES[name]
    for op in _OPS:
        if name.lstrip("_").startswith(op):
            return {op}
    raise _core.Error(f"{name} is not a collective: funcs_to_patch takes {', '.join(_OPS)}")


def _place_in_job() -> tuple[int | None, int]:
    """Known early, a rank leaves a log even if it never makes a call."""
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    rank, world = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    # A launched process may itself start the ranks, and then holds no rank of the job.
    if rank.isdecimal() and world.isdecimal() and 1 < int(world) > int(rank):
        return int(rank), int(world)
    return None, 0


def _open(folder: str | os.PathLike[str], rank: int | None, world: int) -> _core.TraceSession:
    _use_python_frames()
    return _core.TraceSession(folder, rank, world)


@functools.cache
def _use_python_frames() -> None:
    packages = [os.path.dirname(file) + os.sep for file in (torch.__file__, __file__)]
    generated = ["<frozen ", "<eval_with_key>", "<@"]
    _core.trace_python_frames(packages + generated, [sysconfig.get_path("stdlib") + os.sep])


class _TraceOnArrival:
    """Unpickling this, as a spawned process does first of all, starts its trace."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def __reduce__(self) -> tuple[Any, ...]:
        return _trace_children, (self.folder,)


@functools.cache
def _trace_children(folder: str) -> None:
    """A child is traced for as long as it runs. If it makes no call, it leaves no log."""
    process: Any = multiprocessing.process.BaseProcess
    bootstrap, prepare = process._bootstrap, multiprocessing.spawn.get_preparation_data

    def traced_bootstrap(*arguments: Any, **options: Any) -> Any:
        session = _open(folder, None, 0)
        status = bootstrap(*arguments, **options)
        session.close(status != 0)
        return status

    def prepare_to_trace(name: str) -> dict[str, Any]:
        return {**prepare(name), "rankwise_trace": _TraceOnArrival(folder)}

    process._bootstrap = traced_bootstrap
    multiprocessing.spawn.get_preparation_data = prepare_to_trace
