"""Lists every difference between two nested values. The core pairs their leaves."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch

from rankwise import _core, _torch
from rankwise._host_memory import in_host_memory, is_ordinary, memory_of

_NUMBER_DTYPES = {
    bool: torch.bool,
    int: torch.int64,
    float: torch.float64,
    complex: torch.complex128,
}


@dataclasses.dataclass(slots=True)
class Rules:
    """What counts as a difference. Without rtol and atol, torch's defaults for the dtype apply."""

    rtol: float | None = None
    atol: float | None = None
    equal_nan: bool = False
    check_device: bool = True
    check_dtype: bool = True
    check_layout: bool = True
    check_stride: bool = False
    allow_subclasses: bool = True
    # Floats are first rounded to this dtype, or to the narrower of their two.
    cast: torch.dtype | Literal["narrower"] | None = None
    # Leaves that are not tensors must be equal, rather than close numbers.
    exact_leaves: bool = False
    ignore_keys: Collection[Any] = ()

    def differences(self, actual: Any, expected: Any, path: str = "") -> list[str]:
        failures = []
        for where, a, b, structural in self._pairs(actual, expected, path):
            what = structural or self._leaves(a, b, where)
            if what is not None:
                failures.append(f"{where}: {what}" if where else what)
        return failures

    def require(self, actual: Any, expected: Any, path: str = "") -> None:
        __tracebackhide__ = True
        require_none(self.differences(actual, expected, path))

    def _pairs(self, actual: Any, expected: Any, path: str) -> list[tuple[str, Any, Any, Any]]:
        if isinstance(actual, torch.Tensor) and not actual.is_nested:
            return [(path, actual, expected, None)]
        table = _NodeTable(self)
        pairs = _core.pair_leaves(table.nodes, path, table.add(actual), table.add(expected))
        return [(where, table.values[a], table.values[b], what) for where, a, b, what in pairs]

    def _have_only_values_to_compare(self, actual: Any, expected: Any) -> bool:
        """The usual case, in which the other checks would take longer than a small comparison."""
        return (
            self.cast is None
            and not self.check_stride
            and type(actual) is type(expected)
            and is_ordinary(actual)
            and is_ordinary(expected)
            and actual.dtype is expected.dtype
            and actual.shape == expected.shape
        )

    def _leaves(self, actual: Any, expected: Any, path: str) -> str | None:
        if self._have_only_values_to_compare(actual, expected):
            a, b = memory_of(actual), memory_of(expected)
            return _core.mismatch(a, b, self.rtol, self.atol, self.equal_nan)
        if isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray):
            if self.exact_leaves or not {actual.dtype.kind, expected.dtype.kind} <= set("biufc"):
                return None if np.array_equal(actual, expected) else "the arrays differ"
            return self._tensors(_from_numpy(actual), _from_numpy(expected))
        if isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor):
            if not self.allow_subclasses and type(actual) is not type(expected):
                raise _incomparable(actual, expected, path)
            return self._tensors(actual, expected)
        if not self.exact_leaves and actual is not None and expected is not None:
            return self._numbers(actual, expected, path)
        has_array = any(isinstance(v, torch.Tensor | np.ndarray) for v in (actual, expected))
        if not has_array and actual == expected:
            return None
        return f"{_brief(actual)} instead of {_brief(expected)}"

    def _numbers(self, actual: Any, expected: Any, path: str) -> str | None:
        a, b = (v.item() if isinstance(v, np.number | np.bool_) else v for v in (actual, expected))
        kinds = [next((k for k in _NUMBER_DTYPES if isinstance(v, k)), None) for v in (a, b)]
        if kinds[0] is None or kinds[1] is None:
            if type(a) is not type(b):
                raise _incomparable(actual, expected, path)
            return None if a == b else f"{_brief(a)} instead of {_brief(b)}"
        if self.check_dtype and kinds[0] is not kinds[1]:
            return f"{type(a).__name__} instead of {type(b).__name__}"
        if a == b:
            return None
        if kinds == [bool, bool] or any(isinstance(v, int) and abs(v) >= 2**63 for v in (a, b)):
            return f"{a} instead of {b}"
        a = torch.tensor(a, dtype=_NUMBER_DTYPES[kinds[0]], device="cpu")
        b = torch.tensor(b, dtype=_NUMBER_DTYPES[kinds[1]], device="cpu")
        return _mismatch(a, b, self.rtol, self.atol, self.equal_nan)

    def _tensors(self, actual: torch.Tensor, expected: torch.Tensor) -> str | None:
        if actual.shape != expected.shape:
            return f"shape {list(actual.shape)} instead of {list(expected.shape)}"
        checked = {
            "device": self.check_device,
            "dtype": self.check_dtype,
            "layout": self.check_layout,
        }
        for attribute in filter(checked.get, checked):
            if (a := getattr(actual, attribute)) != (b := getattr(expected, attribute)):
                return f"{attribute} {a} instead of {b}"
        strided = actual.layout == expected.layout == torch.strided
        if self.check_stride and strided and actual.stride() != expected.stride():
            return f"stride {actual.stride()} instead of {expected.stride()}"
        if actual.is_meta or expected.is_meta:
            return None
        if _placed_alike(actual, expected):
            actual, expected = local(actual), local(expected)
        actual, expected = plain(actual), plain(expected)
        if self.cast is not None and actual.is_floating_point() and expected.is_floating_point():
            narrower = max(actual.dtype, expected.dtype, key=lambda d: torch.finfo(d).eps)
            dtype = self.cast if isinstance(self.cast, torch.dtype) else narrower
            actual, expected = actual.to(dtype), expected.to(dtype)
        elif isinstance(self.cast, torch.dtype):  # a count would lose its last digits
            return _mismatch(actual, expected, 0, 0, False)
        return _mismatch(actual, expected, self.rtol, self.atol, self.equal_nan)


class _NodeTable:
    """Values and all that is within them, each once, as the core's nodes."""

    def __init__(self, rules: Rules) -> None:
        self.nodes: list[_core.Node] = []
        self.values: list[Any] = []
        self._rules = rules
        self._index_by_id: dict[int, int] = {}
        self._key_numbers: dict[Any, str] = {}

    def add(self, value: Any) -> int:
        index = self._index_by_id.setdefault(id(value), len(self.values))
        if index == len(self.values):
            self.values.append(value)
            self.nodes.append(None)
            self.nodes[index] = self._node(value)
        return index

    def _node(self, value: Any) -> _core.Node:
        if isinstance(value, torch.Tensor):
            return self._sequence("nested tensor", value.unbind()) if value.is_nested else None
        if _is_sequence(value):
            return self._sequence("sequence", value)
        if (entries := self._entries(value)) is None:
            return None
        children = [
            (
                self._key_numbers.setdefault(key, str(len(self._key_numbers))),
                _core.unicode(f".{key}" if isinstance(key, str) else f"[{key!r}]"),
                self.add(entry),
            )
            for key, entry in entries.items()
            if key not in self._rules.ignore_keys
        ]
        return "mapping" if entries is value else str(id(type(value))), False, children

    def _sequence(self, kind: str, items: Sequence[Any]) -> _core.Node:
        return kind, True, [("", f"[{i}]", self.add(item)) for i, item in enumerate(items)]

    def _entries(self, value: Any) -> Mapping[Any, Any] | None:
        if isinstance(value, Mapping):
            return value
        if callable(value):
            return None
        if dataclasses.is_dataclass(value):
            return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.compare}
        # Such as a key-value cache, whose == would only ask whether it is the same object.
        if self._rules.exact_leaves and not any(
            "__eq__" in vars(c) for c in type(value).__mro__[:-1]
        ):
            return getattr(value, "__dict__", None) or None
        return None


def require_none(failures: list[str]) -> None:
    __tracebackhide__ = True
    if failures:
        raise AssertionError(_core.listed(failures))


def _mismatch(
    actual: torch.Tensor,
    expected: torch.Tensor,
    rtol: float | None,
    atol: float | None,
    equal_nan: bool,
) -> str | None:
    return _core.mismatch(in_host_memory(actual), in_host_memory(expected), rtol, atol, equal_nan)


def _placed_alike(a: Any, b: Any) -> bool:
    return (
        _torch.is_dtensor(a)
        and _torch.is_dtensor(b)
        and (a.device_mesh, a.placements) == (b.device_mesh, b.placements)
        and not any(placement.is_partial() for placement in a.placements)
    )


def local(tensor: Any) -> torch.Tensor:
    """What this rank holds of a tensor."""
    held: torch.Tensor = tensor.to_local() if _torch.is_dtensor(tensor) else tensor
    return held


def plain(tensor: Any) -> torch.Tensor:
    """A tensor whose memory holds its values. A DTensor is gathered, which all ranks must do."""
    values: torch.Tensor = (
        tensor.detach().full_tensor() if _torch.is_dtensor(tensor) else tensor.detach()
    )
    if values.is_quantized:
        return values.dequantize()
    if type(values).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        memory = torch.empty(values.shape, dtype=values.dtype, device=values.device)
        memory.copy_(values)
        return memory
    return values.as_subclass(torch.Tensor) if type(values) is not torch.Tensor else values


def _from_numpy(array: Any) -> torch.Tensor:
    usable = array.flags.writeable and array.dtype.isnative and min(array.strides, default=0) >= 0
    return torch.from_numpy(array if usable else array.astype(array.dtype.newbyteorder("="), "C"))


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _incomparable(actual: Any, expected: Any, path: str) -> TypeError:
    where = f" at {path}" if path else ""
    return TypeError(f"cannot compare {type(actual)} with {type(expected)}{where}")


def _brief(value: Any) -> str:
    text = f"a {type(value).__name__}" if isinstance(value, torch.Tensor) else repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
