"""Which elements of memory came of random numbers. Only those are free to differ in a weight."""

import contextlib
import re
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rankwise import _torch
from rankwise._check.operation import Operation
from rankwise._program.storages import digest_of_flat, on_this_rank, sampled_digest, storage_of
from rankwise._program.tensors import map_tensors

_FILLS = {"zero_", "fill_", "constant_"}
_PRODUCTS = {"mul_", "__imul__"}
_BLENDS = re.compile(r"(add|sub|mul|div|lerp|addc\w+)_|__i(add|sub|mul|truediv)__")
_ASSIGNMENTS: dict[str, Callable[..., object]] = {
    "__setitem__": lambda marks, index, _: marks.__setitem__(index, False),
    "index_put_": lambda marks, indices, values, accumulate=False: marks.index_put_(
        indices, torch.tensor(False), accumulate
    ),
    "index_copy_": lambda marks, dim, index, source: marks.index_fill_(dim, index, False),
    "index_fill_": lambda marks, dim, index, value: marks.index_fill_(dim, index, False),
    "masked_fill_": lambda marks, mask, value: marks.masked_fill_(mask, False),
    "fill_diagonal_": lambda marks, fill_value, wrap=False: marks.fill_diagonal_(False, wrap),
    "tril_": torch.Tensor.tril_,
    "triu_": torch.Tensor.triu_,
}
"""Given an operation's arguments, each clears the marks of the elements that it sets."""

Mask = np.ndarray[Any, Any]
"""True for each random element of a tensor. One without dimensions holds for them all."""

_ALL, _NONE = np.array(True), np.array(False)
_MIXED = np.array(True)
"""Every element is random, but was computed from loaded weights or from data too."""


class Taint:
    def __init__(self) -> None:
        self._masks: weakref.WeakKeyDictionary[Any, Mask] = weakref.WeakKeyDictionary()
        """By storage, in the order of its memory."""
        self._drawn_shapes: set[tuple[int, ...]] = set()
        self.digest: int | None = 0
        """Of all that was drawn so far. None once training has begun."""
        self.plain_digest = self.plain_count = 0
        """Of the floating-point numbers that were drawn until then, and are outside torch."""

    def drew(self, values: torch.Tensor) -> None:
        self.mark(values)
        self._add_to_digest(values)

    def looked_up(self, table: torch.Tensor, indices: torch.Tensor) -> None:
        """The same draw picks other rows from a table that was gathered in another order."""
        if self.digest is not None and self.is_random(indices):
            self._add_to_digest(table)

    def _add_to_digest(self, tensor: torch.Tensor) -> None:
        if self.digest is not None:
            self.digest = sampled_digest(tensor, self.digest)

    def drew_array(self, values: np.ndarray[Any, Any]) -> None:
        self._drawn_shapes.add(values.shape)
        if self.digest is not None:
            self.digest = digest_of_flat(values.shape, values.ravel(), self.digest)

    def drew_plain(self, values: object) -> None:
        if self.digest is None or not isinstance(values, float | np.floating | np.ndarray):
            return
        if (array := np.ravel(values)).dtype.kind == "f":
            self.plain_count += array.size
            self.plain_digest = digest_of_flat((), array, self.plain_digest)

    def exported(self, tensor: torch.Tensor) -> None:
        """It may come back from NumPy or a file, with no marks."""
        if self.digest is not None and tensor.is_floating_point() and self.is_random(tensor):
            self.plain_count += tensor.numel()
            self.plain_digest = sampled_digest(tensor, self.plain_digest)

    def may_be_drawn(self, value: object) -> bool:
        """NumPy's operations are not seen, so an array is known by its shape, or its base's."""
        if not isinstance(value, np.ndarray):
            return False
        base = value.base if isinstance(value.base, np.ndarray) else value
        is_all_of_a_draw = base.size == value.size and base.shape in self._drawn_shapes
        return is_all_of_a_draw or value.shape in self._drawn_shapes

    def is_random(self, tensor: torch.Tensor) -> bool:
        return bool(self.mask_of(tensor).any())

    def is_mixed(self, tensor: torch.Tensor) -> bool:
        return self._mask_of_storage(tensor) is _MIXED

    def mark(self, tensor: torch.Tensor, mask: Mask = _ALL) -> None:
        if (storage := storage_of(tensor)) is None or not (tensor := on_this_rank(tensor)).numel():
            return
        known = self._masks.get(storage, _NONE)
        if mask.ndim == 0 and (mask is known or _fills(tensor, storage)):
            self._masks[storage] = _MIXED if mask is _MIXED else _ALL if mask else _NONE
            return
        self._marks_of_each(tensor)[...] = mask

    def _marks_of_each(self, tensor: torch.Tensor) -> Mask:
        """A view to write to."""
        storage, known = tensor.untyped_storage(), self._mask_of_storage(tensor)
        if not _is_in_units_of(tensor, known):
            known = self._masks[storage] = np.full(storage.nbytes() // tensor.itemsize, known.any())
        return _seen_as(tensor, known)

    def after_operation(
        self, results: list[torch.Tensor], operands: list[torch.Tensor], drew: bool
    ) -> None:
        if not drew and all(self._mask_of_storage(operand) is _NONE for operand in operands):
            return
        viewed = [storage_of(operand) for operand in operands]
        for result in results:
            if storage_of(result) not in viewed:
                self.mark(result, _ALL if drew else self._mask_from(result, operands))

    def after_output(self, output: torch.Tensor, inputs: list[torch.Tensor], drew: bool) -> None:
        """`output` was given as `out`."""
        self.mark(output, _ALL if drew else self._mask_from(output, inputs))

    def after_exchange(self, filled: list[torch.Tensor], given: list[torch.Tensor]) -> None:
        """The other ranks' parts are taken to be as random as this one's."""
        parts = given if len(given) == len(filled) else given[:1] * len(filled)
        for tensor, part in zip(filled, parts, strict=False):
            mask = self.mask_of(part)
            if mask.ndim > 0 and mask.shape != tensor.shape:
                mask = _ALL if mask.any() else _NONE
            self.mark(tensor, mask)

    def after_write(self, operation: Operation, drew: bool) -> None:
        name, args, operands = operation.name, operation.args, operation.operands
        if name == "__setitem__" and (part := _slice_assigned(*args)) is not None:
            name, operands = "copy_", [part, args[2]]
        target, *others = operands
        if name in ("copy_", "_foreach_copy_") and (half := len(operands) // 2):
            for copy, source in zip(operands[:half], operands[half:], strict=False):
                self.mark(copy, self._mask_from(copy, [source]))
        elif name == "_foreach_zero_":
            for zeroed in operands:
                self.mark(zeroed, _NONE)
        elif _BLENDS.fullmatch(name) and self._mix(operands):
            self.mark(target, _MIXED)
        elif drew or any(map(self.is_random, others)):
            self.mark(target, _MIXED if not drew and any(map(self.is_mixed, others)) else _ALL)
        elif name in _FILLS or (name in _PRODUCTS and not others and args[1:] == (0,)):
            self.mark(target, _NONE)
        elif name in _ASSIGNMENTS and self.is_random(target):
            self._after_assignment(operation)

    def _after_assignment(self, operation: Operation) -> None:
        target, *others = operation.operands
        if others and others[-1].is_floating_point() and others[-1].numel() >= target.numel():
            self.mark(target, _NONE)
            return
        local = on_this_rank(target)
        is_at_random = any(map(self.may_be_drawn, _each(*operation.args[1:2])))
        if is_at_random or self.is_mixed(target) or local.shape != target.shape:
            return
        args, kwargs = map_tensors(
            lambda tensor: on_this_rank(tensor).cpu(), (operation.args[1:], operation.kwargs)
        )
        _ASSIGNMENTS[operation.name](torch.from_numpy(self._marks_of_each(local)), *args, **kwargs)

    def _mix(self, operands: list[torch.Tensor]) -> bool:
        """Whether some are random and some not, beside numbers, masks and indices."""
        arrays = [it for it in operands if it.numel() > 1 and it.is_floating_point()]
        masks = [self.mask_of(array) for array in arrays]
        is_random = {bool(mask.all()) for mask in masks if mask.all() or not mask.any()}
        return len(is_random) > 1 or any(map(self.is_mixed, operands))

    def _mask_of_all(self, result: torch.Tensor, operands: list[torch.Tensor]) -> Mask:
        """To sum up random numbers, or to pick rows at random, is to treat them as data."""
        is_of_data = result.numel() < max(map(torch.numel, operands))
        return _MIXED if is_of_data or self._mix(operands) else _ALL

    def _mask_of_storage(self, tensor: torch.Tensor) -> Mask:
        storage = storage_of(tensor)
        return _NONE if storage is None else self._masks.get(storage, _NONE)

    def mask_of(self, tensor: torch.Tensor) -> Mask:
        if (known := self._mask_of_storage(tensor)).ndim == 0:
            return known
        if not (tensor := on_this_rank(tensor)).numel():
            return _NONE
        return _seen_as(tensor, known) if _is_in_units_of(tensor, known) else _ALL

    def _mask_from(self, result: torch.Tensor, operands: list[torch.Tensor]) -> Mask:
        """Elements keep their marks where they are only copied or joined, as in flattening."""
        masks = [self.mask_of(operand) for operand in operands]
        if not any(mask.any() for mask in masks):
            return _NONE
        if all(mask.all() for mask in masks) or storage_of(result) is None:
            return self._mask_of_all(result, operands)
        if (chosen := _chosen(result, operands, masks)) is not None:
            return chosen
        places = _places_in(on_this_rank(result), [on_this_rank(operand) for operand in operands])
        if not places:
            return self._mask_of_all(result, operands)
        joined = np.ones(on_this_rank(result).shape, bool)
        for (rows, columns), mask in zip(places, masks, strict=True):
            joined.reshape(rows, -1)[:, columns] = mask.reshape(rows, -1) if mask.ndim else mask
        return joined


def _chosen(result: torch.Tensor, operands: list[torch.Tensor], masks: list[Mask]) -> Mask | None:
    """The marks of `where(condition, a, b)`, if it is that and the condition is not random."""
    if len(operands) != 3 or operands[0].dtype != torch.bool or masks[0].any():
        return None
    if any(storage_of(it) is None or _torch.is_dtensor(it) for it in operands):
        return None
    with contextlib.suppress(RuntimeError):  # of shapes that do not broadcast
        if torch.equal(torch.where(operands[0], operands[1], operands[2]), result):
            return np.broadcast_to(np.where(operands[0].cpu().numpy(), *masks[1:]), result.shape)
    return None


def _places_in(result: torch.Tensor, parts: list[torch.Tensor]) -> list[tuple[int, slice]]:
    """The columns of `result`, as a matrix of so many rows, that hold each of `parts`, or none."""
    if sum(map(torch.numel, parts)) > result.numel() or None in map(storage_of, parts):
        return []
    for rows in sorted({result.shape[:dim].numel() for dim in range(result.dim())}):
        matrix, end, places = result.detach().reshape(rows, -1), 0, []
        for part in parts:
            columns = slice(end, end := end + part.numel() // rows)
            if not torch.equal(matrix[:, columns].flatten(), part.detach().flatten().to(matrix)):
                break
            places.append((rows, columns))
        else:
            return places
    return []


def _each(index: Any = ()) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _slice_assigned(target: torch.Tensor, index: Any, value: object) -> torch.Tensor | None:
    """Where `target[index] = value` is a copy into a view."""
    is_view = all(it is None or it is ... or type(it) in (int, slice) for it in _each(index))
    is_plain = not _torch.is_dtensor(target) and storage_of(target) is not None
    return target[index] if is_view and is_plain and isinstance(value, torch.Tensor) else None


def _fills(tensor: torch.Tensor, storage: Any) -> bool:
    return storage is not None and tensor.numel() * tensor.itemsize >= storage.nbytes()


def _is_in_units_of(tensor: torch.Tensor, mask: Mask) -> bool:
    """Not once the storage has been resized, or is read as another dtype."""
    return mask.ndim == 1 and len(mask) == tensor.untyped_storage().nbytes() // tensor.itemsize


def _seen_as(tensor: torch.Tensor, mask: Mask) -> Mask:
    return np.ndarray(tensor.shape, bool, mask, int(tensor.storage_offset()), tensor.stride())
