"""Finds the step of an unbroken run at which another run resumes it."""

import torch

from rankwise._check.log import sketch_of
from rankwise._check.models import Models
from rankwise._check.settings import Settings

_PATIENCE = 50
"""Steps for which the weight may come no nearer."""
_NEAR = 0.1
"""Of one update. Another layout's checkpoint has drifted by rounding."""


class Seek:
    def __init__(self, settings: Settings, models: Models) -> None:
        self._settings, self._models = settings, models
        self._sought = torch.tensor(settings.sought["sketch"], dtype=torch.float64, device="cpu")
        self._before: torch.Tensor | None = None
        self._nearest = (float("inf"), 0)

    def after_step(self, step: int) -> None:
        name = self._settings.sought["name"]
        piece = next(held.values() for held in self._models.held() if held.name == name)
        assert piece is not None
        sketch = sketch_of(piece.values)
        distance = float(torch.dist(sketch, self._sought))
        self._nearest = min(self._nearest, (distance, step))
        if self._before is not None and distance <= _NEAR * torch.dist(sketch, self._before):
            self._settings.signal("found", str(step))
        elif step - self._nearest[1] < _PATIENCE:
            self._before = sketch
            return
        self._nearest, self._before = (float("inf"), step), None
        self._settings.signal("rank-0.done", "1")
