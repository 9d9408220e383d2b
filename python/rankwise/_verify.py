"""Checks a training function on several ranks against the same function on one."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from rankwise import _torch
from rankwise._core import diff_recordings
from rankwise._record import DEFAULT_STEPS, record
from rankwise._record.variants import in_float64, without_dropout
from rankwise._spawn import run_on_ranks


@dataclass(frozen=True)
class Finding:
    """A tensor that is not what the reference computed, with the fields of `diff --json`."""

    step: int
    kind: str
    name: str
    ranks: list[int]
    error: float
    allowed: float
    cause: str
    detail: str
    factor: float | None = None


@dataclass(frozen=True, repr=False)
class Report:
    """True only if the verdict is "equal". It prints as `rankwise diff` does."""

    verdict: str
    checked: int
    sensitivity: float
    findings: list[Finding]
    notes: list[str]
    _text: str = field(compare=False)

    def __bool__(self) -> bool:
        return self.verdict == "equal"

    def __repr__(self) -> str:
        return self._text.rstrip()


def verify(
    train: Callable[[], object],
    ranks: int,
    *,
    reference: Callable[[], object] | None = None,
    steps: int = DEFAULT_STEPS,
    dropout: bool = True,
    ignore: Sequence[str] = (),
    place: Sequence[str] = (),
    keep: str | os.PathLike[str] | None = None,
    timeout: float | None = 300,
) -> Report:
    """Runs `train()`, which builds a model and steps it, on `ranks` ranks, and judges the run.

    The references are `reference()`, by default `train()` too, on one rank: as it is, and widened
    to float64. Every run has a Gloo process group, and starts from torch's seed 0. `ignore` and
    `place` are as for `rankwise diff`. `keep` is a folder in which to leave the recordings.
    """
    _torch.import_compiler()
    with contextlib.ExitStack() as stack:
        folder = Path(keep or stack.enter_context(tempfile.TemporaryDirectory(prefix="rankwise-")))
        serial, exact, parallel = folder / "serial", folder / "exact", folder / "parallel"
        RecordedRun(train, parallel, steps, dropout).on(ranks, timeout)
        RecordedRun(reference or train, serial, steps, dropout).on(1, timeout)
        RecordedRun(reference or train, exact, steps, dropout, float64=True).on(1, timeout)
        return compare(serial, parallel, exact, ignore, place)


def compare(
    reference: Path,
    candidate: Path,
    calibrate: Path | None,
    ignore: Sequence[str] = (),
    place: Sequence[str] = (),
) -> Report:
    fields, text = diff_recordings(reference, candidate, calibrate, ignore, place)
    return Report(
        fields["verdict"],
        fields["checked"],
        float(fields["sensitivity"]),
        [_finding(finding) for finding in fields["findings"]],
        fields["notes"],
        text,
    )


def _finding(fields: dict[str, Any]) -> Finding:
    # JSON holds the numbers that are not finite as strings.
    fields.update(error=float(fields["error"]), allowed=float(fields["allowed"]))
    return Finding(**fields)


@dataclass
class RecordedRun:
    """A class rather than a closure, so that it can be pickled where ranks cannot be forked."""

    train: Callable[[], object]
    folder: Path
    steps: int = DEFAULT_STEPS
    dropout: bool = True
    float64: bool = False

    def on(self, ranks: int, timeout: float | None = 300) -> None:
        run_on_ranks(self, ranks, timeout=timeout)

    def __call__(self) -> None:
        torch.manual_seed(0)
        with contextlib.ExitStack() as stack:
            stack.enter_context(record(self.folder, steps=self.steps))
            if self.float64:
                stack.enter_context(in_float64())
            if not self.dropout:
                stack.enter_context(without_dropout())
            self.train()
