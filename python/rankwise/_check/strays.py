"""Logs tensors that are free to differ between runs, but are neither rows nor state."""

from collections.abc import Collection

from rankwise._check.ledger import Ledger
from rankwise._check.log import Log
from rankwise._check.origins import Origin, next_serial
from rankwise._check.trails import Trails


class Strays:
    def __init__(self, log: Log, ledger: Ledger, trails: Trails) -> None:
        self._log, self._ledger, self._trails = log, ledger, trails
        self._data: list[Origin] = []
        """What this step has used."""
        self._at_backward: dict[Origin, None] = {}
        """Its draws for the rows, which a given gradient or a hook may bring into backward."""
        self._latest_use = self._end_of_last_step = 0
        """As serials. A step's batch is made before the step before it is finished."""

    def use(self, origin: Origin) -> None:
        self._data.append(origin)
        self._latest_use = next_serial()

    def before_backward(self, rows: int) -> None:
        def is_of_this_step(at: Origin) -> bool:
            return at.is_drawn and at.serial > self._end_of_last_step

        for origin in filter(is_of_this_step, self._ledger.drawn_and_kept()):
            for at in filter(is_of_this_step, origin.lineage(is_of_this_step)):
                if at.drew and at.has_rows(rows):
                    self._at_backward[at] = None

    def finish_step(self, sources: Collection[Origin]) -> None:
        if self._data and not self._end_of_last_step:
            self._log_kept_draws(sources)
            self._log_early_statistics(sources)
        self._log_draws(sources)
        self._data, self._at_backward, self._end_of_last_step = [], {}, self._latest_use

    def _log_draws(self, sources: Collection[Origin]) -> None:
        """Those of this step that reach a pass or its loss by way of no source."""
        for origin in self._data:
            for at in origin.lineage(lambda at: at.is_drawn and at not in sources):
                if at.drew and at not in sources and at.serial > self._end_of_last_step:
                    self._log.fact("stray_draw", where=at.place.where, draws=sorted(at.draws))
        used = {digest for origin in (*sources, *self._data) for digest in origin.draws}
        for at in self._at_backward:
            if at.draws.isdisjoint(used):
                draws = sorted(at.draws)
                self._log.fact("stray_draw", where=at.place.where, draws=draws, may_be_data=True)

    def _log_kept_draws(self, sources: Collection[Origin]) -> None:
        followed = {digest for source in sources for digest in source.draws}
        for origin in self._ledger.drawn_and_kept():
            is_early = origin.serial < self._latest_use and not origin.is_from_a_model
            if is_early and origin.draws.isdisjoint(followed):
                shapes = [list(values.shape) for values in origin.values]
                self._log.fact(
                    "kept_draw", where=origin.place.where, shapes=shapes, draws=sorted(origin.draws)
                )

    def _log_early_statistics(self, sources: Collection[Origin]) -> None:
        """Those of batches that the first step does not train on."""
        for place, origins in self._trails.early_statistics.items():
            behind = (at for it in filter(None, origins) for at in it.lineage(lambda at: True))
            if not any(at in sources for at in behind):
                self._log.fact("early_statistic", where=place.where)
        self._trails.early_statistics.clear()
