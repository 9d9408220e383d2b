"""Records or varies a whole program for `rankwise.run`, with the processes that it starts."""

import atexit
import contextlib
import dataclasses
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rankwise._core import Ending, RecordingWriter
from rankwise._intercept import intercept
from rankwise._program.variants import in_float64, without_dropout
from rankwise._rank import rank_and_world
from rankwise._record import list_as_unchecked, recording
from rankwise._record.recorder import Recorder


@dataclasses.dataclass
class Options:
    record: str | None
    steps: int
    only: list[str]
    skip: list[str]
    activations: bool
    float64: bool
    dropout: bool


def enter_as_parent(stack: contextlib.ExitStack, options: Options) -> None:
    # Without a launcher, it may be rank 0 of a job that it starts, or only start the ranks.
    is_lazy = rank_and_world() is None
    if options.record is not None and is_lazy:
        _begin_empty(stack, options.record)
    _enter(stack, options, is_lazy)
    if options.record is not None or options.float64 or not options.dropout:
        startup = str(Path(__file__).parent.parent / "_startup")
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (startup, os.getenv("PYTHONPATH"))))
        os.environ["RANKWISE_HOOKS"] = json.dumps([__name__, dataclasses.asdict(options)])


def start(fields: dict[str, Any], environment: Mapping[str, str], directory: str) -> None:
    """Hooks a process that the program has started."""
    stack = contextlib.ExitStack()
    _enter(stack, Options(**fields), is_lazy=True)
    atexit.register(stack.close)


def _enter(stack: contextlib.ExitStack, options: Options, is_lazy: bool) -> None:
    if options.record is not None:
        filters = options.only, options.skip, options.activations
        stack.enter_context(recording(options.record, options.steps, *filters, is_lazy))
        intercept(stack, os, "_exit", _close_and_exit)
    # These come last, so that the recording sees what they have changed.
    if options.float64:
        stack.enter_context(in_float64())
    if not options.dropout:
        stack.enter_context(without_dropout(list_as_unchecked))


def _begin_empty(stack: contextlib.ExitStack, folder: str) -> None:
    """Replaces an older recording now, and ends the new one if no process records anything."""
    RecordingWriter(folder, 0, 1, False)
    manifest = Path(folder, "rank-0", "manifest.jsonl")
    empty = manifest.read_bytes()

    def end(kind: type[BaseException] | None, error: BaseException | None, trace: Any) -> None:
        if manifest.exists() and manifest.read_bytes() == empty:
            if kind is None or (isinstance(error, SystemExit) and error.code in (None, 0)):
                RecordingWriter(folder, 0, 1, False).end(Ending.FINISHED, "")
            else:
                RecordingWriter(folder, 0, 1, False).end(
                    Ending.FAILED, f"it raised {kind.__name__}"
                )

    stack.push(end)


def _close_and_exit(exit_now: Callable[[int], None], status: int) -> None:
    """Scripts leave by os._exit to avoid waiting for their process group."""
    if Recorder.current is not None:
        Recorder.current.close(f"it exited with status {status}" if status else None)
    exit_now(status)
