"""Helpers that prepare a test's tensors, layers and seeds."""

import os
import random
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
import torch.distributed as dist


def set_seed(seed: int) -> None:
    """Seeds Python, NumPy and torch."""
    random.seed(seed)
    os.environ["PYTHONHASHSEED"] = str(seed % 2**32)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def seed_all(seed: int, cuda_deterministic: bool = False) -> None:
    """`set_seed`, and chooses between cuDNN's deterministic and its fastest algorithms."""
    set_seed(seed)
    torch.backends.cudnn.deterministic = cuda_deterministic
    torch.backends.cudnn.benchmark = not cuda_deterministic


def debug_print(ranks: Collection[int], *args: Any) -> None:
    """Prints on those ranks; then all wait at a barrier."""
    grouped = dist.is_initialized()
    if (dist.get_rank() if grouped else 0) in ranks:
        print(" ".join(map(str, args)) + "\n", end="", flush=True)  # one write, so lines stay whole
    if grouped:
        dist.barrier()


def broadcast_tensor_chunk(
    tensor: torch.Tensor, chunk_size: int = 1, local_rank: int = 0
) -> torch.Tensor:
    """Broadcasts from rank 0, and copies one of `chunk_size` chunks of the last dimension."""
    dense = tensor.detach().contiguous()  # Gloo would write outside a strided view
    dist.broadcast(dense, src=0)
    if not tensor.is_contiguous() and dist.get_rank() != 0:
        tensor.detach().copy_(dense)
    return tensor.chunk(chunk_size, dim=-1)[local_rank].clone()


def split_param_single_dim_tp1d(
    dim: int, param: torch.Tensor, pg: dist.ProcessGroup | None
) -> None:
    """Turns `param`, in place, into a DTensor of which each rank keeps its chunk along `dim`."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Replicate, Shard

    from rankwise.testing._in_place_dtensor import become

    if isinstance(param, DTensor):
        raise ValueError(f"the parameter is already split, as {param.placements}: split it once")
    if not -param.ndim <= dim < param.ndim:
        raise IndexError(f"cannot split dimension {dim} of a tensor of shape {list(param.shape)}")
    group: Any = pg or dist.group.WORLD
    mesh = DeviceMesh.from_group(group, param.device.type)

    def split(whole: torch.Tensor) -> Any:
        replicated = DTensor.from_local(whole.detach(), mesh, [Replicate()], run_check=False)
        return replicated.redistribute(placements=[Shard(dim % param.ndim)]).clone()

    sharded = split(param).requires_grad_(param.requires_grad)
    if param.grad is not None:
        sharded.grad = split(param.grad)
    become(param, sharded)


def split_param_row_tp1d(param: torch.Tensor, pg: dist.ProcessGroup | None) -> None:
    """Shards the first dimension."""
    split_param_single_dim_tp1d(0, param, pg)


def split_param_col_tp1d(param: torch.Tensor, pg: dist.ProcessGroup | None) -> None:
    """Shards the last dimension."""
    split_param_single_dim_tp1d(-1, param, pg)


def replace_parameter_add_grad(
    layer: torch.nn.Module, weight: torch.Tensor | None = None, bias: torch.Tensor | None = None
) -> None:
    """Installs the given tensors as the layer's trainable parameters."""
    for name, value in (("weight", weight), ("bias", bias)):
        if value is not None:
            parameter = (
                value if isinstance(value, torch.nn.Parameter) else torch.nn.Parameter(value)
            )
            setattr(layer, name, parameter.requires_grad_())
