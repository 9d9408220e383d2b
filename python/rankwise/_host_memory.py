"""Hands a tensor's values to the core, which knows nothing of torch."""

import torch

from rankwise import _core, _torch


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
    dtype = str(tensor.dtype).removeprefix("torch.")
    return _core.Tensor(tensor, dtype, address, tensor.shape, tensor.stride())


def has_memory(tensor: torch.Tensor) -> bool:
    """False for a stand-in, and for a tensor whose storage was freed, as FSDP does."""
    if tensor.is_meta or _torch.is_stand_in(tensor):
        return False
    return tensor.numel() == 0 or tensor.untyped_storage().size() > 0
