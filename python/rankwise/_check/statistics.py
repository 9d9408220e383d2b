"""Traces statistics over rows, such as a mean, into the data that they are applied to.

Rows that a rank has centred by its own shard's mean look like any others to a follower.
"""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from rankwise._check.origins import CONSTANT, Ingredient, Origin
from rankwise._host_memory import fingerprint
from rankwise._program.tensors import local_part

_REDUCTIONS = re.compile(
    r"(nan)?(mean|sum|median|quantile)|(std|var)(_mean)?|a?(min|max)|aminmax|kthvalue|mode"
    r"|(linalg_)?(vector_)?norm|bincount|histc"
)
_OF_COLUMNS = ("cov", "corrcoef")
_DEEPEST = 5
_MOST_ATTRIBUTES = 32

Applied = dict[str, str]
"""The digests of the statistics that went into all of a tensor's rows, by where they did."""


class Statistics:
    def __init__(self, origin_of: Callable[[torch.Tensor], Origin | None]) -> None:
        self._origin_of = origin_of
        self._numbers: set[float] = set()
        self._exported: dict[torch.Size, Origin] = {}

    def export(self, tensor: torch.Tensor) -> None:
        """The program has handed `tensor` to NumPy."""
        if (origin := self._origin_of(tensor)) and origin.is_statistic:
            self._exported[tensor.shape] = origin

    def behind(self, array: torch.Tensor) -> Origin | None:
        """NumPy is not seen, so what it makes of a statistic is known by its shape."""
        return self._exported.get(array.shape)

    def read(self, tensor: torch.Tensor, number: float) -> None:
        """The program has taken `number` out of `tensor`."""
        if (origin := self._origin_of(tensor)) and origin.is_statistic:
            self._numbers.add(number)

    def after(
        self,
        name: str,
        where: str,
        result: torch.Tensor,
        operands: list[torch.Tensor],
        arguments: dict[int | str, Any],
        inherited: Applied,
        drew: bool,
    ) -> dict[str, Any]:
        """The fields for the origin of `result`. `arguments` are by position or name."""
        origins = [(t, o) for t in operands if (o := self._origin_of(t)) is not CONSTANT]
        if not origins or any(tensor.is_nested for tensor in (result, *operands)):
            return {}
        dim = arguments.get("dim", arguments.get(1))
        keeps_rows = result.shape[:1] == operands[0].shape[:1] and not (
            type(dim) is int and dim == 0
        )
        if name in _OF_COLUMNS or (_REDUCTIONS.fullmatch(name) and not keeps_rows):
            return {"is_statistic": True}
        taken = [tensor for tensor, origin in origins if origin and origin.is_statistic]
        rows = [t.numel() for t, origin in origins if not (origin and origin.is_statistic)]
        size = min(result.numel(), max(rows, default=0))
        if not drew and any(size <= statistic.numel() for statistic in taken):
            return {"is_statistic": True}
        numbers = [
            repr(n) for n in arguments.values() if isinstance(n, float) and n in self._numbers
        ]
        digest = " ".join([*map(_digest, taken), *numbers])
        own = {f"at {where} ({name.strip('_')})": digest} if digest else {}
        return {"statistics": inherited | own}

    def in_dataset(self, value: object, name: str = "", depth: int = 0) -> Applied:
        """Those in a dataset's tensors, and those that it holds, to apply them unseen."""
        if isinstance(value, torch.Tensor):
            origin = self._origin_of(value)
            if origin and origin.is_statistic and value.is_floating_point():
                return {f"in the dataset's {name}": _digest(value)}
            return origin.statistics if origin else {}
        if depth == _DEEPEST:
            return {}
        if isinstance(value, list):  # of examples, or of datasets
            return common(self.in_dataset(end, name, depth + 1) for end in value[:1] + value[-1:])
        found: Applied = {}
        for key, part in itertools.islice(_parts_of(value, name), _MOST_ATTRIBUTES):
            found |= self.in_dataset(part, key, depth + 1)
        return found

    def prepared_in(self, value: object, depth: int = 0) -> Iterator[Ingredient]:
        """A dataset's tensors that are statistics, or that one went into."""
        if isinstance(value, torch.Tensor):
            origin = self._origin_of(value)
            if origin and (origin.is_statistic or origin.statistics):
                yield value, origin
        elif depth < _DEEPEST:
            for _, part in itertools.islice(_parts_of(value, ""), _MOST_ATTRIBUTES):
                yield from self.prepared_in(part, depth + 1)


def inherited_from(parents: list[Origin | None], joins_rows: bool) -> Applied:
    """Where rows are joined, a statistic that only some of them have is that example's own."""
    each = [parent.statistics if parent else {} for parent in parents if parent is not CONSTANT]
    return common(each) if joins_rows else {k: v for one in each for k, v in one.items()}


def common(each: Iterable[Applied]) -> Applied:
    first, *others = list(each) or [{}]
    return {k: v for k, v in first.items() if all(other.get(k) == v for other in others)}


def _parts_of(value: object, name: str) -> Iterable[tuple[str, object]]:
    if isinstance(value, tuple):
        return ((name, part) for part in value)
    with contextlib.suppress(AttributeError):
        value = value if isinstance(value, dict) else object.__getattribute__(value, "__dict__")
    return ((str(key), part) for key, part in value.items()) if isinstance(value, dict) else ()


def _digest(tensor: torch.Tensor) -> str:
    local = local_part(tensor)
    return str(fingerprint(local.values)["digest"]) if local else ""
