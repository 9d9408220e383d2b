"""One call of a torch function, and what its name and arguments say of it."""

import numbers
import re
from typing import Any

import torch

_FROM_SHAPES = {
    *("arange", "linspace", "eye", "zeros", "ones", "full", "empty", "empty_strided"),
    *("tril_indices", "triu_indices"),
}
_SPLITS = {"chunk", "split", "tensor_split", "split_with_sizes", "unbind"}
_LOOKUPS = {"__getitem__", "index_select", "narrow", "select"}
_INDEXING = {"__getitem__", "__setitem__"}
_CONCATENATIONS = {"cat", "concat", "concatenate"}
_JOINS = {*_CONCATENATIONS, "stack", "vstack"}
_ORDERINGS = {"argsort", "sort", "topk", "nonzero", "argwhere"}
_RESHAPES = {"view", "reshape", "unflatten"}
# Not `isin`, `where` or `searchsorted`, with which a rank finds its own classes or experts.
_ARITHMETIC = re.compile(
    r"(__[ri]?)?(add|r?sub|mul|(true_?)?div(ide)?|pow|matmul|\w*mm|mv|\w*dot|einsum|linear|conv\dd"
    r"|cdist|pairwise_distance|cosine_similarity|m(ax|in)imum|clamp|clip|lerp|addc(mul|div)"
    r"|bucketize)_{0,2}"
)
_KEEP_VALUES = {"requires_grad_", "share_memory_", "detach_"}
_OUTSIDE_THE_GRAPH = {*_KEEP_VALUES, "__get__", "__set__", "detach"}
_COPIES = {"clone", "detach", "contiguous", "to", "t", "__get__"}
_CONVERSIONS = {"float", "double", "long", "int", "cuda", "cpu", *_RESHAPES}
_FROM_NUMBERS = {"tensor", "as_tensor", "new_tensor"}
_ASSIGNMENTS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ior__"}
EXCHANGES = (
    *("scatter", "reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single"),
    *("all_gather", "all_gather_into_tensor", "all_gather_single"),
    *("all_to_all", "all_to_all_single"),
)
"""The collectives that fill their first argument from their second."""
_EXPORTS = {"item", "tolist", "numpy", "__array__", "__float__"}
_READS = {"item", "tolist", "numpy", "__int__", "__index__"}


def tensors_among(*values: Any) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, tuple | list):
            found += [item for item in value if isinstance(item, torch.Tensor)]
    return found


class Operation:
    def __init__(self, name: str, args: Any, kwargs: Any) -> None:
        self.name, self.args, self.kwargs = name, args, kwargs
        given = args[1:] if name == "new_tensor" else args  # the first lends only its type
        self.operands = tensors_among(*given, *kwargs.values())

    def arguments(self) -> dict[int | str, Any]:
        """By position or keyword."""
        return {**dict(enumerate(self.args)), **self.kwargs}

    def is_differentiated(self) -> bool:
        if self.name in _OUTSIDE_THE_GRAPH or not torch.is_grad_enabled():
            return False
        # In `view_as` and its like, the second lends only its shape or type.
        computed_from = self.operands[:1] if self.name.endswith("_as") else self.operands
        return any(tensor.requires_grad for tensor in computed_from)

    def takes_plain_numbers(self) -> bool:
        return self.name in _FROM_NUMBERS and not self.operands

    def keeps_numbers(self) -> bool:
        return self.name in _COPIES or self.name in _CONVERSIONS

    def written(self) -> list[torch.Tensor]:
        name = self.name
        is_in_place = name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
        if not is_in_place or name in _KEEP_VALUES:
            return []
        return tensors_among(*self.args[:1]) or self.operands[:1]

    def outputs(self) -> list[torch.Tensor]:
        """Those that it is given to write its results to."""
        return tensors_among(self.kwargs.get("out"))

    def inputs(self) -> list[torch.Tensor]:
        return tensors_among(*self.args, *(it for key, it in self.kwargs.items() if key != "out"))

    def read_as_numbers(self) -> list[torch.Tensor]:
        if self.name in _READS:
            return tensors_among(*self.args[:1])
        if self.name not in _INDEXING:
            return []
        indices = self.args[1] if isinstance(self.args[1], tuple) else self.args[1:2]
        return tensors_among(*(index.start for index in indices if isinstance(index, slice)))

    def exports(self) -> bool:
        return self.name in _EXPORTS and bool(self.operands)

    def makes_from_shapes(self) -> bool:
        return self.name in _FROM_SHAPES

    def takes_values(self) -> bool:
        """Not if it borrows only a shape or type."""
        return not (self.name.endswith("_like") or self.name.startswith("new_"))

    def value_operands(self) -> list[torch.Tensor]:
        """Not those that lend only a shape or type, but to an `empty` that is filled unseen."""
        if self.name == "to" or self.name.endswith("_as"):
            return self.operands[:1]
        lends = not self.takes_values() and "empty" not in self.name and self.name != "new_tensor"
        return self.operands[lends:]

    def exchanged(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """What one of `EXCHANGES`, or `gather`, fills, and what this rank puts into it."""
        first = tensors_among(*self.args[:1]) or self.operands[:1]
        others = self.operands[len(first) :]
        return (others, first) if self.name == "gather" else (first, others)

    def copies(self) -> bool:
        return self.name in _COPIES and bool(self.operands)

    def reshapes(self) -> bool:
        return self.name in _RESHAPES

    def gives_positions(self) -> bool:
        return self.name in _ORDERINGS or (self.name == "where" and len(self.args) == 1)

    def is_arithmetic(self) -> bool:
        return bool(_ARITHMETIC.fullmatch(self.name))

    def takes_columns(self) -> bool:
        return self.name in _LOOKUPS and not self._is_along_rows()

    def takes_rows(self) -> bool:
        """A mask does not: it filters a batch, and makes none."""
        if self.name == "__getitem__" and any(it.dtype == torch.bool for it in self.operands[1:]):
            return False
        return self.name in _LOOKUPS | _SPLITS and self._is_along_rows()

    def sets_rows(self) -> bool:
        return self.name == "__setitem__" and self._is_along_rows()

    def sets_one_row(self) -> bool:
        if self.name != "__setitem__":
            return False
        first = (
            self.args[1][0] if isinstance(self.args[1], tuple) and self.args[1] else self.args[1]
        )
        return isinstance(first, numbers.Integral)

    def joins_rows(self) -> bool:
        return self.name == "pad_sequence" or (self.name in _JOINS and self._is_along_rows())

    def joins_end_to_end(self) -> bool:
        return self.name in _CONCATENATIONS and self._is_along_rows()

    def _is_along_rows(self) -> bool:
        args = self.args
        if self.name in _INDEXING:
            first = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
            is_all = isinstance(first, slice) and first.start is first.stop is first.step is None
            return not (is_all or first is None or first is Ellipsis)
        position = 2 if self.name in _SPLITS and self.name != "unbind" else 1
        return bool((args[position] if len(args) > position else self.kwargs.get("dim", 0)) == 0)
