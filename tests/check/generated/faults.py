"""Faults that are planted in a program from outside, drawn from a seed."""

import random
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from generated.programs import STEPS


@dataclass(frozen=True)
class Fault:
    target: str
    kind: str
    step: int
    rank: int | None
    """None for all."""
    tensor: int
    factor: float

    @staticmethod
    def draw(seed):
        numbers = random.Random(f"fault {seed}")
        return Fault(
            target=numbers.choice(["gradient", "gradient", "update", "state", "buffer"]),
            kind=numbers.choice(["scaled", "scaled", "dropped", "stale", "permuted"]),
            step=numbers.randint(1, STEPS),
            rank=numbers.choice([None, None, 0, 1]),
            tensor=numbers.randrange(1000),
            factor=1 + numbers.choice([-0.9, 1]) * 10 ** numbers.uniform(-5, 0),
        )


class Planter:
    """Plants a fault, and writes the tensor's name and its relative L2 error to `file`."""

    def __init__(self, fault, is_flat, file):
        self._fault, self._is_flat, self._file = fault, is_flat, file
        self._before = self._earlier = None

    def __call__(self, stage, step, model, optimizer):
        fault = self._fault
        name, tensor = self._find(model, optimizer)
        values = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        values = torch.zeros(0) if values is None else values.detach()
        # An update or a buffer's change is what is scaled or dropped; otherwise the tensor is.
        if stage == "backward":
            is_change = fault.target in ("update", "buffer")
            self._before = values.clone() if is_change else None
        if stage != ("backward" if fault.target == "gradient" else "update"):
            return
        base = torch.zeros_like(values) if self._before is None else self._before
        right, change = values.clone(), values - base
        if step == fault.step:
            if fault.rank in (None, dist.get_rank()):
                values.copy_(base + self._spoiled(change))
            self._measure(name, right, values, self._is_sharded(tensor))
        self._earlier = change

    def _spoiled(self, right):
        if self._fault.kind == "scaled":
            return right * self._fault.factor
        if self._fault.kind == "permuted":
            return right.flatten().roll(1).view_as(right)
        is_stale = self._fault.kind == "stale" and self._earlier is not None
        return self._earlier if is_stale else torch.zeros_like(right)

    def _find(self, model, optimizer):
        if self._fault.target == "buffer":
            return "level", model.level
        weights = list(model.named_parameters())
        name, weight = weights[self._fault.tensor % len(weights)]
        if self._fault.target != "state":
            return name, weight.grad if self._fault.target == "gradient" else weight
        state = getattr(optimizer, "optim", optimizer).state.get(weight, {})
        slots = [value for slot, value in state.items() if slot != "step"]
        return name, slots[self._fault.tensor % len(slots)] if slots else None

    def _is_sharded(self, tensor):
        if isinstance(tensor, DTensor):
            return tensor.placements[0].is_shard()
        return self._is_flat and self._fault.target != "buffer"

    def _measure(self, name, right, wrong, is_sharded):
        squares = torch.stack(
            [(wrong - right).double().square().sum(), right.double().square().sum()]
        )
        dist.all_reduce(squares, dist.ReduceOp.SUM if is_sharded else dist.ReduceOp.MAX)
        if dist.get_rank() == 0:
            self._file.write_text(f"{name} {float((squares[0] / squares[1]).sqrt().nan_to_num())}")
