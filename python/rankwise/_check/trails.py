"""Follows into later tensors what is never followed itself: early batches, and plain numbers."""

import weakref
from typing import Any

import torch

from rankwise._check.places import Place
from rankwise._check.storages import on_this_rank, storage_of

_MOST_NUMBERS = 64


class Trails:
    def __init__(self) -> None:
        self.is_setting_up = True
        self._of_batches: weakref.WeakSet[Any] = weakref.WeakSet()
        """The storages that a DataLoader's batches went into, unless it has run out since."""
        self._of_numbers: weakref.WeakKeyDictionary[Any, tuple[Place, float]]
        self._of_numbers = weakref.WeakKeyDictionary()
        """Those that an all-reduced number of Python's went into, with where and what that was."""

    def loaded(self, tensors: list[torch.Tensor]) -> None:
        if self.is_setting_up:
            self._of_batches |= (it for it in map(storage_of, tensors) if it is not None)

    def loader_ran_out(self) -> None:
        self._of_batches.clear()

    def is_of_batches(self, tensor: torch.Tensor) -> bool:
        return storage_of(tensor) in self._of_batches

    def reduced_number(self, tensor: torch.Tensor, place: Place) -> None:
        if (storage := storage_of(tensor)) is not None and 0 < tensor.numel() <= _MOST_NUMBERS:
            values = on_this_rank(tensor).flatten().tolist()
            self._of_numbers[storage] = place, float(sum(map(abs, values)))

    def numbers_in(self, tensors: list[torch.Tensor]) -> list[tuple[Place, float]]:
        storages = map(storage_of, tensors if self._of_numbers else ())
        return [self._of_numbers[it] for it in storages if it in self._of_numbers]

    def pass_on(self, results: list[torch.Tensor], operands: list[torch.Tensor]) -> None:
        for number in self.numbers_in(operands)[:1]:
            storages = (storage_of(it) for it in results if not it.requires_grad)
            self._of_numbers.update({it: number for it in storages if it is not None})
        if self.is_setting_up and any(map(self.is_of_batches, operands)):
            self.loaded(results)
