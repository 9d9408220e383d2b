"""The candidate's values, as tensors of the reference's own shapes."""

import dataclasses
import functools
from typing import Any

import torch

from rankwise import _core
from rankwise._check.batches import Columns
from rankwise._check.settings import Settings
from rankwise._host_memory import from_host_memory, in_host_memory
from rankwise._rank import rank_and_world


class Follower:
    """In a run that does not follow, it has nothing."""

    def __init__(self, settings: Settings) -> None:
        self.is_on = settings.follows
        self.store = settings.store
        self._settings = settings
        self._sources: dict[int, dict[str, Columns]] = {}

    def has_source(self, name: str) -> bool:
        if not self.is_on:
            return False
        # Data may be made before the process group, and so before the rank is known.
        if (rank := _rank()) not in self._sources:
            self._sources[rank] = self._of(rank).sources()
        return name in self._sources[rank]

    def columns(self, name: str) -> Columns:
        """Of a source that it has."""
        return self._sources[_rank()][name]

    def source(self, name: str, index: int) -> torch.Tensor | None:
        return _tensor(self._of(_rank()).source(name, index))

    def state(self, name: str, step: int) -> torch.Tensor | None:
        """Nothing if that step left it alone."""
        return _tensor(self._of(_rank()).state(name, step)) if self.is_on else None

    def keeps_own(self, name: str, step: int, own: torch.Tensor) -> bool:
        """Whether the candidate holds the same buffer in another form, as a tally on each rank."""
        return bool(self._of(_rank()).keeps_own(name, step, in_host_memory(own)))

    def optimizer_state(self, name: str, slot: str, shape: torch.Size) -> torch.Tensor | None:
        return _tensor(self._of(_rank()).optimizer_state(name, slot, shape))

    def recorded(self, name: str, role: str, step: int) -> torch.Tensor | None:
        return _tensor(self._of(_rank()).recorded(name, role, step)) if self.is_on else None

    def sketch_pieces(
        self, name: str, slot: str, step: int, values: torch.Tensor
    ) -> list[torch.Tensor]:
        """Of a slot of optimizer state, cut as each of the candidate's ranks holds it."""
        sums = self._of(_rank()).sketch_pieces(name, slot, step, in_host_memory(values))
        return [torch.tensor(sketch, dtype=torch.float64, device="cpu") for sketch in sums]

    def is_optimized(self, name: str, step: int) -> bool:
        """Whether the reference's optimizer is going to take that gradient."""
        return self.is_on and bool(self._of(_rank()).is_optimized(name, step))

    def gradient(self, name: str, step: int) -> tuple[torch.Tensor | None, float]:
        """With what clipping multiplied it by."""
        reply = self._of(_rank()).gradient(name, step) if self.is_on else None
        return _tensor(reply), float(reply["scale"] or "nan") if reply else 1

    def settings(self, name: str, step: int, own: dict[str, Any]) -> dict[str, float]:
        """Those that take the place of the reference's `own`."""
        return (self.is_on and self._of(_rank()).settings(name, step, own)) or {}

    def begin_pass(self, step: int, rows: torch.Tensor | None, keys: list[float]) -> dict[str, Any]:
        """What `DrawJoiner` says of these rows, or nothing if they are not the candidate's."""
        values = None if rows is None else in_host_memory(rows)
        return self._of(_rank()).begin_pass(step, values, keys) or {}

    def draw(self, request: dict[str, Any]) -> tuple[torch.Tensor | None, dict[str, Any]]:
        """With the other fields of `Draw`, in src/checker/check/draws.h."""
        reply = self._of(_rank()).draw(request)
        return _tensor(reply), reply or {"is_guess": True}

    @functools.cache  # noqa: B019 (there is one, for the life of the process)
    def _of(self, rank: int) -> _core.Follower:
        return _core.Follower(dataclasses.asdict(self._settings), rank)


def _rank() -> int:
    return (rank_and_world() or (0, 1))[0]


def _tensor(reply: dict[str, Any] | None) -> torch.Tensor | None:
    return None if reply is None else from_host_memory(reply)
