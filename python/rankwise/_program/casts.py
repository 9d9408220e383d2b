"""Has the float64 run show the rounding that comes of a program's own casts.

Left alone, it would round as the reference does, and show none of that noise. Casts to 16 bits
stay, since a kernel may need them, and round anew. Those to fp32 are left out.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from rankwise import _torch

_BY_NAME = {"bfloat16": torch.bfloat16, "half": torch.float16}
_CASTING = ("float", "to", "type", "log_softmax", "sum", "mean", "cumsum")


class Casts(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.follows_backward = False
        """Whether the update is still to come, so that what needs no gradient may be one."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        func = func if torch.compiler.is_compiling() else _torch.unpatched(func)
        return func(*self.with_dither(getattr(func, "__name__", ""), args, kwargs), **kwargs)

    def with_dither(self, name: str, args: Any, kwargs: Any) -> Any:
        """The arguments, moved if the call casts something that training has computed."""
        if name not in ("to", "type", "type_as", *_BY_NAME) or args[0].dtype != torch.float64:
            return args
        is_data = torch.is_grad_enabled() and not (args[0].requires_grad or self.follows_backward)
        converts_a_model = not torch.is_grad_enabled() and isinstance(args[0], nn.Parameter)
        named = [getattr(value, "dtype", value) for value in (*args[1:], *kwargs.values())]
        narrow = _BY_NAME.get(name) or next((it for it in _BY_NAME.values() if it in named), None)
        if is_data or converts_a_model or narrow is None:
            return args
        return (_dithered(args[0], narrow), *args[1:])


def kept_wide(
    func: Callable[..., Any], args: Any, kwargs: Any
) -> tuple[Callable[..., Any], Any, Any]:
    """The call with float64 for fp32, if it takes an activation, as `logits.float()` does."""
    values = args[0] if args else None
    asks_for_fp32 = any(it is torch.float32 for it in (*args, *kwargs.values()))
    if not (asks_for_fp32 or func is torch.Tensor.float) or not isinstance(values, torch.Tensor):
        return func, args, kwargs
    is_activation = values.dtype == torch.float64 and not isinstance(values, nn.Parameter)
    name = getattr(func, "__name__", "")
    # A mask of float64's least number would be infinite in a softmax.
    if not is_activation or not (name == "softmax" or (values.requires_grad and name in _CASTING)):
        return func, args, kwargs

    def wide(value: Any) -> Any:
        return torch.float64 if value is torch.float32 else value

    func = torch.Tensor.double if name == "float" else func
    return func, tuple(map(wide, args)), {key: wide(value) for key, value in kwargs.items()}


def _dithered(values: torch.Tensor, narrow: torch.dtype) -> torch.Tensor:
    """Moved by less than half an ulp of `narrow`, so that what it holds exactly stays as it is."""
    with _torch.unobserved():
        as_if_drawn = (values.detach() * 1e9).sin().nan_to_num()
        return values * (1 + as_if_drawn * torch.finfo(narrow).eps / 5)
