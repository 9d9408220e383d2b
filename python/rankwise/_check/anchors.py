"""What a program computes from its first weights and keeps beside them, as an anchor or a mask.

The reference drew weights of its own, so these must change when it takes the run's.
"""

import weakref
from collections.abc import MutableMapping
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from rankwise._check.held import Held, Piece
from rankwise._check.places import here
from rankwise._program.storages import on_this_rank, storage_of

_OF_OTHER_DRAWS = 0.5
"""A relative distance. Two draws are 1.4 apart, and a run that has only drifted is far nearer."""


class Anchors:
    def __init__(self, is_watching: bool) -> None:
        self.is_watching = is_watching
        self._lines: MutableMapping[torch.Tensor, str] = WeakIdKeyDictionary()
        self._storages: weakref.WeakSet[Any] = weakref.WeakSet()
        self._stale: MutableMapping[torch.Tensor, str] = WeakIdKeyDictionary()

    def pass_on(self, results: list[torch.Tensor], operands: list[torch.Tensor]) -> None:
        if not self.is_watching or not any(map(self._is_of_weights, operands)):
            return
        for result in results:
            if (storage := storage_of(result)) is not None:
                self._storages.add(storage)
                self._lines[result] = here().where

    def leave_out(self, state: list[Held]) -> None:
        """State is followed in its own right."""
        if not self._lines:
            return
        pieces = (piece for held in state for piece in (held.values(), held.master()) if piece)
        storages = {id(storage_of(piece.values)) for piece in pieces}
        storages |= {id(storage_of(held.tensor)) for held in state}
        for tensor in list(self._lines):
            if id(storage_of(tensor)) in storages:
                del self._lines[tensor]

    def follow(self, weight: Piece, theirs: torch.Tensor | None) -> None:
        """Before `weight` takes the run's values. Its copies take them too."""
        if not self._lines or theirs is None or theirs.shape != weight.shape:
            return
        own = weight.values.detach()
        if not own.is_floating_point() or torch.equal(
            own, theirs := weight.cut_from(theirs).to(own)
        ):
            return
        if (own - theirs).norm() > _OF_OTHER_DRAWS * own.norm():
            self._stale.update(self._lines)
        for tensor in list(self._lines):
            copy = on_this_rank(tensor)
            is_alike = copy.shape == own.shape and copy.is_floating_point()
            if is_alike and torch.equal(copy, own.to(copy)):
                copy.data.copy_(theirs)
                self._forget(storage_of(tensor))

    def stale_line(self) -> str | None:
        """Of one that is still kept, and could not be followed."""
        return next(iter(self._stale.values()), None)

    def _forget(self, storage: Any) -> None:
        for tensor in [it for it in self._lines if storage_of(it) is storage]:
            del self._lines[tensor]
            self._stale.pop(tensor, None)

    def _is_of_weights(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, nn.Parameter) or storage_of(tensor) in self._storages
