"""Which memory holds values that came of random numbers. Only such weights are free to differ."""

import weakref
from typing import Any

import numpy as np
import torch

from rankwise import _torch
from rankwise._host_memory import has_memory

_OVERWRITES = {"copy_", "zero_", "fill_", "constant_", "__setitem__"}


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
        self._fixed: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._drawn_shapes: set[tuple[int, ...]] = set()

    def drew_array(self, shape: tuple[int, ...]) -> None:
        self._drawn_shapes.add(shape)

    def may_be_drawn(self, value: object) -> bool:
        """NumPy's operations are not seen, so an array is known by its shape alone."""
        return isinstance(value, np.ndarray) and value.shape in self._drawn_shapes

    def fixed_elements(self, tensor: torch.Tensor) -> int:
        """How many of a random tensor's elements, at least, were since overwritten with others."""
        storage = storage_of(tensor)
        is_alone = storage is not None and storage.nbytes() == tensor.numel() * tensor.itemsize
        return self._fixed.get(storage, 0) if is_alone else 0

    def is_random(self, tensor: torch.Tensor) -> bool:
        return (storage := storage_of(tensor)) is not None and storage in self._random

    def mark(self, tensor: torch.Tensor) -> None:
        if (storage := storage_of(tensor)) is not None:
            self._random.add(storage)
            self._fixed.pop(storage, None)

    def after_operation(
        self, results: list[torch.Tensor], operands: list[torch.Tensor], drew: bool
    ) -> None:
        if results and (drew or any(map(self.is_random, operands))):
            for result in results:
                if not self.is_random(result) and all(result is not other for other in operands):
                    self.mark(result)

    def after_write(self, name: str, operands: list[torch.Tensor], drew: bool) -> None:
        target, *others = operands
        if drew or any(map(self.is_random, others)):
            return self.mark(target)
        if name not in _OVERWRITES or not self.is_random(target):
            return
        storage, written = storage_of(target), target.numel()
        if name == "__setitem__":
            written = others[-1].numel() if others and others[-1].is_floating_point() else 0
        if written * target.itemsize >= storage.nbytes():
            self._random.discard(storage)
        else:
            self._fixed[storage] = max(written, self._fixed.get(storage, 0))
