"""Watches the operations outside a program's models, and tells the ledger what each one made."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import get_worker_info

from rankwise import _torch
from rankwise._check.anchors import Anchors
from rankwise._check.draws import Draws
from rankwise._check.ledger import Ledger
from rankwise._check.loop import Loop
from rankwise._check.operation import EXCHANGES, Operation, tensors_among
from rankwise._check.origins import (
    CONSTANT,
    Origin,
    are_of_one_batch,
    places_rows,
    view_rows,
)
from rankwise._check.places import Place, here
from rankwise._check.statistics import inherited_from
from rankwise._check.taint import Taint
from rankwise._check.trails import Trails
from rankwise._program.storages import on_this_rank, storage_of
from rankwise._program.tensors import map_tensors

_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]
_TRANSFERS = ("broadcast", "recv", "irecv", "scatter")
_MOST_READ = 256
_MOST_PLAIN = 2


class Trainer(Protocol):
    """What is told of the operations that belong to training."""

    def differentiate(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any: ...
    def differentiates_twice(self) -> None: ...
    def drew_plain(self, values: Any) -> None: ...
    def read_drawn(self, values: Any) -> None: ...


class Provenance(TorchFunctionMode):
    def __init__(
        self,
        loop: Loop,
        trainer: Trainer,
        draws: Draws,
        taint: Taint,
        trails: Trails,
        ledger: Ledger,
        anchors: Anchors,
    ) -> None:
        super().__init__()
        self.is_paused = False
        self._loop, self._trainer, self._draws = loop, trainer, draws
        self._taint, self._trails, self._ledger, self._anchors = taint, trails, ledger, anchors

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self.is_paused = self.is_paused, True
        try:
            with _torch.without_mode(self):
                yield
        finally:
            self.is_paused = was_paused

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
                return self._ledger.computed(gradients, [], None)
        with _torch.unobserved():
            is_training, written = operation.is_differentiated(), operation.written()
            for tensor in filter(self._is_just_drawn, operation.read_as_numbers()):
                self._trainer.read_drawn(tensor.flatten()[:_MOST_READ].tolist())
            if operation.exports():
                self._ledger.exports.add(self._ledger.origin_of(operands[0]))
                self._taint.exported(operands[0])
            if func == _SET_DATA and self._is_other_state(*operands):
                self._loop.before_write(operands[0])
            for tensor in written:
                self._loop.before_write(tensor, is_clamp=name.startswith(("clamp", "clip")))
                self._ledger.keep_values(tensor)
            if name in ("all_reduce", "reduce") and operands:
                self._before_reducing(operands[0])
        if is_training:
            result = self._trainer.differentiate(func, args, kwargs)
            with _torch.unobserved():
                self._pass_on(operation, result, is_random=False)
                return self._ledger.computed(result, operands, None, operation.gives_positions())
        count = self._draws.count
        result = func(*args, **kwargs)
        with _torch.unobserved():
            drew = self._draws.count != count
            drawn_from = self._draws.since(count) if drew else None
            if _is_exchange(func):
                self._taint.after_exchange(*operation.exchanged())
            if written:
                self._taint.after_write(operation, drew)
                self._trails.pass_on(operands[:1], operands[1:])
                self._anchors.pass_on(operands[:1], operands[1:])
                self._after_write(operation, drawn_from)
            elif name == "all_reduce" and operands:
                origin = self._ledger.origin_of(operands[0])
                if origin is None or origin.is_plain:
                    self._trails.reduced_number(operands[0], here())
            elif name in _TRANSFERS and operands and not isinstance(result, torch.Tensor):
                if (origin := self._ledger.origin_of(operands[0])) and origin is not CONSTANT:
                    origin.is_sent = True
                    origin.is_broadcast |= origin.drew and name == "broadcast"
            elif isinstance(result, torch.Tensor | tuple | list):
                is_random = drew or any(map(self._taint.may_be_drawn, args[:1]))
                self._pass_on(operation, result, is_random)
                result = self._after_operation(operation, result, drawn_from)
            elif name == "numpy":
                self._ledger.statistics.export(operands[0])
            elif isinstance(result, float) and operands:
                self._ledger.statistics.read(operands[0], result)
        return result

    def _is_other_state(self, old: torch.Tensor, new: torch.Tensor) -> bool:
        """A framework that gathers, frees or flattens a weight changes none of its values."""
        if not self._loop.is_state(old) or None in (storage_of(old), storage_of(new)):
            return False
        old, new = on_this_rank(old), on_this_rank(new)
        is_alike = (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
        return is_alike and not _torch.in_backward() and not torch.equal(old, new)

    def _pass_on(self, operation: Operation, result: Any, is_random: bool) -> None:
        results, operands = tensors_among(result), operation.operands
        self._taint.after_operation(results, operation.value_operands(), is_random)
        for output in operation.outputs():
            self._taint.after_output(output, operation.inputs(), is_random)
        self._trails.pass_on(results, operands)
        if operation.takes_values():
            self._anchors.pass_on(results, operands)

    def _is_drawn(self, tensor: torch.Tensor) -> bool:
        origin = self._ledger.noted(tensor)
        return origin is not None and origin.is_drawn and not origin.is_derived()

    def _is_just_drawn(self, tensor: torch.Tensor) -> bool:
        """Integers such as offsets. What is read of other data is as a rule only logged."""
        origin = self._ledger.noted(tensor)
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
        origins = [self._ledger.origin_of(tensor) for tensor in operands]
        # A buffer is program, as a queue is, unless batches are cut from it.
        if operation.copies() and self._loop.is_state(operands[0]):
            origins = [CONSTANT] * len(operands)
        is_constant = (
            all(o is CONSTANT for o in origins) if origins else operation.makes_from_shapes()
        )
        if is_constant and not drew:
            for tensor in results:
                self._ledger[tensor] = CONSTANT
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
            facts = self._ledger.statistics.after(
                name, place.where, tensor, operands, arguments, inherited, drew
            )
            is_order = tensor.dtype == torch.int64 and (is_of_order or operation.gives_positions())
            facts |= {"is_order": is_order, "view_rows": views, "is_plain": is_plain}
            if facts.get("is_statistic") and not is_computed:
                self._trails.took_statistic(place, operands, origins)
            if is_computed and not drew:
                self._ledger[tensor] = Origin(place, parents=parents, is_computed=True, **facts)
                return tensor
            if any(tensor is operand for operand in operands) and self._ledger.noted(tensor):
                self._ledger.count(place)  # another run may convert it here
                return tensor
            made = self._ledger.made(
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
                is_gathered=name in ("stack", "pad_sequence") and operation.joins_rows(),
                has_computed_numbers=any(
                    it and it.is_arithmetic and it not in parents for it in origins
                ),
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
        origin = self._ledger.noted(tensor)
        aliases = (
            origin.lineage(lambda at: not at.is_fresh) if origin and not origin.is_statistic else []
        )
        if any(at.is_loaded or at.is_fresh or at.slices for at in aliases):
            self._ledger.keep_values(tensor)

    def _after_write(self, operation: Operation, drawn_from: str | None) -> None:
        name, operands, arguments = operation.name, operation.operands, operation.arguments()
        tensor, drew = operands[0], drawn_from is not None
        origins = [self._ledger.origin_of(operand) for operand in operands[name == "copy_" :]]
        if isinstance(tensor, nn.Parameter) or self._loop.is_state(tensor):
            return
        if not drew and all(origin is CONSTANT for origin in origins):
            self._ledger[tensor] = CONSTANT
            return
        place = here()
        whole = origins[:1] if operation.sets_rows() else origins
        inherited = inherited_from(whole, joins_rows=False)
        facts = self._ledger.statistics.after(
            name, place.where, tensor, operands, arguments, inherited, drew
        )
        if not drew and any(origin and origin.is_computed for origin in origins):
            self._ledger[tensor] = Origin(parents=origins, is_computed=True, **facts)
            return
        takes_drawn = any(origin and origin.is_drawn for origin in origins[1:])
        sets_a_drawn_row = takes_drawn and operation.sets_one_row()
        is_fresh = drew or sets_a_drawn_row or self._may_set_own_positions(operation)
        if (is_fresh or takes_drawn) and (batch := _torch.base_of(tensor)).dim() > tensor.dim():
            # It is augmented row by row, and taken as it is when it is used.
            self._ledger.forget(batch)
        theirs = self._ledger.made(
            tensor,
            Place(f"{place.site}:{name}", place.where),
            drawn_from,
            is_assigned=name == "__setitem__",
            parents=origins if operation.sets_one_row() else _without_totals(origins),
            is_fresh=is_fresh,
            is_arithmetic=operation.is_arithmetic(),
            **facts,
        )
        if theirs is not tensor:
            tensor.data = theirs
            self._ledger[tensor] = self._ledger[theirs]

    def _may_set_own_positions(self, operation: Operation) -> bool:
        """Whether it assigns by numbers that only this rank has, as a prompt's length or a lot."""
        tensor, *others = operation.operands
        if operation.name != "__setitem__" or others:
            return False
        origin = self._ledger.origin_of(tensor)
        if operation.sets_rows() or not tensor.is_floating_point() or origin is None:
            return True
        # Weights that are computed from the batch may have been divided by its length or count.
        steps = origin.within_batch()
        is_computed = any(at.is_arithmetic for at in steps)
        return not is_computed or self._ledger.exports.has_drawn_since(steps)


def _is_exchange(func: Callable[..., Any]) -> bool:
    is_collective = getattr(func, "__module__", "") == torch.distributed.gather.__module__
    return is_collective and func.__name__ in (*EXCHANGES, "gather")


def _without_totals(origins: list[Origin | None]) -> list[Origin | None]:
    """The reference computes a count or other single statistic by itself."""
    return origins[:1] + [
        it for it in origins[1:] if not (it and it.is_statistic and not it.values)
    ]
