"""Has the float64 run sample the rounding of a program's own casts to 16 bits.

Left alone, it would round as the reference does, and show none of that noise. The casts stay, since
a kernel may need them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from rankwise import _torch

_BY_NAME = {"bfloat16": torch.bfloat16, "half": torch.float16}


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


def _dithered(values: torch.Tensor, narrow: torch.dtype) -> torch.Tensor:
    """Moved by less than half an ulp of `narrow`, so that what it holds exactly stays as it is."""
    with _torch.unobserved():
        as_if_drawn = (values.detach() * 1e9).sin().nan_to_num()
        return values * (1 + as_if_drawn * torch.finfo(narrow).eps / 5)
