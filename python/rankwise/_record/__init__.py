"""Records what a PyTorch program computes, step by step, without changing it.

torch calls `hooks`, which tell the `recorder`, which reads tensors with the other modules.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence

import torch

from rankwise._core import Error, globs
from rankwise._intercept import reach_earlier_imports
from rankwise._program import hooks
from rankwise._record.output import Output
from rankwise._record.recorder import Recorder

DEFAULT_STEPS = 3


class Recording:
    """What `rankwise.record` yields."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def add(self, name: str, tensor: torch.Tensor) -> None:
        """Adds a tensor to the current step: a whole one, a slice, a partial sum or a DTensor."""
        self._recorder.add_named(name, tensor)

    def step(self) -> None:
        """Call this where an optimizer would step, if the program updates its weights by hand."""
        self._recorder.before_manual_update()


def record(
    folder: str | os.PathLike[str],
    *,
    steps: int = DEFAULT_STEPS,
    only: Sequence[str] = (),
    skip: Sequence[str] = (),
    activations: bool = True,
) -> contextlib.AbstractContextManager[Recording]:
    """Records this rank's first `steps` optimizer steps to `folder`, for `rankwise diff`.

    `only` and `skip` are globs of the names of modules and weights.
    """
    return recording(folder, steps, globs(only), globs(skip), activations, is_lazy=False)


def list_as_unchecked(what: str, why: str) -> None:
    if Recorder.current is not None:
        Recorder.current.list_as_unchecked(what, why)


@contextlib.contextmanager
def recording(
    folder: str | os.PathLike[str],
    steps: int,
    only: list[str],
    skip: list[str],
    activations: bool,
    is_lazy: bool,
) -> Iterator[Recording]:
    if not isinstance(steps, int) or steps < 1:
        raise Error(f"cannot record {steps!r} steps: give a whole number from 1")
    if Recorder.current is not None and Recorder.current.is_on:
        raise Error("this process is being recorded already: use rankwise.record or rankwise.run")
    recorder = Recorder(Output(folder, only, skip, is_lazy), steps, activations)
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, Recorder, "current", Recorder.current)
        Recorder.current = recorder
        hooks.attach(recorder, stack)
        recorder.draws.attach(stack, lambda: recorder.is_on)
        recorder.kinks.attach(stack)
        reach_earlier_imports(stack)
        try:
            yield Recording(recorder)
        except BaseException as error:
            is_success = isinstance(error, SystemExit) and error.code in (None, 0)
            recorder.close(None if is_success else f"it raised {type(error).__name__}")
            raise
        recorder.close(None)
