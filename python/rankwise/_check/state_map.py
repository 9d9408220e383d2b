"""What adaptors say of where one rank keeps its training state."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from rankwise._check.held import NOWHERE, Placement, Segment
from rankwise._core import Error


class StateMap:
    """An adaptor fills this. Tensors are read flat, in row-major order."""

    def __init__(self) -> None:
        self._stepped: dict[int, Segment] = {}
        self._stored: dict[int, tuple[torch.Size, Segment]] = {}
        self._splits: dict[int, tuple[int, int, int, int]] = {}
        self._names: dict[int, str] = {}
        self._clipping: dict[int, float] = {}

    def stepped(
        self,
        weight: torch.Tensor,
        owner: torch.Tensor | None,
        offset: int = 0,
        begin: int = 0,
        count: int | None = None,
    ) -> None:
        """The optimizer steps `owner` in place of `weight`, or nothing on this rank.

        From `offset` on, `owner` has `count` of the weight's elements, from `begin` on. By default
        those are as many as both have.
        """
        if owner is None:
            self._stepped[id(weight)] = NOWHERE
        else:
            segment = _segment(self._shape_of(weight), owner, offset, begin, count)
            self._stepped[id(weight)] = segment if segment.count else NOWHERE

    def stored(
        self,
        weight: torch.Tensor,
        shape: Iterable[int],
        owner: torch.Tensor,
        offset: int = 0,
        begin: int = 0,
        count: int | None = None,
    ) -> None:
        """Between passes `weight` is a placeholder of another `shape`, and its values lie here."""
        whole = torch.Size(shape)
        self._stored[id(weight)] = whole, _segment(whole, owner, offset, begin, count)

    def split(self, weight: torch.Tensor, dim: int, part: int, parts: int, blocks: int = 1) -> None:
        """`weight` is one of equal `parts` of the model's, of each of its fused `blocks`."""
        if not 0 <= part < parts or blocks < 1 or self._shape_of(weight)[dim] % blocks:
            raise Error(f"there is no part {part} of {parts} in {blocks} equal blocks")
        if parts > 1:
            self._splits[id(weight)] = dim, part, parts, blocks

    def name(self, part: nn.Module | torch.Tensor, name: str) -> None:
        """What the whole model calls a module or weight. A further stage of it is called ""."""
        self._names[id(part)] = name

    def clipped(self, parameters: Iterable[torch.Tensor], norm: Any, limit: float) -> None:
        """The framework has clipped the gradients of what the optimizer steps, from `norm`."""
        if norm is not None and limit > 0 and (factor := limit / (float(norm) + 1e-6)) > 0:
            self._clipping |= dict.fromkeys(map(id, parameters), min(factor, 1.0))

    def _shape_of(self, weight: torch.Tensor) -> torch.Size:
        return self._stored[id(weight)][0] if id(weight) in self._stored else weight.shape


class FilledMap(StateMap):
    """The side that the checker reads."""

    def placement_of(self, weight: torch.Tensor) -> Placement | None:
        if id(weight) not in self._stepped and id(weight) not in self._stored:
            return None
        stored = self._stored[id(weight)][1] if id(weight) in self._stored else None
        return Placement(self._shape_of(weight), self._stepped.get(id(weight), NOWHERE), stored)

    def shard_of(self, weight: torch.Tensor) -> dict[str, Any]:
        """As the fields of a log."""
        if id(weight) not in self._splits:
            return {}
        dim, part, parts, blocks = self._splits[id(weight)]
        whole = list(self._shape_of(weight))
        ranges = [[[0, length]] for length in whole]
        length = whole[dim] // blocks
        begins = range(part * length, whole[dim] * parts, parts * length)
        ranges[dim] = [[begin, begin + length] for begin in begins]
        whole[dim] *= parts
        return {"shard": {"whole": whole, "ranges": ranges, "term": 0}}

    def name_of(self, part: nn.Module | torch.Tensor) -> str | None:
        return self._names.get(id(part))

    def clipping_of(self, parameter: torch.Tensor) -> float | None:
        return self._clipping.get(id(parameter))


def _segment(
    shape: torch.Size, owner: torch.Tensor, offset: int, begin: int, count: int | None
) -> Segment:
    most = max(0, min(shape.numel() - begin, owner.numel() - offset))
    if min(offset, begin) < 0 or not 0 <= (count or 0) <= most:
        raise Error(
            f"{count} elements from {begin} of a weight of {shape.numel()} do not fit from "
            f"{offset} in a tensor of {owner.numel()}"
        )
    return Segment(owner, offset, begin, most if count is None else count)
