"""Widens a model's tensors together with those that share their memory.

`Module.double` gives each tensor new memory. What the program has kept, as from `state_dict()`, or
a flat buffer that gradients are views of, would no longer be part of the model.
"""

import gc
from typing import Any

import torch
from torch import nn

from rankwise import _torch
from rankwise._program.storages import on_this_rank, storage_of


def double_with_aliases(model: nn.Module) -> None:
    weights = list(model.parameters())
    gradients = [weight.grad for weight in weights if weight.is_leaf and weight.grad is not None]
    state = [it for it in (*weights, *gradients, *model.buffers()) if _can_widen(it)]
    for storage, tensors in _viewers_of(state).items():
        memory = on_this_rank(tensors[0]).new_empty(0).set_(storage).double()
        for tensor, data in [(tensor, _like(tensor, memory)) for tensor in tensors]:
            _torch.set_data(tensor, data)
    model.double()


def _can_widen(tensor: torch.Tensor) -> bool:
    is_narrow = tensor.is_floating_point() and tensor.dtype != torch.float64
    is_settable = tensor.is_leaf and not tensor.is_inference()
    return is_narrow and is_settable and storage_of(tensor) is not None


def _viewers_of(state: list[torch.Tensor]) -> dict[Any, list[torch.Tensor]]:
    """By storage, all living tensors that read it as `state` does."""
    dtypes = {storage_of(tensor): tensor.dtype for tensor in state}
    # `isinstance` would ask each object for its class, which may run its code.
    living = [it for it in gc.get_objects() if issubclass(type(it), torch.Tensor)] if state else []
    viewers: dict[Any, list[torch.Tensor]] = {}
    for tensor in filter(_can_widen, {id(it): it for it in state + living}.values()):
        if dtypes.get(storage := storage_of(tensor)) == tensor.dtype:
            viewers.setdefault(storage, []).append(tensor)
    return viewers


def _like(tensor: Any, memory: torch.Tensor) -> torch.Tensor:
    """A view of `memory` that lies where `tensor` does in its own."""
    local = on_this_rank(tensor)
    view = memory.as_strided(local.shape, local.stride(), local.storage_offset())
    if local is tensor:
        return view
    whole: torch.Tensor = tensor.from_local(
        view, tensor.device_mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride()
    )
    return whole
