"""A tensor's memory on this rank, and a digest of a few of its values."""

import zlib
from typing import Any

import torch

from rankwise import _torch
from rankwise._host_memory import has_memory

_SAMPLED = 64


def on_this_rank(tensor: torch.Tensor) -> torch.Tensor:
    return _torch.local_tensor(tensor) if _torch.is_dtensor(tensor) else tensor


def storage_of(tensor: torch.Tensor) -> Any:
    """None for a tensor that has no plain memory."""
    tensor = on_this_rank(tensor)
    is_plain = tensor.layout == torch.strided and not _torch.is_wrapper(tensor)
    if not is_plain or torch.nn.parameter.is_lazy(tensor) or tensor.is_nested:
        return None
    return tensor.untyped_storage() if has_memory(tensor) else None


def sampled_digest(tensor: torch.Tensor, so_far: int = 0) -> int:
    """Of its shape and a few of its values, which tell one draw from another."""
    if storage_of(tensor) is None:
        return so_far
    return digest_of_flat(tensor.shape, on_this_rank(tensor).flatten(), so_far)


def digest_of_flat(shape: tuple[int, ...], values: Any, so_far: int) -> int:
    sample = (shape, values[:: len(values) // _SAMPLED + 1].tolist())
    return zlib.crc32(repr(sample).encode(), so_far)
