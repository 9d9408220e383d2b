"""Walks two nested values side by side, and lists every difference with its path."""

import dataclasses
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch

from rankwise import _core

_NUMBER_DTYPES = {
    bool: torch.bool,
    int: torch.int64,
    float: torch.float64,
    complex: torch.complex128,
}


@dataclasses.dataclass(frozen=True)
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
        return [
            f"{where}: {what}" if where else what
            for where, what in self._walk(actual, expected, path, frozenset())
        ]

    def require(self, actual: Any, expected: Any, path: str = "") -> None:
        __tracebackhide__ = True
        require_none(self.differences(actual, expected, path))

    def _walk(
        self, actual: Any, expected: Any, path: str, above: frozenset[tuple[int, int]]
    ) -> Iterator[tuple[str, str]]:
        if (pair := (id(actual), id(expected))) in above:
            return
        above |= {pair}
        if all(isinstance(v, torch.Tensor) and v.is_nested for v in (actual, expected)):
            actual, expected = actual.unbind(), expected.unbind()
        if _is_sequence(actual) and _is_sequence(expected):
            if len(actual) != len(expected):
                yield path, f"length {len(actual)} instead of {len(expected)}"
            for i, (a, b) in enumerate(zip(actual, expected, strict=False)):
                yield from self._walk(a, b, f"{path}[{i}]", above)
            return
        ours, theirs = self._entries(actual), self._entries(expected)
        if ours is None or theirs is None or not _same_kind(actual, expected):
            if (what := self._leaves(actual, expected, path)) is not None:
                yield path, what
            return
        for key in [*theirs, *(key for key in ours if key not in theirs)]:
            if key in self.ignore_keys:
                continue
            below = f"{path}.{key}" if isinstance(key, str) else f"{path}[{key!r}]"
            below = below if path else below.removeprefix(".")
            if key in ours and key in theirs:
                yield from self._walk(ours[key], theirs[key], below, above)
            else:
                yield below, "missing" if key in theirs else "not expected"

    def _entries(self, value: Any) -> Mapping[Any, Any] | None:
        if isinstance(value, Mapping):
            return value
        if isinstance(value, torch.Tensor) or callable(value):
            return None
        if dataclasses.is_dataclass(value):
            return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.compare}
        # Such as a key-value cache, whose == would only ask whether it is the same object.
        if self.exact_leaves and not any("__eq__" in vars(c) for c in type(value).__mro__[:-1]):
            return getattr(value, "__dict__", None) or None
        return None

    def _leaves(self, actual: Any, expected: Any, path: str) -> str | None:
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
            if not _same_kind(a, b):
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
        return _core.mismatch(a, b, self.rtol, self.atol, self.equal_nan)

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
            return _core.mismatch(actual, expected, 0, 0, False)
        return _core.mismatch(actual, expected, self.rtol, self.atol, self.equal_nan)


def require_none(failures: list[str]) -> None:
    __tracebackhide__ = True
    if failures:
        raise AssertionError(listed(failures))


def listed(failures: list[str]) -> str:
    return _core.listed([failure.encode(errors="backslashreplace") for failure in failures])


def _is_dtensor(tensor: torch.Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and absent if unused
    return module is not None and isinstance(tensor, module.DTensor)


def _placed_alike(a: Any, b: Any) -> bool:
    return (
        _is_dtensor(a)
        and _is_dtensor(b)
        and (a.device_mesh, a.placements) == (b.device_mesh, b.placements)
        and not any(placement.is_partial() for placement in a.placements)
    )


def local(tensor: Any) -> torch.Tensor:
    """What this rank holds of a tensor."""
    held: torch.Tensor = tensor.to_local() if _is_dtensor(tensor) else tensor
    return held


def plain(tensor: Any) -> torch.Tensor:
    """A tensor whose memory holds its values. A DTensor is gathered, which all ranks must do."""
    values: torch.Tensor = tensor.detach().full_tensor() if _is_dtensor(tensor) else tensor.detach()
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


def _same_kind(a: Any, b: Any) -> bool:
    return type(a) is type(b) or (isinstance(a, Mapping) and isinstance(b, Mapping))


def _incomparable(actual: Any, expected: Any, path: str) -> TypeError:
    where = f" at {path}" if path else ""
    return TypeError(f"cannot compare {type(actual)} with {type(expected)}{where}")


def _brief(value: Any) -> str:
    text = f"a {type(value).__name__}" if isinstance(value, torch.Tensor) else repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
