"""Turns an existing tensor object into a DTensor.

Python cannot give it the class DTensor, whose slots make a larger object. So it gets a proxy class,
which keeps the same attributes in its dict, and which `isinstance` takes for a DTensor.
"""

import copy
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from rankwise import _torch

_NOT_SHARED = {"__slots__", "__slotnames__", "__new__", "__init__", *DTensor.__slots__}


def _as_real(proxy: Any) -> Any:
    real = proxy.detach().requires_grad_(proxy.requires_grad)
    is_parameter = isinstance(proxy, torch.nn.Parameter)
    return torch.nn.Parameter(real, real.requires_grad) if is_parameter else real


_Proxy = type(
    "DTensor",
    (torch.Tensor,),
    {name: value for name, value in vars(DTensor).items() if name not in _NOT_SHARED}
    | {
        "__class__": property(lambda self: DTensor),
        "__deepcopy__": lambda self, memo: copy.deepcopy(_as_real(self), memo),
        "__reduce_ex__": lambda self, protocol: _as_real(self).__reduce_ex__(protocol),
    },
)


def become(tensor: Any, donor: DTensor) -> None:
    """`tensor` takes over the value of `donor`, which must not be used again."""
    _torch.move_dtensor_into(tensor, donor)
    tensor.__class__ = _Proxy
