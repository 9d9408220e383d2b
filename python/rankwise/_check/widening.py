"""Has fp32 stand for a program's 16-bit types, so that rounding hides no fault of logic."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from rankwise import _torch
from rankwise._intercept import intercept
from rankwise._program.tensors import map_tensors, tensors_in

_NARROW = (torch.bfloat16, torch.float16)
_CASTS = (torch.Tensor.bfloat16, torch.Tensor.half)
_AUTOCAST = ("device_type", "dtype", "enabled", "cache_enabled")
# Their dtype says how to read bytes.
_REINTERPRETING = {"view", "frombuffer", "asarray", "from_file"}


def _wide(value: Any) -> Any:
    return torch.float32 if isinstance(value, torch.dtype) and value in _NARROW else value


def _cast(values: Any, old: tuple[torch.dtype, ...], new: torch.dtype) -> Any:
    return map_tensors(lambda tensor: tensor.to(new) if tensor.dtype in old else tensor, values)


class _Widening(TorchFunctionMode):
    def __init__(self, stays_narrow: Callable[[torch.dtype], None]) -> None:
        super().__init__()
        self._stays_narrow = stays_narrow

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        func = _torch.unpatched(func)
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func in _CASTS:
            func = torch.Tensor.float
        elif name not in _REINTERPRETING:
            args, kwargs = tuple(map(_wide, args)), {k: _wide(v) for k, v in kwargs.items()}
        try:
            result = func(*args, **kwargs)
        except RuntimeError:
            if name.endswith("_") or name in ("backward", "grad"):
                raise
            result = self._in_other_types(func, args, kwargs)
            if result is None:
                raise
        # What was loaded is widened at its first use.
        is_loaded = isinstance(result, torch.Tensor) and result.dtype in _NARROW
        return result.float() if is_loaded and not name.endswith("_") else result

    def _in_other_types(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """For operands that torch will not mix, or a kernel that has no wide form."""
        floats = {t.dtype for _, t in tensors_in((args, kwargs)) if t.is_floating_point()}
        if not floats:
            return None
        widest = torch.float64 if torch.float64 in floats else torch.float32
        for dtype in dict.fromkeys((widest, torch.float32, torch.bfloat16)):
            if floats != {dtype}:
                with contextlib.suppress(RuntimeError):
                    narrow_args, narrow_kwargs = _cast((args, kwargs), tuple(floats), dtype)
                    result = func(*narrow_args, **narrow_kwargs)
                    self._stays_narrow(dtype)
                    return _cast(result, (dtype,), widest)
        return None


def attach(stack: contextlib.ExitStack, stays_narrow: Callable[[torch.dtype], None]) -> None:
    mode = _Widening(stays_narrow)

    def autocast(original: Callable[..., None], /, context: Any, *a: Any, **k: Any) -> None:
        """It stays on, since a program may branch on that, and casts to fp32."""
        arguments = dict(zip(_AUTOCAST, a, strict=False)) | k
        if arguments.get("dtype") in (None, torch.float32):
            arguments["dtype"] = torch.float16  # what was asked for has been widened
        original(context, **arguments)

    def set_autocast(original: Callable[..., None], device: str, dtype: torch.dtype, /) -> None:
        original(device, _wide(dtype))

    def set_default(original: Callable[..., None], dtype: torch.dtype, /) -> None:
        original(_wide(dtype))

    def load(original: Callable[..., Any], /, *a: Any, **k: Any) -> Any:
        with _torch.unobserved():
            return _cast(original(*a, **k), _NARROW, torch.float32)

    def register(original: Callable[..., None], module: Any, name: str, weight: Any, /) -> None:
        if isinstance(weight, nn.Parameter) and weight.dtype in _NARROW:
            weight.data = weight.data.float()
        original(module, name, weight)

    def run_backward(original: Callable[..., Any], /, *a: Any, **k: Any) -> Any:
        # The call of backward has taken the mode off, and recomputation needs it.
        with mode:
            return original(*a, **k)

    intercept(stack, torch.autocast, "__init__", autocast)
    intercept(stack, torch, "set_autocast_dtype", set_autocast)
    intercept(stack, torch, "set_default_dtype", set_default)
    intercept(stack, torch, "load", load)
    intercept(stack, nn.Module, "register_parameter", register)
    intercept(stack, *_torch.engine_call(), run_backward)
    stack.enter_context(mode)
