"""Checks a training function on several ranks against the same function on one."""

import collections
import contextlib
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from rankwise import _check, _core, _torch
from rankwise._core import Error, diff_recordings, globs
from rankwise._program.variants import in_float64, without_dropout
from rankwise._record import DEFAULT_STEPS, list_as_unchecked, record
from rankwise._spawn import RankError, run_on_ranks


@dataclass(frozen=True)
class Finding:
    """A tensor that is not what the reference computed, with the fields of `check --json`."""

    step: int
    kind: str
    name: str
    ranks: list[int]
    error: float
    allowed: float
    cause: str
    detail: str
    factor: float | None = None
    mistake: str | None = None
    where: str | None = None


@dataclass(frozen=True, repr=False)
class Report:
    """True only if the verdict is "equal". It prints as `rankwise check` does."""

    verdict: str
    checked: int
    sensitivity: float
    findings: list[Finding]
    notes: list[str]
    _text: str = field(compare=False)
    unchecked: dict[str, str] = field(default_factory=dict)
    """Why each tensor that was seen and not compared was left out."""

    def __bool__(self) -> bool:
        return self.verdict == "equal"

    def __repr__(self) -> str:
        return self._text.rstrip()


recent: collections.deque[Report] = collections.deque(maxlen=10)
"""For the pytest plugin, since an assertion shortens what it shows."""


def verify(
    train: Callable[[], object],
    ranks: int,
    *,
    reference: Callable[[], object] | None = None,
    steps: int | tuple[int, int] = DEFAULT_STEPS,
    dropout: bool = True,
    ignore: Sequence[str] = (),
    place: Sequence[str] = (),
    rename: Sequence[str] = (),
    accept: Sequence[str] = (),
    reference_ranks: int = 1,
    keep: str | os.PathLike[str] | None = None,
    timeout: float | None = 300,
) -> Report:
    """Runs `train()`, which builds a model and steps it, on `ranks` ranks, and judges the run.

    The reference is `reference()`, by default `train()` too, on one rank. It follows the run as in
    `rankwise check`, whose flags the keywords are. Every run has a Gloo process group, and starts
    from torch's seed 0. `keep` is a folder in which to leave recordings for `rankwise diff`.
    """
    first, last = steps if isinstance(steps, tuple) and len(steps) == 2 else (1, steps)
    if not (isinstance(first, int) and isinstance(last, int) and 1 <= first <= last):
        raise Error(f"cannot check {steps!r} steps: give a whole number from 1, or (first, last)")
    _torch.import_compiler()
    if keep is not None:
        RecordedRun(train, Path(keep, "parallel"), last, dropout).on(ranks, timeout)
        RecordedRun(reference or train, Path(keep, "serial"), last, dropout).on(1, timeout)
        RecordedRun(reference or train, Path(keep, "exact"), last, dropout, True).on(1, timeout)
    options = {
        "first_step": first,
        "last_step": last,
        "rules": {"ignore": globs(ignore), "place": globs(place), "rename": globs(rename)},
        "accept": globs(accept),
        "has_own_reference": reference is not None,
    }
    failures: list[BaseException] = []

    def run(settings: dict[str, Any]) -> bool:
        is_candidate = settings["role"] == "candidate"
        function = train if is_candidate else reference or train
        try:
            if failures and not isinstance(failures[-1], RankError):
                raise failures[-1]
            count = ranks if is_candidate else reference_ranks
            run_on_ranks(CheckedRun(function, settings, dropout), count, timeout=timeout)
        except BaseException as error:  # it cannot pass through the core
            failures.append(error)
            Path(settings["folder"], "output").write_text(_core.unicode(str(error)))
            return False
        return True

    try:
        recent.append(_report(*_core.check(options, run)))
    except Error as error:
        is_of_a_rank = failures and str(failures[-1]).splitlines()[0] in str(error)
        raise failures[-1] if is_of_a_rank else error from None
    finally:
        if failures and not isinstance(failures[-1], RankError):
            raise failures[-1] from None
    return recent[-1]


@dataclass
class CheckedRun:
    """A class rather than a closure, so that it can be pickled where ranks cannot be forked."""

    train: Callable[[], object]
    settings: dict[str, Any]
    dropout: bool

    def __call__(self) -> None:
        torch.manual_seed(0)
        # The run that the test asked for goes on to its end, and saves what it likes.
        is_as_asked = self.settings["role"] == "candidate" and not self.settings["widen"]
        run = _check.start(self.settings | ({"scratch": ""} if is_as_asked else {}), {}, "")
        if not is_as_asked and torch.distributed.get_world_size() == 1:
            run.when_over = sys.exit
        with contextlib.nullcontext() if self.dropout else without_dropout(run.list_as_unchecked):
            self.train()
        run.close()


def compare(
    reference: Path,
    candidate: Path,
    calibrate: Path | None,
    ignore: Sequence[str] = (),
    place: Sequence[str] = (),
) -> Report:
    return _report(*diff_recordings(reference, candidate, calibrate, ignore, place))


def _report(fields: dict[str, Any], text: str) -> Report:
    return Report(
        fields["verdict"],
        fields["checked"],
        float(fields["sensitivity"]),
        [_finding(finding) for finding in fields["findings"]],
        fields["notes"],
        text,
        {item["name"]: item["why"] for item in fields["unchecked"]},
    )


def _finding(fields: dict[str, Any]) -> Finding:
    # JSON holds the numbers that are not finite as strings.
    fields.update(error=float(fields["error"]), allowed=float(fields["allowed"]))
    return Finding(**fields)


@dataclass
class RecordedRun:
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
                stack.enter_context(without_dropout(list_as_unchecked))
            self.train()
