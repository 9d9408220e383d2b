"""How a tensor outside the models came to be, and the walk from there back to its batch."""

import itertools
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

import torch

from rankwise._check.batches import Columns
from rankwise._check.examples import Examples
from rankwise._check.places import Place
from rankwise._program.tensors import local_part

_DEEPEST = 100
_MOST_VIEWS = 8
_MOST_DRAWS = 64
_LARGEST_MASK = 1 << 24
_BUFFERS = ("empty_like", "zeros_like", "ones_like")

next_serial = itertools.count().__next__

Ingredient = tuple[torch.Tensor, "Origin | None"]
"""A tensor that goes into batches, and is none itself."""


@dataclass
class Fetch:
    """How a DataLoader came by a batch."""

    indices: list[int]
    """Empty if its dataset has none."""
    drew: bool
    """Other than in its sampler."""
    in_worker: bool
    """Where no draw is seen."""


@dataclass(eq=False)
class Origin:
    """One result of an operation, or one batch of a DataLoader."""

    place: Place = field(default=Place("", ""))
    name: str = ""
    """The site and its count, which are the same in each run of the reference."""
    values: list[torch.Tensor] = field(default_factory=list)
    """None are kept of what a model computed, which is never followed unless it was drawn."""
    paths: list[str] = field(default_factory=lambda: [""])
    columns: Columns = field(default_factory=dict)
    examples: Examples | None = None
    parents: list["Origin | None"] = field(default_factory=list)
    """None for a tensor that no operation was seen to make."""
    is_computed: bool = False
    fetch: Fetch | None = None
    prepared: list[Ingredient] = field(default_factory=list)
    """What the dataset that it was fetched from holds of statistics."""
    is_broadcast: bool = False
    is_sent: bool = False
    """Whether it, or what it comes of, may have been overwritten with another rank's values."""
    drew: bool = False
    draws: frozenset[int] = frozenset()
    """The digests of those that went into it, also through a table. It inherits its parents'."""
    distributions: dict[str, str] = field(default_factory=dict)
    """Of the draws that went into its values, by their sites. It inherits its parents'."""
    is_fresh: bool = False
    """Whether it takes more than its parents to make it again: it drew, or looked rows up."""
    lookup: tuple[torch.Tensor, torch.Tensor] | None = None
    """The table and the indices."""
    slices: int = 0
    """If it is some rows of its parent, how many parts the operation cut that into."""
    cut_length: int = 0
    """And how many rows that parent has."""
    is_order: bool = False
    """Whether it holds positions that were found by sorting or filtering, or some of them."""
    is_arithmetic: bool = False
    is_plain: bool = False
    """Whether it holds numbers of Python's or NumPy's as they came."""
    is_statistic: bool = False
    """Whether it sums up the rows of some data, as a mean does."""
    statistics: dict[str, str] = field(default_factory=dict)
    """The digests of those that went into all its rows, by where they did."""
    is_gathered: bool = False
    """Whether its parents are examples, of which it makes rows."""
    has_computed_numbers: bool = False
    """Whether single numbers that torch has computed went into it. They are no parents."""
    view_rows: frozenset[int] = frozenset()
    """The lengths of its parents, if they are whole batches that it joins end to end."""
    constant_rows: frozenset[int] = frozenset()
    """The lengths of its constant operands, which would not grow with the batch."""
    serial: int = field(default_factory=next_serial)
    """Greater for one that was made later."""
    depth: int = field(init=False)
    is_drawn: bool = field(init=False)
    """Whether torch's random numbers went into it, other than through a table."""
    is_from_a_model: bool = field(init=False)

    def __post_init__(self) -> None:
        given = self.parents[1:] if self.lookup else self.parents
        self.is_drawn = self.drew or any(parent and parent.is_drawn for parent in given)
        self.is_from_a_model = self.is_computed or any(
            parent and parent.is_from_a_model for parent in self.parents
        )
        self.is_sent = any(parent and parent.is_sent for parent in self.parents)
        # Indices only choose among data, but they make the values that they take from a schedule.
        picks_rows = self.lookup and self.parents[0] is not CONSTANT and not self._picks_partners()
        for parent in filter(None, self.parents[:1] if picks_rows else self.parents):
            self.distributions = parent.distributions | self.distributions
        self.draws = self.draws.union(*(parent.draws for parent in self.parents if parent))
        if len(self.draws) > _MOST_DRAWS:
            self.draws = frozenset({hash(self.draws)})
        self.depth = _depth_above(self.parents)
        if self.depth > _DEEPEST + bool(self.lookup or self.slices):
            self._shorten()

    def _shorten(self) -> None:
        """Skips the steps back to its batches, as a solver's. A running total has too many."""

        def is_step(at: Origin) -> bool:
            is_made = at.is_fresh or at.slices or at.lookup or at.is_gathered
            return at is self or (bool(at.parents) and all(at.parents) and not is_made)

        ends: list[Origin | None] = [at for at in self.lineage(is_step) if not is_step(at)]
        ends += [None] * (None in self.parents)
        is_short = len(ends) < _DEEPEST and _depth_above(ends) < _DEEPEST
        self.parents = ends if is_short and not (self.lookup or self.slices) else []
        self.depth = _depth_above(self.parents)

    def _picks_partners(self) -> bool:
        """Whether it looks rows up in a longer batch, as among those of all ranks."""
        table = self.parents[0]
        if not self.lookup or not table or len(self.lookup[0]) <= self.lookup[1].numel():
            return False
        return any(at.is_loaded for at in table.within_batch())

    @property
    def is_loaded(self) -> bool:
        return self.fetch is not None

    def has_rows(self, *lengths: int) -> bool:
        return bool(self.values) and len(self.values[0]) in lengths

    def lineage(self, goes_past: Callable[["Origin"], bool]) -> list["Origin"]:
        """Itself and its ancestors, as far back as those that the walk does not go past."""
        found, pending = {self: None}, [self]
        while pending:
            at = pending.pop()
            for parent in filter(None, at.parents if goes_past(at) else ()):
                pending += [parent] * (parent not in found)
                found[parent] = None
        return list(found)

    def within_batch(self) -> list["Origin"]:
        """Its lineage, back to where the rows were drawn, looked up or cut."""
        return self.lineage(lambda at: not at.is_fresh and not at.slices)

    def is_derived(self) -> bool:
        """Whether the reference must compute it itself, as a model's output or a token count."""
        return self.is_computed or (self.is_statistic and not self.is_gathered)

    def freeze(self) -> None:
        self.values = [tensor.clone() for tensor in self.values]

    def cut_from(self) -> list["Origin"]:
        parent = self.parents[0] if self.slices and self.parents else None
        return [parent, *parent.cut_from()] if parent else []

    def table(self) -> str:
        """The name of what it was sliced from, and at most reshaped or converted since."""
        if wholes := self.cut_from():
            return wholes[-1].name
        is_converted = len(self.parents) == 1 and not self.is_fresh
        return self.parents[0].table() if is_converted and self.parents[0] else ""


def _depth_above(parents: list[Origin | None]) -> int:
    return 1 + max((parent.depth for parent in parents if parent), default=0)


CONSTANT = Origin()
"""Of what the program makes from shapes alone, as `arange(n) + offset`, and of frozen state."""


def view_rows(parts: list[Origin | None], lengths: list[int]) -> frozenset[int]:
    """Empty for examples that a loop collates, or for the buffers that a collective fills."""
    known = [part for part in parts if part and part is not CONSTANT]
    if not 2 <= len(known) == len(parts) <= _MOST_VIEWS or min(lengths) < 2:
        return frozenset()
    if any(part.place.site.endswith(_BUFFERS) for part in known):
        return frozenset()
    first, second = (
        {at for at in part.lineage(lambda at: at.has_rows(*lengths)) if at.has_rows(*lengths)}
        for part in known[:2]
    )
    is_of_a_loop = len({part.place.site for part in known}) == 1 and not first & second
    return frozenset(() if is_of_a_loop else lengths)


def places_rows(constant: torch.Tensor, result: torch.Tensor) -> bool:
    """Whether it numbers a batch's rows or masks pairs of them, and so grows with the batch."""
    local = local_part(constant)
    if not local or not 1 < local.values.numel() <= _LARGEST_MASK:
        return False
    values = local.values
    if values.dim() == 2 and values.shape[1] % len(values) == 0:
        return len(values) > 1 and len(torch.unique(values)) == 2
    is_numbered = values.numel() == len(values) and values.dtype == result.dtype == torch.int64
    return is_numbered and bool((values.flatten().diff() == 1).all())


def are_of_one_batch(table: Origin | None, indices: Origin | None) -> bool:
    """Whether rows are looked up by what was computed from them, as hard negatives are."""
    if table is None or indices is None or (indices.is_drawn and not indices.is_order):
        return False
    if table is CONSTANT and indices.is_order and not indices.is_drawn:  # as a value for each place
        return any(at.is_loaded for at in indices.within_batch())
    batches = {at for at in table.within_batch() if at.is_loaded or at.is_fresh or at.slices}
    if not batches.isdisjoint(indices.within_batch()):
        return True
    # Part of a table's fixed order is a batch, as in a curriculum. Of any other, it is a choice.
    ordered = indices.lineage(lambda at: at.is_order or not (at.is_fresh or at.slices))
    return any(at.is_loaded or indices.is_computed for at in batches.intersection(ordered))


def batch_lengths(origin: Origin, rows: int) -> set[int]:
    """Of a pass's input, and of the batches that it was joined, reshaped, cut or chosen from."""
    lengths = {rows}
    for at in origin.within_batch():
        lengths |= at.view_rows
        if at.lookup and not at.is_fresh:
            lengths.add(len(at.lookup[0]))
    return lengths | _loaded_lengths(sources_of(origin, lengths))


def sources_of(
    origin: Origin, lengths: Collection[int], sites: Collection[str] = ()
) -> list[Origin]:
    """The earliest tensors behind `origin` from which the program could make it again.

    Those are a DataLoader's batches, or else tensors of these `lengths`. The walk stops at `sites`.
    """
    known: dict[Origin, list[Origin]] = {}
    # A loop passes one site many times, and the run has stopped where the walk does by itself.
    stops = set(sites) - {at.place.site for at in sources_of(origin, lengths)} if sites else ()

    def walk(at: Origin | None) -> list[Origin]:
        if at is not None and at not in known:
            known[at] = visit(at)
        return known[at] if at else []

    def visit(at: Origin) -> list[Origin]:
        # The ranks look these rows up for all of them at once, and have only their own indices.
        if sites and at.lookup and at.place.site not in sites and len(at.parents) > 1:
            indices = walk(at.parents[1])
            if indices and all(found.place.site in sites for found in indices):
                return indices
        if at.is_loaded or (at.has_rows(*lengths) and (at.is_fresh or at.place.site in stops)):
            return [at]
        if at.drew:
            return []
        if _joins_drawn_rows(at, lengths):
            return [at]
        below = [walk(parent) for parent in at.parents if parent is not CONSTANT]
        is_slice = at.slices and not any(whole.has_rows(*lengths) for whole in at.cut_from()[:1])
        if is_slice or at.is_gathered or not at.constant_rows.isdisjoint(lengths):
            # What lies behind it has that many rows only by chance, or by a number in the code.
            below = [_of_loaders(found) for found in below]
        if at.has_rows(*lengths) and not at.is_derived() and not (below and all(below)):
            return [at]
        return unique(source for found in below for source in found)

    return walk(origin)


def _joins_drawn_rows(origin: Origin, lengths: Collection[int]) -> bool:
    """Whether it makes a batch of rows for which a loop has drawn, one by one."""
    is_joined = not any(parent and parent.has_rows(*lengths) for parent in origin.parents)
    if not (origin.is_drawn and is_joined and origin.has_rows(*lengths)) or origin.is_derived():
        return False
    steps = origin.lineage(lambda at: at is origin or (at.is_drawn and not at.has_rows(*lengths)))
    return len(origin.parents) > 1 and any(at.drew and not at.has_rows(*lengths) for at in steps)


def _loaded_lengths(sources: list[Origin]) -> set[int]:
    return {len(source.values[0]) for source in sources if source.is_loaded and source.values}


def _of_loaders(sources: list[Origin]) -> list[Origin]:
    """The DataLoaders' batches, and what was made to go with one, such as its noise."""
    lengths = _loaded_lengths(sources)
    return [source for source in sources if source.is_loaded or source.has_rows(*lengths)]


def operands_of(source: Origin, rows: int) -> list[Origin]:
    """What went into `source` by arithmetic, and is no batch: a mean, say, or a projection."""
    found: list[Origin] = []
    pending = [source]
    for at in pending:
        for parent in () if at.is_fresh else filter(None, at.parents):
            if parent.has_rows(rows) and not parent.is_derived():
                pending += [parent] * (parent not in pending)
            elif at.is_arithmetic and parent.values and not sources_of(parent, [rows]):
                found.append(parent)
    return found


def lookups_of(source: Origin, rows: int, used: Collection[Origin]) -> list[Origin]:
    """Those behind `source` whose indices are data themselves, as labels are for class weights."""
    found: list[Origin] = []
    pending = [source]
    for at in pending:
        indices = at.parents[1] if at.lookup and at.parents else None
        if indices and any(origin in used for origin in sources_of(indices, [rows])):
            found.append(at)
        for parent in () if at.is_fresh else filter(None, at.parents):
            pending += [parent] * (parent.has_rows(rows) and parent not in pending)
    return found


def ingredients_of(source: Origin, rows: int) -> list[Ingredient]:
    """Its operands, and the tables from which it is loaded, looked up or cut."""
    found = list(source.prepared)
    found += [(operand.values[0], operand) for operand in operands_of(source, rows)]
    for at in source.within_batch():
        if at.lookup and at.parents:
            found.append((at.lookup[0], at.parents[0]))
        found += [(whole.values[0], whole) for whole in at.cut_from()[-1:] if whole.values]
    return found


def unique(origins: Iterable[Origin]) -> list[Origin]:
    return list(dict.fromkeys(origins))
