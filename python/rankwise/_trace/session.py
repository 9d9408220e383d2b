"""Opens and closes this rank's log, and those of the processes that it starts."""

import contextlib
import functools
import multiprocessing.process
import multiprocessing.spawn
import os
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch.distributed as dist

from rankwise import _core, _torch
from rankwise._intercept import intercept
from rankwise._rank import rank_and_world
from rankwise._trace.kernels import intercepting


@contextlib.contextmanager
def trace(folder: str | os.PathLike[str]) -> Iterator[None]:
    """Logs this rank's collectives and messages in `folder`, for `rankwise explain`.

    Enter and leave it at the same point of the program on every rank. Entering it again with the
    same folder continues the log.
    """
    with _session(folder):
        yield


@contextlib.contextmanager
def trace_program(folder: str | os.PathLike[str]) -> Iterator[None]:
    """As `trace`, and also in the processes that the program starts through multiprocessing."""
    _trace_children(path := os.path.abspath(folder))
    with _session(path) as close:
        exit_now = os._exit

        def close_and_exit(status: int) -> NoReturn:
            close(status != 0)
            exit_now(status)

        os._exit = close_and_exit  # scripts leave this way to avoid waiting for their group
        yield


def trace_from_init(stack: contextlib.ExitStack, folder: str) -> Callable[[bool], None]:
    """Traces this process once it has joined a job, for only then is it known to be a rank.

    Returns the function that closes the log, and takes whether the rank raised.
    """
    closers: list[Callable[[bool], None]] = []

    def joined(set_world: Callable[[Any], None], world: Any, /) -> None:
        set_world(world)
        if world is not None and world.size() > 1 and not closers:
            closers.append(_open(folder, world.rank(), world.size()))

    if dist.is_available():
        intercept(stack, *_torch.world_setting(), joined)
    return lambda raised: closers.pop()(raised) if closers else None


@contextlib.contextmanager
def _session(folder: str | os.PathLike[str]) -> Iterator[Callable[[bool], None]]:
    # Known early, a rank leaves a log even if it never makes a call.
    close = _open(folder, *(rank_and_world() or (None, 0)))
    raised = True
    try:
        yield close
        raised = False
    except SystemExit as exit:
        raised = exit.code not in (None, 0)
        raise
    finally:
        close(raised)


def _open(folder: str | os.PathLike[str], rank: int | None, world: int) -> Callable[[bool], None]:
    """Returns the function that closes the log, and takes whether the rank raised."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(intercepting())
        session = _core.TraceSession(folder, rank, world)
        kernels = stack.pop_all()

    def close(raised: bool) -> None:
        kernels.close()
        session.close(raised)

    return close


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
    bootstrap, prepare = process._bootstrap, multiprocessing.spawn.get_preparation_data  # noqa: SLF001

    def traced_bootstrap(*arguments: Any, **options: Any) -> Any:
        close = _open(folder, None, 0)
        status = bootstrap(*arguments, **options)
        close(status != 0)
        return status

    def prepare_to_trace(name: str) -> dict[str, Any]:
        return {**prepare(name), "rankwise_trace": _TraceOnArrival(folder)}

    process._bootstrap = traced_bootstrap  # noqa: SLF001
    multiprocessing.spawn.get_preparation_data = prepare_to_trace
