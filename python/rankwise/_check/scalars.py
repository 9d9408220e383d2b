"""Logs the plain numbers that steer a step. No rows carry them, so they cannot be followed."""

import math
import re
import zlib
from typing import Any

import numpy as np
import torch

from rankwise._check.log import Log
from rankwise._check.places import Place, here
from rankwise._check.trails import Trails
from rankwise._program.storages import storage_of
from rankwise._program.tensors import tensors_in

_MOST_DIGESTED = 256
_FEWEST_OF_ROWS = 3
"""So many different numbers at one operation may be one for each row."""


class Scalars:
    def __init__(self, log: Log, trails: Trails) -> None:
        self._log, self._trails = log, trails
        self._begin_step()

    def _begin_step(self) -> None:
        self._free: dict[str, list[float]] = {}
        self._picks: dict[str, dict[str, Any]] = {}
        """By site, how many values were drawn there, and their digest."""
        self._coefficients: dict[str, dict[str, Any]] = {}
        self._branches: dict[str, str] = {}
        """The lines of all operations in the loss, by their sites."""
        self._factors: dict[Place, set[float]] = {}
        self._reduced: dict[Place, set[float]] = {}

    def drew(self, values: Any, is_in_pass: bool) -> None:
        """Takes what Python or NumPy drew, or what was read out of a drawn tensor."""
        if not self._log.is_checked:
            return
        many = _listed(values)
        number = many[0] if len(many) == 1 and isinstance(many[0], int | float) else None
        # Before a pass, an integer may only pick rows, which are followed.
        if number is not None and (is_in_pass or isinstance(number, float)):
            if abs(number) < float("inf"):
                self._free.setdefault(here().where, []).append(number)
            return
        place = here()
        picks = self._picks.setdefault(
            " ".join(place), {"where": place.where, "count": 0, "digest": 0}
        )
        plain = list(map(_identity_of, many[:_MOST_DIGESTED]))
        picks["count"] += len(many)
        picks["digest"] = zlib.crc32(ascii(plain).encode(), picks["digest"])

    def used(self, args: Any, kwargs: Any) -> None:
        """Takes the arguments of a model or of an operation in its loss, as a term's weight."""
        given = (*args, *kwargs.values())
        numbers = [float(n) for n in given if isinstance(n, float) and abs(n) < float("inf")]
        if self._log.is_checked:
            self._note(here(), numbers, [it.item() for it in given if _holds_a_number(it)])
        counts = [float(n) for n in given if type(n) is int and 1 < n < 2**53]
        reduced = self._trails.totals_among(numbers + counts)
        for place, number in reduced + self._trails.numbers_in([t for _, t in tensors_in(given)]):
            if number < float("inf"):
                self._reduced.setdefault(place, set()).add(number)

    def _note(self, place: Place, numbers: list[float], held: list[float]) -> None:
        self._branches.setdefault(place.site, place.where)
        if numbers or held:
            values = [*numbers, *filter(math.isfinite, held)]
            self._coefficients.setdefault(place.site, {"where": place.where, "values": values})
            if len(factors := self._factors.setdefault(place, set())) < _MOST_DIGESTED:
                factors.update(numbers)

    def finish_step(self) -> None:
        of_rows = {at: all_ for at, all_ in self._factors.items() if len(all_) >= _FEWEST_OF_ROWS}
        self._log.fact(
            "scalars",
            by_line=self._free,
            picks=self._picks,
            coefficients=self._coefficients,
            branches=self._branches,
            of_data={at.where: sorted(all_) for at, all_ in (of_rows | self._reduced).items()},
        )
        self._begin_step()


def _holds_a_number(value: object) -> bool:
    if type(value) is not torch.Tensor or value.dim() > 0 or value.requires_grad:
        return False
    return value.is_floating_point() and storage_of(value) is not None


def _identity_of(pick: object) -> object:
    """The same in each process for a number or a transform. A followed example has none."""
    if isinstance(pick, tuple):
        return [_identity_of(part) for part in pick[:_MOST_DIGESTED]]
    if code := getattr(pick, "__code__", None):
        return code.co_firstlineno, code.co_code, _identity_of(code.co_consts)
    if callable(pick):
        return re.sub(r"0x\w+", "", repr(pick))
    return pick if isinstance(pick, int | float | str) else None


def _listed(values: Any) -> list[Any]:
    if isinstance(values, np.ndarray | np.generic):
        return list(np.ravel(values)[:_MOST_DIGESTED].tolist())
    if isinstance(values, list):
        return [it for part in values[:_MOST_DIGESTED] for it in _listed(part)]
    return [values]
