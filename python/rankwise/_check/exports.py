"""Tensors that NumPy or Python may have computed from a step's own rows.

Those operations are not seen, so only their order tells: rows leave torch, and a tensor comes back.
"""

from collections import deque
from collections.abc import Collection

from rankwise._check.origins import CONSTANT, Origin, next_serial

_MOST_KEPT = 16


class Exports:
    def __init__(self) -> None:
        self._latest: deque[Origin] = deque(maxlen=_MOST_KEPT)
        self._latest_draw = self._latest_draw_in_torch = self._first_load = 0

    def add(self, origin: Origin | None) -> None:
        if origin is not None and origin is not CONSTANT:
            self._latest.append(Origin(parents=[origin], is_computed=origin.is_computed))

    def drew(self) -> None:
        self._latest_draw = next_serial()

    def drew_in_torch(self) -> None:
        self._latest_draw_in_torch = next_serial()

    def loaded(self) -> None:
        self._first_load = self._first_load or next_serial()

    def is_made_without_draws(self, source: Origin) -> bool:
        """Whether it came from outside torch, in a loop over a DataLoader that has not drawn."""
        has_drawn = max(self._latest_draw, self._latest_draw_in_torch) >= self._first_load
        is_taken = source.lookup or source.slices
        return not (has_drawn or is_taken) and _is_imported_after(source, self._first_load)

    def has_drawn_since(self, used: Collection[Origin]) -> bool:
        """Whether Python or NumPy has, since the first of these was made."""
        return any(origin.serial < self._latest_draw for origin in used)

    def may_have_made(self, source: Origin, used: Collection[Origin]) -> bool:
        """`used` are the step's earlier sources."""
        start = min((origin.serial for origin in used), default=source.serial)
        for export in self._latest:
            if export.serial <= start:
                continue
            if export.is_computed or any(at in used for at in export.within_batch()):
                return _is_imported_after(source, export.serial)
        return False


def _is_imported_after(source: Origin, serial: int) -> bool:
    def is_later(at: Origin) -> bool:
        return at.serial > serial and not (at.drew or at.is_loaded or at.is_computed)

    later = filter(is_later, source.lineage(is_later))
    return any(not at.parents or None in at.parents for at in later)
