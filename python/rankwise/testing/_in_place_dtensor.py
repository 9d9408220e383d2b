"""Turns an existing tensor object into a DTensor.

Python cannot give it the class DTensor, whose slots make a larger object. So it gets a proxy for that
class which keeps the same attributes in its dict, and which `isinstance` takes for a DTensor.
"""

import copy
from typing import Any

import torch
from torch.distributed.tensor import DTensor

_NOT_SHARED = {"__slots__", "__slotnames__", "__new__", "__init__", *DTensor.__slots__}


def _as_real(proxy: Any) -> Any:
    real = proxy.detach().requires_grad_(proxy.requires_grad)
    return torch.nn.Parameter(real, real.requires_grad) if proxy._is_param else real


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
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    torch._C._swap_tensor_impl(tensor, donor)
    vars(tensor).update(
        _local_tensor=donor._local_tensor, _spec=donor._spec, _is_param=is_parameter
    )
    tensor.__class__ = _Proxy
