"""The parts of a DataLoader's batch that have a value for each row."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch

from rankwise._program.storages import storage_of
from rankwise._program.tensors import map_parts, parts_in, tensors_in

Columns = dict[str, list[str]]
"""Lists such as captions or lengths, by their paths, with each row's value as JSON."""

_SCALARS = (str, int, float, bool, type(None))
_FEWEST_COUNTED = 3  # two labels are 0 and 1 by chance


def tensors_of(batch: Any) -> list[tuple[str, torch.Tensor]]:
    found = tensors_in(batch, in_objects=True)
    return [(path, it) for path, it in found if it.dim() > 0 and storage_of(it) is not None]


def columns_of(batch: Any) -> Columns:
    return {path: list(map(json.dumps, values)) for path, values in _lists_in(batch)}


def with_other_rows(
    batch: Any, tensor_at: Callable[[int, torch.Tensor], torch.Tensor], columns: Columns
) -> Any:
    """`tensor_at` takes the index among `tensors_of`, and the batch's own tensor."""
    new: dict[int, Any] = {id(it): tensor_at(i, it) for i, (_, it) in enumerate(tensors_of(batch))}
    for path, own in _lists_in(batch):
        if path in columns:
            new[id(own)] = type(own)(map(json.loads, columns[path]))
    return map_parts(lambda it: new[id(it)], batch, lambda it: id(it) in new, in_objects=True)


def renumbered(joined: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
    """A collator's count of its rows, as the labels of a contrastive loss, goes on through all."""
    if own.dim() != 1 or own.dtype not in (torch.int32, torch.int64) or len(own) < _FEWEST_COUNTED:
        return joined
    counted = own[1] * torch.arange(max(len(own), len(joined)), dtype=own.dtype, device=own.device)
    goes_on = (joined.diff() == own[1]) | (joined[1:] == 0)
    is_count = own[1] > 0 and own.equal(counted[: len(own)]) and joined[:2].equal(own[:2])
    return counted[: len(joined)] if is_count and goes_on.all() else joined


def has_a_number(batch: Any) -> bool:
    parts = list(batch.values()) if isinstance(batch, Mapping) else batch
    return isinstance(parts, list | tuple) and any(
        type(part) in (int, float) or (isinstance(part, torch.Tensor) and part.dim() == 0)
        for part in parts
    )


def has_unreadable(batch: Any) -> bool:
    """Such as a sparse tensor."""
    return any(storage_of(it) is None for _, it in tensors_in(batch, in_objects=True))


def _lists_in(batch: Any) -> list[tuple[str, Any]]:
    if not (tensors := tensors_of(batch)):
        return []
    return parts_in(batch, lambda it: _is_column(it, len(tensors[0][1])), in_objects=True)


def _is_column(value: Any, rows: int) -> bool:
    """Offsets and orders are not, as they count within the batch."""
    if type(value) not in (list, tuple) or len(value) != rows or not all(map(_is_plain, value)):
        return False
    are_integers = rows > 1 and all(type(it) is int for it in value)
    return not (are_integers and 0 in value and sorted(set(value)) in ([*value], [*range(rows)]))


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) is list else type(value) in _SCALARS
