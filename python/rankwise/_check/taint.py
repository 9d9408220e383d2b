"""Which memory holds values that came of random numbers. Only such weights are free to differ."""

import weakref
from typing import Any

import torch

from rankwise import _torch
from rankwise._host_memory import has_memory

_OVERWRITES = {"copy_", "zero_", "fill_", "constant_"}


def storage_of(tensor: torch.Tensor) -> Any:
    """None for a tensor that has no plain memory."""
    if _torch.is_dtensor(tensor):
        tensor = _torch.local_tensor(tensor)
    is_plain = tensor.layout == torch.strided and not _torch.is_wrapper(tensor)
    if not is_plain or torch.nn.parameter.is_lazy(tensor) or tensor.is_nested:
        return None
    return tensor.untyped_storage() if has_memory(tensor) else None


class Taint:
    def __init__(self) -> None:
        self._random: weakref.WeakSet[Any] = weakref.WeakSet()

    def is_random(self, tensor: torch.Tensor) -> bool:
        return (storage := storage_of(tensor)) is not None and storage in self._random

    def mark(self, tensor: torch.Tensor) -> None:
        if (storage := storage_of(tensor)) is not None:
            self._random.add(storage)

    def after_operation(
        self, results: list[torch.Tensor], operands: list[torch.Tensor], drew: bool
    ) -> None:
        if results and (drew or any(map(self.is_random, operands))):
            for result in results:
                if all(result is not operand for operand in operands):
                    self.mark(result)

    def after_write(self, name: str, operands: list[torch.Tensor], drew: bool) -> None:
        target, *others = operands
        storage = storage_of(target) if name in _OVERWRITES else None
        if drew or any(map(self.is_random, others)):
            self.mark(target)
        elif storage is not None and target.numel() * target.itemsize >= storage.nbytes():
            self._random.discard(storage)
