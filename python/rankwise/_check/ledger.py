"""Keeps the origin of each tensor that a program makes outside its models.

In the reference, it puts the candidate's rows in the place of those that are sources.
"""

import weakref
from collections import Counter
from collections.abc import MutableMapping
from typing import Any, Protocol

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from rankwise import _torch
from rankwise._check import batches
from rankwise._check.examples import Examples
from rankwise._check.exports import Exports
from rankwise._check.follower import Follower
from rankwise._check.loop import Loop
from rankwise._check.origins import CONSTANT, Fetch, Origin
from rankwise._check.places import Place, here
from rankwise._check.statistics import Statistics, inherited_from
from rankwise._check.trails import Trails
from rankwise._program.storages import sampled_digest, storage_of
from rankwise._program.tensors import map_tensors

_MOST_COPIED = 1 << 22


class DrawListener(Protocol):
    def drew_data(self, site: str, distribution: str) -> None: ...
    def followed_draw(self, values: torch.Tensor, distribution: str) -> None: ...


class Ledger:
    def __init__(
        self, loop: Loop, listener: DrawListener, trails: Trails, follower: Follower
    ) -> None:
        self.statistics = Statistics(self.origin_of)
        self.exports = Exports()
        self.unjoined: set[str] = set()
        """Lines whose batch has a tensor that could not be replaced."""
        self.unbatched: set[str] = set()
        """Lines whose batch was replaced, and may be a single example."""
        self.with_numbers: set[str] = set()
        """Lines whose batch was replaced, but for a single number."""
        self._loop, self._listener, self._trails, self._follower = loop, listener, trails, follower
        self._origins: MutableMapping[torch.Tensor, Origin] = WeakIdKeyDictionary()
        self._viewing: weakref.WeakKeyDictionary[Any, weakref.WeakSet[Origin]]
        self._viewing = weakref.WeakKeyDictionary()
        self._counts: Counter[str] = Counter()
        self._assigned: MutableMapping[torch.Tensor, dict[str, str]] = WeakIdKeyDictionary()
        """The names that each site has given a tensor by assigning to it, since it was used."""

    def __getitem__(self, tensor: torch.Tensor) -> Origin:
        return self._origins[tensor]

    def __setitem__(self, tensor: torch.Tensor, origin: Origin) -> None:
        self._origins[tensor] = origin

    def noted(self, tensor: torch.Tensor) -> Origin | None:
        """Unlike `origin_of`, it infers nothing from what the tensor is."""
        return self._origins.get(tensor)

    def forget(self, tensor: torch.Tensor) -> None:
        self._origins.pop(tensor, None)
        self._assigned.pop(tensor, None)

    def origin_of(self, tensor: torch.Tensor) -> Origin | None:
        if _torch.is_dtensor(tensor) and not isinstance(tensor, nn.Parameter):
            return self._origins.get(tensor) or self.origin_of(_torch.local_tensor(tensor))
        if origin := self._origins.get(tensor):
            return origin
        if (inner := _torch.transformed_input(tensor)) is not None:
            return self.origin_of(inner)
        if tensor.requires_grad:
            return Origin(is_computed=True)
        is_state = isinstance(tensor, nn.Parameter) or self._loop.is_state(tensor)
        return CONSTANT if is_state else None

    def drawn_and_kept(self) -> list[Origin]:
        """Of the tensors with random numbers that the program holds, other than as its state."""
        return [
            origin
            for tensor, origin in list(self._origins.items())
            if origin.is_drawn and not self._loop.is_state(tensor)
        ]

    def is_data(self, tensor: torch.Tensor) -> bool:
        if self._loop.is_state(tensor):
            return False
        origin = self.origin_of(tensor)
        return tensor.dim() > 0 and (
            origin is None or (origin is not CONSTANT and bool(origin.values or origin.parents))
        )

    def loaded(
        self, batch: Any, dataset: object, fetch: Fetch, listed_rows: int, is_one_example: bool
    ) -> Any:
        """Takes a DataLoader's batch, and returns what the program gets.

        `listed_rows` counts its examples if they may lie in lists, and is 0 if not.
        """
        place = Place("DataLoader", here().where)
        name = self.count(place)
        self.exports.loaded()
        examples = Examples(batch, listed_rows)
        folded = examples.folded
        if self._follower.has_source(name):
            if batches.has_a_number(folded):
                self.with_numbers.add(place.where)
            if batches.has_unreadable(batch) or examples.are_left_out:
                self.unjoined.add(place.where)
            if is_one_example:
                self.unbatched.add(place.where)
            folded = batches.with_other_rows(
                folded,
                lambda index, own: batches.renumbered(self._theirs(name, index, own, place), own),
                self._follower.columns(name),
            )
            batch = examples.unfold(folded, self._follower.store)
        tensors = [tensor for _, tensor in batches.tensors_of(batch)]
        self._trails.loaded(tensors)
        found = batches.tensors_of(folded)
        origin = Origin(
            place,
            name,
            paths=[path for path, _ in found],
            columns=batches.columns_of(folded),
            examples=examples,
            fetch=fetch,
            prepared=list(self.statistics.prepared_in(dataset)),
            statistics=self.statistics.in_dataset(dataset),
        )
        self._note([tensor for _, tensor in found], origin)
        self._origins.update((tensor, origin) for tensor in tensors)
        return batch

    def imported(self, array: torch.Tensor) -> None:
        if statistic := self.statistics.behind(array):
            self._origins[array] = Origin(parents=[statistic], is_statistic=True)

    def made(
        self,
        tensor: torch.Tensor,
        place: Place,
        drawn_from: str | None = None,
        is_assigned: bool = False,
        **fields: Any,
    ) -> torch.Tensor:
        """Takes a tensor that may be a source, and returns what the program gets.

        `drawn_from` is None unless the operation drew.
        """
        name = self._name_of_assignment(tensor, place) if is_assigned else self.count(place)
        if tensor.dim() > 0 and self._follower.has_source(name):
            tensor = self._theirs(name, 0, tensor, place)
            if drawn_from is not None:
                self._listener.followed_draw(tensor, drawn_from)
        if drawn_from is not None:
            self._listener.drew_data(place.site, drawn_from)
            fields |= {"drew": True, "draws": frozenset({sampled_digest(tensor)})}
        distributions = {place.site: drawn_from} if drawn_from else {}
        self._note([tensor], Origin(place, name, distributions=distributions, **fields))
        return tensor

    def computed(
        self,
        result: Any,
        operands: list[torch.Tensor],
        drawn_from: str | None,
        is_order: bool = False,
    ) -> Any:
        """Takes what a model returned, which is data only if it was sampled."""
        parents = [self.origin_of(tensor) for tensor in operands if tensor.dim() > 0]

        def note(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.requires_grad:
                return tensor
            if drawn_from is not None:
                return self.made(
                    tensor, here(), drawn_from, parents=parents, is_computed=True, is_fresh=True
                )
            statistics = inherited_from(parents, joins_rows=False)
            self._origins[tensor] = Origin(
                parents=parents, is_computed=True, is_order=is_order, statistics=statistics
            )
            return tensor

        return map_tensors(note, result)

    def keep_values(self, tensor: torch.Tensor) -> None:
        if (storage := storage_of(tensor)) is None:
            return
        for origin in self._viewing.pop(storage, ()):
            if origin.is_loaded or sum(map(torch.numel, origin.values)) <= _MOST_COPIED:
                origin.freeze()
            else:
                origin.values = []

    def count(self, place: Place) -> str:
        self._counts[place.site] += 1
        return f"{place.site}#{self._counts[place.site]}"

    def end_assignments(self) -> None:
        self._assigned.clear()

    def _name_of_assignment(self, tensor: torch.Tensor, place: Place) -> str:
        """A loop over the rows counts once, since it is longer where the rows are followed."""
        names = self._assigned.setdefault(tensor, {})
        if place.site not in names:
            names[place.site] = self.count(place)
        return names[place.site]

    def _theirs(self, name: str, index: int, own: torch.Tensor, place: Place) -> torch.Tensor:
        theirs = self._follower.source(name, index)
        if theirs is None:
            self.unjoined.add(place.where)
            return own
        return theirs.to(own.device, own.dtype).requires_grad_(own.requires_grad)

    def _note(self, tensors: list[torch.Tensor], origin: Origin) -> None:
        for tensor in tensors:
            self._origins[tensor] = origin
            if tensor.dim() > 0 and (storage := storage_of(tensor)) is not None:
                if not _torch.is_dtensor(tensor):
                    origin.values.append(tensor.detach())
                self._viewing.setdefault(storage, weakref.WeakSet()).add(origin)
