"""Logs how a loss weighs its terms. A number that stands for the batch's size is never followed."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch

from rankwise import _torch
from rankwise._check.log import Log
from rankwise._check.places import Place, here
from rankwise._check.settings import Settings
from rankwise._program.storages import storage_of

_PRODUCTS = ("MulBackward", "DivBackward")
_LINEAR = ("AddBackward", "SubBackward", "NegBackward", "ToCopyBackward", "SqueezeBackward")
_REDUCTION_SUM = 2
_MOST_NODES = 1024


class _Scaling(NamedTuple):
    factor: float = 1
    divides: bool = False
    place: Place | None = None


@dataclass
class _Term:
    """Over a step's passes."""

    where: str
    factor: float
    """In the first of them."""
    divides: bool
    pass_rows: int
    total_factor: float = 0
    rows: int = 0
    summed: int = 0
    """How many numbers it adds up; 0 for a mean."""


class LossTerms:
    def __init__(self, settings: Settings, log: Log) -> None:
        self._log, self._is_reference = log, settings.role != "candidate"
        self._terms: dict[str, _Term] = {}

    def computed(self, result: Any, operands: tuple[Any, ...]) -> None:
        """Takes an operation of the loss, which may scale one number by another."""
        if not (self._is_reference and self._log.is_checked and isinstance(result, torch.Tensor)):
            return
        node: Any = result.grad_fn
        if node is None or result.numel() != 1 or not node.name().startswith(_PRODUCTS):
            return
        divides = node.name().startswith("Div")
        if numbers := [float(it) for it in operands[divides:2] if _is_a_number(it) and it != 0]:
            factor = 1 / numbers[0] if divides else numbers[0]
            node.metadata[_Scaling] = _Scaling(abs(factor), divides, here())

    def before_backward(self, losses: list[torch.Tensor], rows: int) -> None:
        for node, (factor, divides, place) in _terms_of(losses):
            if place is not None and math.isfinite(factor):
                term = _Term(place.where, factor, divides, rows)
                term = self._terms.setdefault(f"{place.site} {node.name()}", term)
                term.total_factor += factor
                term.rows += rows
                term.summed += _count_summed(node)

    def finish_step(self) -> None:
        if self._terms:
            self._log.fact("loss_terms", by_site={at: asdict(it) for at, it in self._terms.items()})
        self._terms = {}


def _is_a_number(value: object) -> bool:
    if type(value) is not torch.Tensor:
        return isinstance(value, int | float)
    is_plain = not value.requires_grad and not value.is_complex()
    return is_plain and value.numel() == 1 and storage_of(value) is not None


def _terms_of(losses: list[torch.Tensor]) -> Iterator[tuple[Any, _Scaling]]:
    """What they add up, each with all that it is scaled by, and the place where that begins."""
    pending: list[tuple[Any, _Scaling]] = [(it.grad_fn, _Scaling()) for it in losses]
    for _ in range(_MOST_NODES):
        if not pending:
            return
        node, outer = pending.pop()
        if node is None:
            continue
        if own := node.metadata.get(_Scaling):
            outer = _Scaling(outer.factor * own.factor, outer.divides or own.divides, own.place)
        if own or node.name().startswith(_LINEAR):
            pending += [(parent, outer) for parent, _ in node.next_functions]
        else:
            yield node, outer


def _count_summed(node: Any) -> int:
    is_sum = node.name().startswith("SumBackward")
    if is_sum or _torch.saved_argument(node, "reduction") == _REDUCTION_SUM:
        return math.prod(_torch.shapes_around(node)[0])
    return 0
