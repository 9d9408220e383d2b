"""Follows into later tensors what is never followed itself: early batches, and plain numbers."""

import itertools
import math
import weakref
from typing import Any

import torch

from rankwise._check.origins import Origin
from rankwise._check.places import Place
from rankwise._program.storages import on_this_rank, storage_of
from rankwise._rank import rank_and_world

_MOST_NUMBERS = 64


class Trails:
    def __init__(self) -> None:
        self.is_setting_up = True
        self.early_statistics: dict[Place, list[Origin | None]] = {}
        """What each was taken of, before training and before the DataLoader had run out."""
        self._of_batches: weakref.WeakSet[Any] = weakref.WeakSet()
        """The storages that a DataLoader's batches went into, unless it has run out since."""
        self._of_numbers: weakref.WeakKeyDictionary[Any, tuple[Place, float]]
        self._of_numbers = weakref.WeakKeyDictionary()
        """Those that an all-reduced number of Python's went into, with where and what that was."""
        self._totals: dict[Place, float] = {}
        """The latest sum over the ranks of a single such number, which Python may use again."""

    def loaded(self, tensors: list[torch.Tensor]) -> None:
        if self.is_setting_up:
            self._of_batches |= (it for it in map(storage_of, tensors) if it is not None)

    def loader_ran_out(self) -> None:
        self._of_batches.clear()
        self.early_statistics.clear()

    def took_statistic(
        self, place: Place, operands: list[torch.Tensor], origins: list[Origin | None]
    ) -> None:
        if not self.is_setting_up:
            return
        # One of other statistics, as a total of token counts, is of the batches that those are of.
        rows = [
            origin
            for tensor, origin in zip(operands, origins, strict=True)
            if self.is_of_batches(tensor) and not (origin and origin.is_statistic)
        ]
        if rows:
            self.early_statistics[place] = rows

    def is_of_batches(self, tensor: torch.Tensor) -> bool:
        return storage_of(tensor) in self._of_batches

    def reduced_number(self, tensor: torch.Tensor, place: Place) -> None:
        if (storage := storage_of(tensor)) is not None and 0 < tensor.numel() <= _MOST_NUMBERS:
            values = on_this_rank(tensor).flatten().tolist()
            digest = sum(abs(value) * (1 + at) ** 0.5 for at, value in enumerate(values))
            self._of_numbers[storage] = place, float(digest)
            if len(values) == 1:
                self._totals[place] = float(digest)

    def gathered_objects(self, objects: list[Any], place: Place) -> None:
        if all(type(it) in (int, float) for it in objects):
            self._totals[place] = float(sum(objects))

    def totals_among(self, numbers: list[float]) -> list[tuple[Place, float]]:
        """Those that are one of `numbers` or its inverse, as they are or as the ranks' mean."""
        if not self._totals:
            return []
        world = (rank_and_world() or (0, 1))[1]
        return [
            (place, total)
            for place, total in self._totals.items()
            for number, ranks in itertools.product(numbers, (1, world))
            if math.isclose(number * ranks, total) or math.isclose(number * total, ranks)
        ]

    def numbers_in(self, tensors: list[torch.Tensor]) -> list[tuple[Place, float]]:
        storages = map(storage_of, tensors if self._of_numbers else ())
        return [self._of_numbers[it] for it in storages if it in self._of_numbers]

    def pass_on(self, results: list[torch.Tensor], operands: list[torch.Tensor]) -> None:
        for number in self.numbers_in(operands)[:1]:
            storages = (storage_of(it) for it in results if not it.requires_grad)
            self._of_numbers.update({it: number for it in storages if it is not None})
        if self.is_setting_up and any(map(self.is_of_batches, operands)):
            self.loaded(results)
