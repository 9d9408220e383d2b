"""Runs a function on several local ranks, each a process."""

import contextlib
import ctypes
import faulthandler
import multiprocessing
import os
import pickle
import re
import signal
import socket
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from rankwise import _openmp, _torch
from rankwise._core import Error

Result = TypeVar("Result")

_MOST_RANKS = 256
# What Gloo and the stores tell a rank whose peer has failed.
_PEER_IS_GONE = re.compile(r"Connection (closed|reset)|Broken pipe|failed to recv", re.IGNORECASE)
_PR_SET_PDEATHSIG = 1


class RankError(Error):
    """A rank raised, died or ran out of time. `error` is what it raised, if that can be pickled."""

    def __init__(self, message: str, rank: int = 0, error: BaseException | None = None) -> None:
        super().__init__(message)
        self.rank = rank
        self.error = error


def run_on_ranks(
    function: Callable[[], Result],
    ranks: int,
    *,
    timeout: float | None = 300,
    process_group: bool = True,
) -> list[Result]:
    """Calls `function()` in `ranks` processes, and returns their results in rank order.

    Each has one compute thread, the variables that torchrun sets and, unless `process_group` is
    false, a default Gloo group on loopback. The first failure ends them all and raises RankError.
    Ranks are forked where that is safe; otherwise `function` must be picklable.
    """
    if not isinstance(ranks, int) or not 1 <= ranks <= _MOST_RANKS:
        raise Error(f"cannot start {ranks!r} ranks: give a whole number from 1 to {_MOST_RANKS}")
    if timeout is not None and not timeout > 0:
        raise Error(f"the timeout is {timeout!r}: give a positive number of seconds")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rankwise-")))
        port = stack.enter_context(reserved_port())
        context = _start_method(function)
        is_forked = context.get_start_method() == "fork"
        job = _Job(function, ranks, folder, port, timeout, process_group, os.getpid(), is_forked)
        started: list[_Rank] = []
        stack.callback(_end, started)
        for rank in range(ranks):
            started.append(_Rank(job, rank, context))
        return _collect(started, timeout)


@contextlib.contextmanager
def reserved_port() -> Iterator[int]:
    """A port that the kernel hands to nobody else, yet on which a TCPStore may listen."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@dataclass
class _Job:
    function: Callable[[], Any]
    ranks: int
    folder: Path
    port: int
    timeout: float | None
    process_group: bool
    parent: int
    is_forked: bool

    def stack_file(self, rank: int) -> Path:
        return self.folder / f"stack{rank}"

    def run(self, rank: int, outcome: Connection) -> None:
        """The life of a rank's process."""
        os.setpgid(0, 0)  # so that its own children, such as data loaders, end with it
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != self.parent:
            return
        with self.stack_file(rank).open("w") as stack:
            faulthandler.enable(stack, all_threads=False)
            faulthandler.register(signal.SIGUSR1, stack, all_threads=False)
            message = self._call(rank)
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            ctypes.CDLL(None).fflush(None)
            outcome.send_bytes(message)
            while True:  # leaving would cut off peers that are still receiving from this rank
                signal.pause()

    def _call(self, rank: int) -> bytes:
        try:
            self._join(rank)
            try:
                result = self.function()
            except SystemExit as exit:
                if exit.code not in (None, 0):
                    raise
                result = None
            return pickle.dumps((result, None))
        except BaseException as error:
            frames = error.__traceback__ and error.__traceback__.tb_next
            text = "".join(traceback.format_exception(type(error), error, frames))
            try:
                pickle.loads(message := pickle.dumps((error, text)))
            except Exception:
                message = pickle.dumps((None, text))
            return message

    def _join(self, rank: int) -> None:
        os.environ.update(
            RANK=str(rank),
            LOCAL_RANK=str(rank),
            WORLD_SIZE=str(self.ranks),
            LOCAL_WORLD_SIZE=str(self.ranks),
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT=str(self.port),
            GLOO_SOCKET_IFNAME="lo",
        )
        torch.set_num_threads(1)
        if self.is_forked:
            _openmp.after_fork()
        if self.process_group:
            dist.init_process_group(
                "gloo",
                init_method=f"file://{self.folder}/store",
                rank=rank,
                world_size=self.ranks,
                # Later than ours, which can show where every rank stands.
                timeout=timedelta(seconds=self.timeout + 60) if self.timeout else None,
            )


class _Rank:
    """The parent's hold on one rank."""

    def __init__(self, job: _Job, rank: int, context: Any) -> None:
        self.rank = rank
        self.stack_file = job.stack_file(rank)
        self.outcome, sender = context.Pipe(duplex=False)
        with sender:
            self.process = _start(context, job.run, rank, sender)

    def result(self) -> Any:
        """Call when its outcome is ready or its process has ended."""
        try:
            if not self.outcome.poll():
                raise EOFError
            value, failure = pickle.loads(self.outcome.recv_bytes())
        except (EOFError, OSError):
            self.process.join()
            code = self.process.exitcode or 0
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited ({code})"
            raise RankError(f"rank {self.rank} {how}\n{self.stack()}".strip(), self.rank) from None
        if failure is not None:
            raise RankError(f"rank {self.rank} failed:\n{failure.rstrip()}", self.rank, value)
        return value

    def stack(self) -> str:
        """What faulthandler wrote, down to the function that the rank was given."""
        text = self.stack_file.read_text(errors="replace") if self.stack_file.exists() else ""
        return text.partition(f'  File "{__file__}"')[0].rstrip()

    def signal(self, number: int) -> None:
        assert self.process.pid is not None
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.process.pid, number)


def _start(context: Any, target: Callable[..., None], *arguments: Any) -> BaseProcess:
    process: BaseProcess = context.Process(target=target, args=arguments)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
        process.start()
    return process


def _start_method(function: Callable[[], Any]) -> Any:
    obstacle = _obstacle_to_fork()
    if obstacle is None:
        _openmp.before_fork()
        return multiprocessing.get_context("fork")
    try:
        pickle.dumps(function)
    except Exception as error:
        raise Error(
            f"ranks cannot be forked, because {obstacle}, so their function must be picklable, "
            f"and it is not ({error}): define it at the top level of a module"
        ) from None
    return multiprocessing.get_context("spawn")


def _obstacle_to_fork() -> str | None:
    if dist.is_initialized():
        return "this process is in a process group"
    if _torch.accelerator() is not None:
        # Only a child can tell whether the driver or autograd's device threads have been started.
        probe = _start(multiprocessing.get_context("fork"), _exit_with_fork_damage)
        probe.join()
        if probe.exitcode != 0:
            return "this process has used an accelerator"
    return None


def _exit_with_fork_damage() -> None:
    damaged = True
    try:
        with torch.inference_mode(False):
            torch.autograd.backward(torch.ones((), requires_grad=True, device="cpu"))
        devices = torch.get_device_module(_torch.accelerator())
        # A CUDA build calls the fork bad once anything has asked for a GPU, even if there is none.
        damaged = _torch.is_in_bad_fork(devices) and devices.device_count() > 0
    finally:
        os._exit(int(damaged))


def _collect(ranks: list[_Rank], timeout: float | None) -> list[Any]:
    deadline = time.monotonic() + (timeout or float("inf"))
    running = list(ranks)
    results: dict[int, Any] = {}
    secondary_failure: RankError | None = None
    while running and (left := deadline - time.monotonic()) > 0:
        handles = {h: rank for rank in running for h in (rank.outcome, rank.process.sentinel)}
        ready = {handles[handle] for handle in wait(list(handles), min(left, 1))}
        # A rank's own children keep both handles open after it has died.
        ready.update(rank for rank in running if not rank.process.is_alive())
        for rank in sorted(ready, key=lambda rank: rank.rank):
            running.remove(rank)
            try:
                results[rank.rank] = rank.result()
            except RankError as failure:
                if not _PEER_IS_GONE.search(str(failure.error)):
                    raise
                secondary_failure = secondary_failure or failure
                deadline = min(deadline, time.monotonic() + 5)  # for the cause to come in
    if secondary_failure:
        raise secondary_failure
    if running:
        raise _timed_out(running, sorted(results), timeout)
    return [results[rank.rank] for rank in ranks]


def _timed_out(running: list[_Rank], finished: list[int], timeout: float | None) -> RankError:
    for rank in running:
        rank.signal(signal.SIGUSR1)
    patience = time.monotonic() + 2
    while time.monotonic() < patience and not all(rank.stack() for rank in running):
        time.sleep(0.02)
    time.sleep(0.05)  # a stack is written line by line
    at_stack: dict[str, list[int]] = {}
    for rank in running:
        at_stack.setdefault(rank.stack(), []).append(rank.rank)
    lines = [
        f"timed out after {timeout:g} s" + (f"; ranks {finished} had finished" * bool(finished))
    ]
    lines += [f"ranks {numbers} still ran. {stack}" for stack, numbers in at_stack.items()]
    return RankError("\n".join(lines), running[0].rank)


def _end(ranks: list[_Rank]) -> None:
    # All stop before any dies, so that none complains of a lost peer.
    for rank in ranks:
        if rank.process.is_alive():
            rank.signal(signal.SIGSTOP)
    for rank in ranks:
        assert rank.process.pid is not None
        with contextlib.suppress(ProcessLookupError):
            os.killpg(rank.process.pid, signal.SIGKILL)
        rank.process.kill()
    for rank in ranks:
        rank.process.join()
        rank.outcome.close()
