"""The lists in a DataLoader's batch that have a part for each example, as of images or boxes.

Their parts cannot be joined as tensors are. So each list is folded into a tensor with a key in each
row, which is logged and joined as any other, and the parts are kept in files under their keys.
"""

import hashlib
import io
import pickle
from pathlib import Path
from typing import Any

import torch

from rankwise._check import batches
from rankwise._host_memory import fingerprint
from rankwise._program.tensors import map_parts, map_tensors, parts_in

_KEY_BYTES = 6  # a double holds it
_MOST_FIELDS = 4


class Examples:
    """Those of one batch of so many `rows`, which are 0 if it is known to have no such lists."""

    def __init__(self, batch: Any, rows: int) -> None:
        lists = _lists_in(batch, rows)
        self.are_left_out = False
        """Whether it has such lists, and they cannot be saved."""
        self._parts: dict[int, Any] = {}
        try:
            keys = {id(parts): self._keys_of(parts) for _, parts in lists}
        except (pickle.PicklingError, AttributeError, TypeError, ValueError):
            self.are_left_out, self._parts, keys = True, {}, {}
        self._types = {path: type(parts) for path, parts in lists if id(parts) in keys}
        self.folded = map_parts(
            lambda it: keys[id(it)], batch, lambda it: id(it) in keys, in_objects=True
        )

    def save(self, folder: Path) -> None:
        for key, part in self._parts.items():
            torch.save(part, folder / f"example-{key}")

    def unfold(self, folded: Any, folder: Path) -> Any:
        """Takes the folded batch with other rows, whose parts were saved in `folder`."""

        def load(key: int) -> Any:
            if key in self._parts:
                return _copy_of(self._parts[key])
            return torch.load(folder / f"example-{key}", weights_only=False)

        lists = {
            id(keys): self._types[path](load(int(key)) for key in keys.tolist())
            for path, keys in batches.tensors_of(folded)
            if path in self._types
        }
        return map_parts(
            lambda it: lists[id(it)], folded, lambda it: id(it) in lists, in_objects=True
        )

    def _keys_of(self, parts: list[Any]) -> torch.Tensor:
        keys = [_key_of(part) for part in parts]
        self._parts.update(zip(keys, map(_copy_of, parts), strict=True))
        return torch.tensor(keys, dtype=torch.float64, device="cpu")


def _copy_of(part: Any) -> Any:
    """The program may change it, and a view would be saved with all that it is cut from."""
    return map_tensors(torch.clone, part, in_objects=True)


def _key_of(part: Any) -> int:
    class ByDigests(pickle.Pickler):
        def persistent_id(self, value: Any) -> str | None:
            if not isinstance(value, torch.Tensor):
                return None
            return repr(fingerprint(value.detach()))

    pickler = ByDigests(pickled := io.BytesIO())
    pickler.fast = True  # or the bytes would depend on which equal values are one object
    pickler.dump(part)
    digest = hashlib.blake2b(pickled.getvalue(), digest_size=_KEY_BYTES).digest()
    return int.from_bytes(digest, "big")


def _lists_in(batch: Any, rows: int) -> list[tuple[str, Any]]:
    """A list may be as long as the batch by chance, and hold its fields or views."""
    if not rows or batches.has_unreadable(batch):
        return []
    lengths = [len(tensor) for _, tensor in batches.tensors_of(batch)]

    def is_by_example(value: Any) -> bool:
        if type(value) not in (list, tuple) or len(value) != rows:
            return False
        may_be_fields = type(value) is tuple or (rows <= _MOST_FIELDS and len(set(lengths)) == 1)
        return _are_alike(value) and not (value is batch and may_be_fields)

    lists = parts_in(batch, is_by_example, in_objects=True)
    listed = sum(len(batches.tensors_of(parts)) for _, parts in lists)
    may_be_views = set(lengths) == {rows} and listed < len(lengths)
    return lists if listed and not may_be_views else []


def _are_alike(parts: list[Any]) -> bool:
    dtypes = {part.dtype for part in parts if isinstance(part, torch.Tensor) and part.numel()}
    return len(set(map(type, parts))) == 1 and len(dtypes) <= 1
