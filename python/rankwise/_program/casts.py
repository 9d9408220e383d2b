"""Has the float64 run sample the rounding of a program's own casts to 16 bits.

Left alone, it would round as the reference does, and show none of that noise. The casts stay, since
a kernel may need them.
"""

from typing import Any

import torch
from torch import nn

from rankwise import _torch

_BY_NAME = {"bfloat16": torch.bfloat16, "half": torch.float16}


def narrowed_to(name: str, args: Any, kwargs: Any) -> torch.dtype | None:
    """The 16-bit type to which this call casts something that training has computed, if any."""
    if name not in ("to", "type", "type_as", *_BY_NAME) or args[0].dtype != torch.float64:
        return None
    is_data = torch.is_grad_enabled() and not args[0].requires_grad
    converts_a_model = not torch.is_grad_enabled() and isinstance(args[0], nn.Parameter)
    if is_data or converts_a_model:
        return None
    named = [getattr(value, "dtype", value) for value in (*args[1:], *kwargs.values())]
    return _BY_NAME.get(name) or next((it for it in _BY_NAME.values() if it in named), None)


def dithered(values: torch.Tensor, narrow: torch.dtype) -> torch.Tensor:
    """Moved by less than half an ulp of `narrow`, so that what it holds exactly stays as it is."""
    with _torch.unobserved():
        as_if_drawn = (values.detach() * 1e9).sin().nan_to_num()
        return values * (1 + as_if_drawn * torch.finfo(narrow).eps / 5)
