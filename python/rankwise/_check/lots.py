"""Finds draws that order a batch's rows, or choose some of them.

Each rank does that among its own rows, so the joined draws mean something else.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from rankwise import _torch
from rankwise._check.log import Log
from rankwise._check.places import here
from rankwise._program.hooks import watch_operators
from rankwise._program.storages import storage_of


class Lots:
    def __init__(self, log: Log, after_ordering: Callable[[int], None]) -> None:
        """`after_ordering` takes the length of each vector that the program puts in order."""
        self._log, self._after_ordering = log, after_ordering
        self._latest: torch.Tensor | None = None
        self._lines: set[str] = set()
        """Kept for all later steps, since a batch is made before its step begins."""

    def attach(self, stack: contextlib.ExitStack) -> None:
        watch_operators(stack, ("sort.stable", "topk", "topk.values"), self._order)

    def followed(self, values: torch.Tensor, distribution: str) -> None:
        """`values` are the candidate's."""
        if values.dim() != 1:
            return
        self._latest = values
        if distribution.startswith("randperm") and len(set(values.tolist())) < len(values):
            self._lines.add(here().where)

    def finish_step(self) -> None:
        for where in sorted(self._lines):
            text = (
                f"the random numbers used at {where} order or choose among a rank's own rows. For "
                "the check, draw a mask with a value for each row"
            )
            self._log.fact("doubt", text=text, is_firm=True)

    def _order(self, _: str, op: _torch.Operator, keys: Any, /, *a: Any, **k: Any) -> Any:
        with _torch.unobserved():
            if self._latest is not None and storage_of(a[0]) is storage_of(self._latest):
                self._lines.add(here().where)
            if a[0].dim() > 0 and len(a[0]) == a[0].numel():
                self._after_ordering(len(a[0]))
            return op.redispatch(op.read_keys(keys)[0], *a, **k)
