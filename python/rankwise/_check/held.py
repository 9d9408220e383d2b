"""A weight or buffer, and where this rank keeps its values, gradient and optimizer state."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from rankwise._program.tensors import local_part


@dataclass(frozen=True)
class Segment:
    """`count` of a weight's elements from `begin` on, which lie in `owner` from `offset` on.

    Both tensors are read in row-major order.
    """

    owner: torch.Tensor
    offset: int
    begin: int
    count: int


NOWHERE = Segment(torch.empty(0, device="cpu"), 0, 0, 0)
"""Of a weight of which this rank has no element."""


@dataclass(frozen=True)
class Placement:
    """Of a weight that a framework has flattened, or given a master copy."""

    shape: torch.Size
    stepped: Segment
    """What the optimizer steps in its place."""
    stored: Segment | None = None
    """Where its values lie, unless the weight itself holds them all."""


@dataclass(frozen=True)
class Piece:
    """A view of what this rank has of a tensor."""

    values: torch.Tensor
    shape: torch.Size
    """Of the tensor; of a DTensor, of its shard."""
    fields: dict[str, Any] = field(default_factory=dict)
    begin: int | None = None
    """If the values are only some consecutive elements, the first of them."""

    @staticmethod
    def of(tensor: Any) -> "Piece | None":
        local = local_part(tensor)
        return None if local is None else Piece(local.values, local.values.shape, local.fields)

    def overwrite(self, values: torch.Tensor | None) -> None:
        """Unseen by autograd, since a graph that has saved it may still be in use."""
        if values is not None and values.shape == self.shape:
            self.values.data.copy_(self.cut_from(values))

    def as_it_lies(self) -> tuple[torch.Tensor, dict[str, Any]]:
        if self.begin is None:
            return self.values, self.fields
        return self.values, {"flat": {"whole": list(self.shape), "begin": self.begin}}

    def in_its_shape(self) -> tuple[torch.Tensor, dict[str, Any]]:
        """With zeros for the elements that it lacks."""
        if self.begin is None:
            return self.values, self.fields
        whole = self.values.new_zeros(self.shape)
        self.cut_from(whole).copy_(self.values)
        return whole, {"span": [self.begin, self.begin + len(self.values)]}

    def cut_from(self, whole: torch.Tensor) -> torch.Tensor:
        if self.begin is None:
            return whole
        return whole.flatten()[self.begin : self.begin + len(self.values)]


@dataclass
class Held:
    role: str
    name: str
    tensor: torch.Tensor
    model: str
    placement: Placement | None = None
    shard: dict[str, Any] = field(default_factory=dict)
    """The fields that say where it lies in the model's, if an adaptor knows."""
    clipping: float | None = None
    """What the framework's own clipping has multiplied its gradient by."""
    aliases: list[str] = field(default_factory=list)
    is_fsdp: bool = False

    @property
    def parameter(self) -> torch.Tensor:
        """What an optimizer holds of it."""
        return self.placement.stepped.owner if self.placement else self.tensor

    def values(self) -> Piece | None:
        if self.placement is None or self.placement.stored is None:
            return Piece.of(self.tensor)
        return self._cut(self.placement.stored.owner, self.placement.stored)

    def master(self) -> Piece | None:
        return self.part_of(self.parameter) if self.placement else None

    def is_misplaced(self) -> bool:
        """Whether what the optimizer is said to step in its place holds other values."""
        values, master = self.values(), self.master()
        if values is None or master is None:
            return False
        own = master.cut_from(values.in_its_shape()[0])
        return not torch.allclose(own, master.values.to(own), 0, 0, equal_nan=True)

    def part_of(self, tensor: torch.Tensor | None) -> Piece | None:
        """Of a tensor that is laid out as `parameter` is."""
        if self.placement is None:
            return Piece.of(tensor)
        stepped = self.placement.stepped
        return self._cut(tensor, stepped) if stepped.count else None

    def slots(self, optimizers: Iterable[Optimizer]) -> dict[str, torch.Tensor]:
        """The tensors that optimizers keep for `parameter`."""
        states = (optimizer.state.get(self.parameter) for optimizer in optimizers)
        return {
            str(slot): value
            for state in states
            if isinstance(state, dict)
            for slot, value in state.items()
            if isinstance(value, torch.Tensor)
        }

    def _cut(self, tensor: torch.Tensor | None, segment: Segment) -> Piece | None:
        assert self.placement is not None
        local, shape = local_part(tensor), self.placement.shape
        if local is None or not local.values.is_contiguous():
            return None
        values = local.values.view(-1)[segment.offset : segment.offset + segment.count]
        if len(values) < segment.count:
            return None
        if segment.count == shape.numel():
            return Piece(values.view(shape), shape)
        return Piece(values, shape, begin=segment.begin)
