"""Finds the sources of the data that a step uses, and logs them."""

from dataclasses import asdict, dataclass, field

import torch

from rankwise import _torch
from rankwise._check.ledger import Ledger
from rankwise._check.log import Log
from rankwise._check.origins import (
    CONSTANT,
    Origin,
    batch_lengths,
    ingredients_of,
    lookups_of,
    operands_of,
    sources_of,
    unique,
)
from rankwise._check.places import Place, here
from rankwise._check.settings import Settings
from rankwise._check.strays import Strays
from rankwise._check.taint import Taint
from rankwise._host_memory import fingerprint

_MOST_MICROBATCHES = 256
_LARGEST_TABLE = 1 << 22
_LARGEST_HEAD = 1 << 16


@dataclass
class _Use:
    label: str
    """Of the call that used it, which is the same for each microbatch."""
    is_input: bool
    is_per_row: bool = True
    has_rows: bool = True
    """Whether it has as many as the batch."""
    may_be_drawn: bool = False
    may_be_derived: bool = False
    """From the step's other data, outside torch."""
    is_after_plain_draw: bool = False
    is_prepared_outside: bool = False
    whole: list[Origin] = field(default_factory=list)
    """The sources of the tensor that it was split from."""


class Sources:
    def __init__(
        self, settings: Settings, log: Log, ledger: Ledger, taint: Taint, strays: Strays
    ) -> None:
        self._log, self._ledger, self._taint, self._strays = log, ledger, taint, strays
        self._is_logged = not settings.follows
        self._is_followed, self._store = settings.role == "candidate", settings.store
        self._sites = frozenset(settings.source_sites)
        self._drawing_sites: set[str] = set()
        self._uses: dict[Origin, _Use] = {}
        self._lengths: set[int] = set()
        """Of the batches behind the latest pass."""
        self._pieces: dict[tuple[str, int], list[int]] = {}
        """The lengths of the inputs that were cut from so many rows, by the call that took them."""

    def use(self, tensor: torch.Tensor, path: str, rows: int, is_input: bool) -> torch.Tensor:
        """Takes data that enters a model or its loss, and returns what the program gets."""
        self._ledger.end_assignments()
        place = here()
        label = f"{place.site}:{path}"
        origin = self._ledger.origin_of(tensor)
        if origin is None or origin is CONSTANT:
            tensor = self._ledger.made(tensor, Place(label, place.where), paths=[path])
            origin = self._ledger.origin_of(tensor)
        assert origin is not None
        draws = (at for at in origin.within_batch() if at.drew)
        self._drawing_sites.update(at.place.site.rpartition(":")[0] for at in draws)
        if is_input and self._log.is_checked:
            for at in origin.within_batch():
                if at.slices and at.values:
                    self._pieces.setdefault((label, at.cut_length), []).append(len(at.values[0]))
        if self._is_logged and self._log.is_checked:
            if is_input:
                self._lengths = batch_lengths(origin, rows)
            found = sources_of(origin, self._lengths | {rows}, self._sites)
            if not found and origin.values and not origin.is_derived():
                self._add(origin, _Use(label, is_input, len(tensor) % max(rows, 1) == 0, False))
            self._strays.use(origin)
            for i, source in enumerate(found):
                self._add(source, _Use(f"{label}:{i}", is_input))
        return tensor

    def has_drawn_at(self, place: Place) -> bool:
        """Whether what was drawn there has been data before."""
        return place.site in self._drawing_sites

    def _add(self, source: Origin, use: _Use) -> None:
        if source in self._uses:
            self._uses[source].is_input |= use.is_input
            return
        use.may_be_drawn = not source.is_statistic and any(map(self._may_be_drawn, source.values))
        use.may_be_derived = self._ledger.exports.may_have_made(source, self._uses)
        use.is_after_plain_draw = self._ledger.exports.has_drawn_since(self._uses)
        use.is_prepared_outside = self._ledger.exports.is_made_without_draws(source)
        source.freeze()  # a model may change its input
        self._uses[source] = use
        parent = source.parents[0] if source.parents else None
        is_split = 0 < source.slices <= _MOST_MICROBATCHES and source.place.site not in self._sites
        if is_split and parent and _is_piece(source):
            use.whole = sources_of(parent, [source.cut_length], self._sites)

    def _may_be_drawn(self, tensor: torch.Tensor) -> bool:
        """What Python draws is not seen, and is as a rule a list of indices."""
        are_indices = not tensor.is_floating_point() and tensor.numel() > 1
        return are_indices or self._taint.is_random(tensor)

    def finish_step(self) -> None:
        while self._join_microbatches():
            pass
        for source, use in self._uses.items():
            if source.values:
                lookups = lookups_of(source, len(source.values[0]), self._uses)
                tables = [
                    o.lookup for o in lookups if o.lookup and o.lookup[0].numel() <= _LARGEST_TABLE
                ]
                operands = operands_of(source, len(source.values[0]))
                if source.examples and self._is_followed:
                    source.examples.save(self._store)
                self._log.add(
                    "source",
                    source.name,
                    tensors=[self._log.store(tensor) for tensor in source.values],
                    paths=source.paths,
                    columns=source.columns,
                    site=source.place.site,
                    where=source.place.where,
                    cut_from=[origin.place.site for origin in source.cut_from()],
                    is_loaded=source.is_loaded,
                    is_reworked=self._is_reworked(source),
                    is_sent=source.is_sent,
                    is_broadcast=source.is_broadcast,
                    table=source.table(),
                    fetch=asdict(source.fetch) if source.fetch else {},
                    ingredients=self._store_ingredients(source),
                    operands=[fingerprint(operand.values[0])["digest"] for operand in operands],
                    tables=[fingerprint(table.detach())["digest"] for table, _ in tables],
                    # A table that has a row for each of the rank's examples is rightly its own.
                    may_be_by_example=all(
                        len(torch.unique(ids)) == ids.numel() for _, ids in tables
                    )
                    and not any(o.is_drawn for o in lookups),
                    is_drawn=source.is_drawn,
                    draws=sorted(source.draws),
                    may_be_drawn=source.is_drawn or use.may_be_drawn,
                    may_be_derived=use.may_be_derived,
                    is_after_plain_draw=use.is_after_plain_draw,
                    is_prepared_outside=use.is_prepared_outside,
                    is_from_a_model=source.is_from_a_model,
                    distributions=source.distributions,
                    statistics=source.statistics,
                    use=use.label,
                    is_input=use.is_input,
                    is_per_row=use.is_per_row,
                    has_rows=use.has_rows,
                )
        self._strays.finish_step(self._uses)
        self._uses.clear()
        for (label, rows), lengths in self._pieces.items():
            self._log.fact("pieces", use=label, rows=rows, lengths=lengths)
        self._pieces.clear()
        for where in self._ledger.unjoined:
            text = f"the batch at {where} has a tensor without a row for each example"
            self._log.fact("doubt", text=text, is_of_data=True)
        for where in self._ledger.unbatched:
            text = (
                f"the DataLoader at {where} may yield single examples, and they were joined as if "
                "they were batches. Let it make the batches, with batch_size=1 if need be"
            )
            self._log.fact("doubt", text=text, is_of_data=True)
        for where in self._ledger.with_numbers:
            text = (
                f"the batch at {where} has a single number, such as a count, that is not of the "
                "run's rows. Compute it from the batch's tensors, or give the reference the global "
                "batch size"
            )
            self._log.fact("doubt", text=text, is_firm=True)

    def _is_reworked(self, source: Origin) -> bool:
        """Whether the walk stopped at it, short of the batch or draw that it is computed from."""
        if source.drew or source.slices:
            return False
        if source.is_gathered and source.has_computed_numbers:
            return True
        if source.lookup or source.is_gathered:
            return any(map(_computes_from_a_batch, source.parents[bool(source.lookup) :]))
        return any(
            at.is_loaded or at.drew or at in self._uses
            for at in source.lineage(lambda at: not (at.lookup or at.slices))[1:]
        )

    def _store_ingredients(self, source: Origin) -> list[object]:
        """Those that come of no state, each with the draws that it comes of."""
        return [
            {
                "head": self._log.store(_head_of(values)),
                "shape": list(values.shape),
                "draws": sorted(at.draws if at else ()),
            }
            for values, at in ingredients_of(source, len(source.values[0]))
            if at is not CONSTANT
            and not (at and at.is_from_a_model)
            and not _torch.is_dtensor(values)
        ]

    def _join_microbatches(self) -> bool:
        """Where this rank used all the pieces of a tensor, the source lies behind that."""
        pieces: dict[Origin | None, list[Origin]] = {}
        for source, use in self._uses.items():
            if use.whole:
                pieces.setdefault(source.parents[0], []).append(source)
        joined = {
            piece for found in pieces.values() if len(found) == found[0].slices for piece in found
        }
        uses, self._uses = self._uses, {}
        for source, use in uses.items():
            if source not in joined:
                self._uses.setdefault(source, use)
                continue
            for i, whole in enumerate(unique(use.whole)):
                self._add(whole, _Use(f"{use.label}:{i}", use.is_input))
        return bool(joined)


def _computes_from_a_batch(origin: Origin | None) -> bool:
    """Whether it takes more than to pick it out of a DataLoader's batch."""
    steps = origin.lineage(lambda at: not at.is_fresh) if origin else []
    is_computed = any(at.is_arithmetic or at.place.site.endswith(":sum") for at in steps)
    return is_computed and any(at.is_loaded for at in steps)


def _is_piece(source: Origin) -> bool:
    """Of a split, rather than one slice of many that could be taken."""
    return source.place.site.endswith(("chunk", "split", "split_with_sizes", "unbind"))


def _head_of(table: torch.Tensor) -> torch.Tensor:
    """Its first rows, since it may be a whole dataset."""
    rows = table.detach() if table.dim() else table.detach()[None]
    return rows[: _LARGEST_HEAD * len(rows) // max(rows.numel(), 1) + 1]
