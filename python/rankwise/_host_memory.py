"""Hands tensors' values to and from the core, which knows nothing of torch."""

import ctypes
import functools
from typing import Any

import torch

from rankwise import _core, _torch

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def is_ordinary(tensor: Any) -> bool:
    """Whether it is a plain tensor whose values lie in host memory as they are."""
    try:
        return (
            type(tensor) in _PLAIN_TYPES
            and tensor.is_cpu
            and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
            # Unstored zeros and freed storage have no address, and sparse or wrapped tensors raise.
            and tensor.data_ptr() > tensor.storage_offset() * tensor.itemsize
        )
    except RuntimeError:
        return False


def memory_of(tensor: torch.Tensor) -> _core.Tensor:
    """Of a tensor that `is_ordinary`."""
    dtype = _name_of(tensor.dtype)
    return _core.Tensor(tensor, dtype, tensor.data_ptr(), tensor.shape, tensor.stride())


@functools.cache
def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def in_host_memory(tensor: torch.Tensor) -> _core.Tensor:
    """The memory of a plain tensor, or of a copy if it is sparse, lazy or on another device."""
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if _torch.is_unstored_zeros(tensor):
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    address = 0
    if has_memory(tensor):
        if not tensor.is_cpu or tensor.is_conj() or tensor.is_neg():
            tensor = tensor.resolve_conj().resolve_neg().cpu()
        address = tensor.data_ptr()
    return _core.Tensor(tensor, _name_of(tensor.dtype), address, tensor.shape, tensor.stride())


def fingerprint(tensor: torch.Tensor) -> dict[str, Any]:
    """A plain tensor's digest, dtype and shape."""
    return _core.store_put("", in_host_memory(tensor))


def from_host_memory(reply: dict[str, Any]) -> torch.Tensor:
    """A copy of the values that the core has replied with."""
    tensor = torch.empty(reply["shape"], dtype=getattr(torch, reply["dtype"]), device="cpu")
    ctypes.memmove(tensor.data_ptr(), reply["address"], reply["bytes"])
    return tensor


def has_memory(tensor: torch.Tensor) -> bool:
    """False for a stand-in, and for a tensor whose storage was freed, as FSDP does."""
    if tensor.is_meta or _torch.is_stand_in(tensor):
        return False
    return tensor.numel() == 0 or tensor.untyped_storage().size() > 0
