"""Notes the origin of each tensor that a program makes outside its models.

In the reference, it puts the candidate's rows in the place of those that are sources.
"""

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, Protocol

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import get_worker_info
from torch.utils.weak import WeakIdKeyDictionary

from rankwise import _torch
from rankwise._check import batches
from rankwise._check.draws import Draws
from rankwise._check.examples import Examples
from rankwise._check.exports import Exports
from rankwise._check.follower import Follower
from rankwise._check.loop import Loop
from rankwise._check.operation import Operation, tensors_among
from rankwise._check.origins import (
    CONSTANT,
    Fetch,
    Origin,
    are_of_one_batch,
    places_rows,
    view_rows,
)
from rankwise._check.places import Place, here
from rankwise._check.statistics import Statistics, inherited_from
from rankwise._check.storages import on_this_rank, sampled_digest, storage_of
from rankwise._check.taint import Taint
from rankwise._check.trails import Trails
from rankwise._program.tensors import map_tensors

_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]
_TRANSFERS = ("broadcast", "recv", "irecv", "scatter")
_MOST_READ = 256
_MOST_PLAIN = 2
_MOST_COPIED = 1 << 22


class Trainer(Protocol):
    """What is told of the operations that belong to training."""

    def differentiate(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any: ...
    def differentiates_twice(self) -> None: ...
    def drew_plain(self, values: Any) -> None: ...
    def read_drawn(self, values: Any) -> None: ...
    def drew_data(self, site: str, distribution: str) -> None: ...
    def followed_draw(self, values: torch.Tensor, distribution: str) -> None: ...


class Provenance(TorchFunctionMode):
    def __init__(
        self,
        loop: Loop,
        trainer: Trainer,
        draws: Draws,
        taint: Taint,
        trails: Trails,
        follower: Follower,
    ) -> None:
        super().__init__()
        self.is_paused = False
        self.exports = Exports()
        self.unjoined: set[str] = set()
        """Lines whose batch has a tensor that could not be replaced."""
        self.unbatched: set[str] = set()
        """Lines whose batch was replaced, and may be a single example."""
        self.with_numbers: set[str] = set()
        """Lines whose batch was replaced, but for a single number."""
        self._loop, self._trainer, self._draws, self._follower = loop, trainer, draws, follower
        self._taint, self._trails = taint, trails
        self._origins: MutableMapping[torch.Tensor, Origin] = WeakIdKeyDictionary()
        self._viewing: weakref.WeakKeyDictionary[Any, weakref.WeakSet[Origin]]
        self._viewing = weakref.WeakKeyDictionary()
        self._counts: Counter[str] = Counter()
        self._statistics = Statistics(self.origin_of)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self.is_paused = self.is_paused, True
        try:
            with _torch.without_mode(self):
                yield
        finally:
            self.is_paused = was_paused

    def forget(self, tensor: torch.Tensor) -> None:
        self._origins.pop(tensor, None)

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
            if origin.is_drawn and not origin.is_from_a_model and not self._loop.is_state(tensor)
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
        name = self._count(place)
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
            prepared=list(self._statistics.prepared_in(dataset)),
            statistics=self._statistics.in_dataset(dataset),
        )
        self._note([tensor for _, tensor in found], origin)
        self._origins.update((tensor, origin) for tensor in tensors)
        return batch

    def imported(self, array: torch.Tensor) -> None:
        if not self.is_paused and (statistic := self._statistics.behind(array)):
            self._origins[array] = Origin(parents=[statistic], is_statistic=True)

    def made(
        self, tensor: torch.Tensor, place: Place, drawn_from: str | None = None, **fields: Any
    ) -> torch.Tensor:
        """Takes a tensor that may be a source, and returns what the program gets.

        `drawn_from` is None unless the operation drew.
        """
        name = self._count(place)
        if tensor.dim() > 0 and self._follower.has_source(name):
            tensor = self._theirs(name, 0, tensor, place)
            if drawn_from is not None:
                self._trainer.followed_draw(tensor, drawn_from)
        if drawn_from is not None:
            self._trainer.drew_data(place.site, drawn_from)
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

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        func = _torch.unpatched(func)
        if self.is_paused or get_worker_info() is not None or _torch.is_tracing():
            return func(*args, **kwargs)
        operation = Operation(getattr(func, "__name__", ""), args, kwargs)
        name, operands = operation.name, operation.operands
        if name in ("backward", "grad"):
            gradients = func(*args, **kwargs)
            with _torch.unobserved():
                if kwargs.get("create_graph") and any(map(self._loop.is_state, operands)):
                    self._trainer.differentiates_twice()
                return self.computed(gradients, [], None)
        with _torch.unobserved():
            is_training, written = operation.is_differentiated(), operation.written()
            for tensor in filter(self._is_just_drawn, operation.read_as_numbers()):
                self._trainer.read_drawn(tensor.flatten()[:_MOST_READ].tolist())
            if operation.exports():
                self.exports.add(self.origin_of(operands[0]))
            if func == _SET_DATA and self._is_other_state(*operands):
                self._loop.before_write(operands[0])
            for tensor in written:
                self._loop.before_write(tensor, is_clamp=name.startswith(("clamp", "clip")))
                self._keep_values(tensor)
            if name in ("all_reduce", "reduce") and operands:
                self._before_reducing(operands[0])
        if is_training:
            result = self._trainer.differentiate(func, args, kwargs)
            with _torch.unobserved():
                self._pass_on(result, operands, is_random=False)
                return self.computed(result, operands, None, operation.gives_positions())
        count = self._draws.count
        result = func(*args, **kwargs)
        with _torch.unobserved():
            drew = self._draws.count != count
            drawn_from = self._draws.since(count) if drew else None
            if written:
                self._taint.after_write(name, args, operands, drew)
                self._trails.pass_on(operands[:1], operands[1:])
                self._after_write(operation, drawn_from)
            elif name == "all_reduce" and operands:
                origin = self.origin_of(operands[0])
                if origin is None or origin.is_plain:
                    self._trails.reduced_number(operands[0], here())
            elif name in _TRANSFERS and operands and not isinstance(result, torch.Tensor):
                if (origin := self.origin_of(operands[0])) and origin is not CONSTANT:
                    origin.is_sent = True
                    origin.is_broadcast |= origin.drew and name == "broadcast"
            elif isinstance(result, torch.Tensor | tuple | list):
                is_random = drew or any(map(self._taint.may_be_drawn, args[:1]))
                self._pass_on(result, operands, is_random)
                result = self._after_operation(operation, result, drawn_from)
            elif name == "numpy":
                self._statistics.export(operands[0])
            elif isinstance(result, float) and operands:
                self._statistics.read(operands[0], result)
        return result

    def _is_other_state(self, old: torch.Tensor, new: torch.Tensor) -> bool:
        """A framework that gathers, frees or flattens a weight changes none of its values."""
        if not self._loop.is_state(old) or None in (storage_of(old), storage_of(new)):
            return False
        old, new = on_this_rank(old), on_this_rank(new)
        is_alike = (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
        return is_alike and not _torch.in_backward() and not torch.equal(old, new)

    def _pass_on(self, result: Any, operands: list[torch.Tensor], is_random: bool) -> None:
        results = tensors_among(result)
        self._taint.after_operation(results, operands, is_random)
        self._trails.pass_on(results, operands)

    def _is_drawn(self, tensor: torch.Tensor) -> bool:
        origin = self._origins.get(tensor)
        return origin is not None and origin.is_drawn and not origin.is_derived()

    def _is_just_drawn(self, tensor: torch.Tensor) -> bool:
        """Integers such as offsets. What is read of other data is as a rule only logged."""
        origin = self._origins.get(tensor)
        if origin is None or origin.is_derived() or tensor.dtype not in (torch.int64, torch.int32):
            return False
        if storage_of(tensor) is None or _torch.is_dtensor(tensor):
            return False
        if origin.drew and tensor.numel() <= _MOST_PLAIN:
            return False  # it was told of when it was drawn
        return any(at.drew for at in origin.lineage(lambda at: not at.is_fresh))

    def _after_operation(self, operation: Operation, result: Any, drawn_from: str | None) -> Any:
        name, drew = operation.name, drawn_from is not None
        results, operands = tensors_among(result), operation.operands
        if not results:
            return result
        by_rows = operation.takes_rows()
        if operation.takes_columns():
            # The positions that one rank takes of a sequence are program, unless it draws them.
            operands = operands[:1] + list(filter(self._is_drawn, operands[1:]))
        origins = [self.origin_of(tensor) for tensor in operands]
        # A buffer is program, as a queue is, unless batches are cut from it.
        if operation.copies() and self._loop.is_state(operands[0]):
            origins = [CONSTANT] * len(operands)
        is_constant = (
            all(o is CONSTANT for o in origins) if origins else operation.makes_from_shapes()
        )
        if is_constant and not drew:
            self._origins.update(dict.fromkeys(results, CONSTANT))
            return result
        parents = [o for o, tensor in zip(origins, operands, strict=True) if tensor.dim() > 0]
        is_computed = any(parent and parent.is_computed for parent in parents)
        cut_length = len(operands[0]) if by_rows and operands[0].dim() > 0 else 0
        is_of_order = bool(origins and origins[0] and origins[0].is_order)
        is_cut = cut_length and results[0].dim() == operands[0].dim()
        # Rows of what a model has computed in advance, as for a rollout, are data again.
        if is_cut and len(results[0]) != cut_length and not is_of_order:
            is_computed = False
        # So are samples that were drawn in one column, once they have a row for each example.
        if operation.reshapes() and origins[0] and origins[0].drew:
            is_computed = False
        if looks_up := by_rows and len(parents) > 1:
            self._taint.looked_up(*operands[:2])
        place = here()
        place = Place(f"{place.site}:{name}", place.where)
        constant_rows = frozenset(
            len(operand)
            for origin, operand in zip(origins, operands, strict=True)
            if origin is CONSTANT
            and 0 < operand.dim() == results[0].dim()
            and not places_rows(operand, results[0])
        )
        # Strata, as in `(rand(n) + arange(n)) / n`, are data once they have their scale.
        if origins and origins[0] and origins[0].is_drawn and operation.is_arithmetic():
            constant_rows |= origins[0].constant_rows & {
                value for value in operation.args if isinstance(value, int)
            }
        # Indices only choose rows.
        inherited = inherited_from(origins[:1] if by_rows else origins, operation.joins_rows())
        is_plain = operation.takes_plain_numbers() or (
            operation.keeps_numbers() and bool(origins) and (not origins[0] or origins[0].is_plain)
        )
        arguments, is_end_to_end = operation.arguments(), operation.joins_end_to_end()
        views = view_rows(origins, [len(t) for t in operands]) if is_end_to_end else frozenset()

        def note(tensor: torch.Tensor) -> torch.Tensor:
            facts = self._statistics.after(
                name, place.where, tensor, operands, arguments, inherited, drew
            )
            is_order = tensor.dtype == torch.int64 and (is_of_order or operation.gives_positions())
            facts |= {"is_order": is_order, "view_rows": views, "is_plain": is_plain}
            if facts.get("is_statistic") and not is_computed:
                self._trails.took_statistic(place, operands, origins)
            if is_computed and not drew:
                self._origins[tensor] = Origin(place, parents=parents, is_computed=True, **facts)
                return tensor
            if any(tensor is operand for operand in operands) and tensor in self._origins:
                self._count(place)  # another run may convert it here
                return tensor
            made = self.made(
                tensor,
                place,
                drawn_from,
                parents=parents,
                is_computed=is_computed,
                is_fresh=drew or (looks_up and not are_of_one_batch(*parents[:2])),
                lookup=(operands[0], operands[1]) if looks_up else None,
                slices=len(results) if by_rows and not looks_up else 0,
                cut_length=cut_length,
                is_arithmetic=operation.is_arithmetic(),
                is_gathered=name in ("stack", "pad_sequence"),
                constant_rows=constant_rows,
                **facts,
            )
            if (
                drew
                and made is tensor
                and 0 < tensor.numel() <= _MOST_PLAIN
                and not tensor.is_complex()
            ):
                self._trainer.drew_plain(tensor.flatten()[0].item() if not tensor.is_meta else 0)
            return made

        return map_tensors(note, result)

    def _before_reducing(self, tensor: torch.Tensor) -> None:
        """A rank's rows are data as it read them. Other tensors may be summed into a batch."""
        origin = self._origins.get(tensor)
        aliases = (
            origin.lineage(lambda at: not at.is_fresh) if origin and not origin.is_statistic else []
        )
        if any(at.is_loaded or at.is_fresh or at.slices for at in aliases):
            self._keep_values(tensor)

    def _keep_values(self, tensor: torch.Tensor) -> None:
        if (storage := storage_of(tensor)) is None:
            return
        for origin in self._viewing.pop(storage, ()):
            if origin.is_loaded or sum(map(torch.numel, origin.values)) <= _MOST_COPIED:
                origin.freeze()
            else:
                origin.values = []

    def _after_write(self, operation: Operation, drawn_from: str | None) -> None:
        name, operands, arguments = operation.name, operation.operands, operation.arguments()
        tensor, drew = operands[0], drawn_from is not None
        origins = [self.origin_of(operand) for operand in operands[name == "copy_" :]]
        if isinstance(tensor, nn.Parameter) or self._loop.is_state(tensor):
            return
        if not drew and all(origin is CONSTANT for origin in origins):
            self._origins[tensor] = CONSTANT
            return
        place = here()
        whole = origins[:1] if operation.sets_rows() else origins
        inherited = inherited_from(whole, joins_rows=False)
        facts = self._statistics.after(
            name, place.where, tensor, operands, arguments, inherited, drew
        )
        if not drew and any(origin and origin.is_computed for origin in origins):
            self._origins[tensor] = Origin(parents=origins, is_computed=True, **facts)
            return
        is_fresh = drew or self._may_set_own_positions(operation)
        is_random = is_fresh or any(origin and origin.is_drawn for origin in origins[1:])
        if is_random and (batch := _torch.base_of(tensor)).dim() > tensor.dim():
            self.forget(batch)  # it is augmented row by row, and taken as it is when it is used
        theirs = self.made(
            tensor,
            Place(f"{place.site}:{name}", place.where),
            drawn_from,
            parents=origins if operation.sets_one_row() else _without_totals(origins),
            is_fresh=is_fresh,
            is_arithmetic=operation.is_arithmetic(),
            **facts,
        )
        if theirs is not tensor:
            tensor.data = theirs
            self._origins[tensor] = self._origins[theirs]

    def _may_set_own_positions(self, operation: Operation) -> bool:
        """Whether it assigns by numbers that only this rank has, as a prompt's length or a lot."""
        tensor, *others = operation.operands
        if operation.name != "__setitem__" or others:
            return False
        origin = self.origin_of(tensor)
        if operation.sets_rows() or not tensor.is_floating_point() or origin is None:
            return True
        # Weights that are computed from the batch may have been divided by its length or count.
        steps = origin.within_batch()
        return not any(at.is_arithmetic for at in steps) or self.exports.has_drawn_since(steps)

    def _count(self, place: Place) -> str:
        self._counts[place.site] += 1
        return f"{place.site}#{self._counts[place.site]}"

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


def _without_totals(origins: list[Origin | None]) -> list[Origin | None]:
    """The reference computes a count or other single statistic by itself."""
    return origins[:1] + [
        it for it in origins[1:] if not (it and it.is_statistic and not it.values)
    ]
