"""Follows the weights from an optimizer's step to the pass in which training goes on with them.

In between, a program may gather them, or for an evaluation swap an average in or merge adapters.
"""

import torch

from rankwise._program.models import AsUpdated
from rankwise._record.digests import Digests
from rankwise._record.models import Models


class Settling:
    def __init__(self, models: Models) -> None:
        """Begins just after the step."""
        self._models = models
        self._as_stepped = AsUpdated()
        for root in models.roots.values():
            self._as_stepped.take(root)
        self._written = Digests()
        self.were_written_as_stepped = False

    def note_written(self, weights: list[tuple[str, torch.Tensor]]) -> None:
        self.were_written_as_stepped = not self.are_touched()
        for name, weight in weights:
            self._written.take(name, weight)

    def are_touched(self) -> bool:
        return any(map(self._as_stepped.is_changed, self._models.roots.values()))

    def are_replaced(self) -> bool:
        return any(map(self._as_stepped.is_replaced, self._models.roots.values()))

    def changed(self) -> list[tuple[str, torch.Tensor]]:
        """Since they were written, or since the last call."""
        weights = ((names[0], weight) for weight, names in self._models.parameters())
        return [(name, weight) for name, weight in weights if self._written.retake(name, weight)]
