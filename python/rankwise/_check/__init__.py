"""What runs inside each rank of `rankwise check`. src/checker/check starts and judges the runs.

torch calls the hooks of `_program`, which tell the `run`. That cuts training into steps, and leaves
their passes to `forward`. `state`, `sources`, `passes`, `noise` and `updates` each write their part
of a step to the `log`. In the reference, the same five take the candidate's values from the
`follower`.
"""

import atexit
import contextlib
import os
import runpy
import sys
from collections.abc import Callable, Mapping
from typing import Any

from rankwise._check import compiling, launch, saves, widening
from rankwise._check.run import Run
from rankwise._check.settings import Settings
from rankwise._intercept import intercept, reach_earlier_imports
from rankwise._program import hooks
from rankwise._program.variants import in_float64
from rankwise._trace import trace_from_init

_until_exit = contextlib.ExitStack()


def start(fields: dict[str, Any], environment: Mapping[str, str], directory: str) -> Run:
    """Hooks this process for good. It began with `environment`, in `directory`."""
    settings, stack = Settings(**fields), _until_exit
    run = Run(settings, launch.Launch(environment, directory), stack)
    for file in settings.adaptors:
        runpy.run_path(file)
    if settings.widen or (settings.role == "calibration" and not settings.jitter):
        widening.attach(stack, run.forward.note_dtype)
    if settings.float64:
        stack.enter_context(in_float64(is_seen_by_hooks=False))
    run.forward.attach(stack)
    hooks.attach(run, stack)
    compiling.attach(stack, run.forward, is_eager=settings.role != "candidate" or settings.widen)
    if settings.scratch:
        saves.divert(stack, settings.scratch, lambda: run.has_trained)
    if settings.is_alone:
        launch.refuse_peers(stack, settings)

    close_trace = trace_from_init(stack, settings.trace) if settings.trace else lambda _: None

    def close(raised: bool) -> None:
        run.close()
        close_trace(raised)

    def close_and_exit(exit_now: Callable[[int], None], status: int) -> None:
        close(status != 0)
        exit_now(status)

    atexit.register(lambda: close(hasattr(sys, "last_value")))
    intercept(stack, os, "_exit", close_and_exit)
    reach_earlier_imports(stack)
    return run
