"""What one rank holds of a tensor, and where that lies in the whole. Nothing here communicates."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from rankwise import _torch
from rankwise._host_memory import has_memory


@dataclass
class Local:
    values: torch.Tensor
    fields: dict[str, Any] = field(default_factory=dict)
    """What the manifest must say about its place."""


def local_part(tensor: Any) -> Local | None:
    """None for what has no values to record: a tracer's stand-in, or a partial maximum."""
    if not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor):
        return None
    with torch.no_grad():
        return _of_dtensor(tensor) if _torch.is_dtensor(tensor) else _of_plain(tensor)


def _of_plain(tensor: Any) -> Local | None:
    tensor = _torch.awaited(tensor)
    if _torch.is_stand_in(tensor) or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return None
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return Local(tensor.resolve_neg()) if has_memory(tensor) else None


def _of_dtensor(tensor: Any) -> Local | None:
    mesh = tensor.device_mesh
    coordinates = mesh.get_coordinate()
    local = _of_plain(_torch.local_tensor(tensor))
    if coordinates is None or local is None:
        return None
    indices = [torch.arange(length, device="cpu") for length in tensor.shape]
    term = 0
    for placement, size, at in zip(tensor.placements, mesh.shape, coordinates, strict=True):
        if placement.is_partial():
            term = term * size + at
            if (power := getattr(placement, "norm_type", None)) is not None:
                if not 0 < power < float("inf"):
                    return None
                if "power" not in local.fields:
                    local = Local(local.values.double() ** power, {"power": power})
            elif placement.reduce_op == "avg":
                local.values = local.values / size
            elif placement.reduce_op != "sum":
                return None
        elif not placement.is_replicate():
            # The placement splits the indices as it does the values, however it strides them.
            dim = placement.dim
            line = indices[dim].reshape([1] * dim + [-1])
            indices[dim] = _torch.split_as_placed(placement, line, size)[at].flatten()
    if [len(along) for along in indices] == list(local.values.shape):
        ranges = [_ranges(along) for along in indices]
        local.fields["shard"] = {"whole": list(tensor.shape), "ranges": ranges, "term": term}
    return local


def _ranges(indices: torch.Tensor) -> list[list[int]]:
    if len(indices) == 0:
        return []
    breaks = (indices.diff() != 1).nonzero().flatten()
    begins = [int(indices[0]), *indices[breaks + 1].tolist()]
    lasts = [*indices[breaks].tolist(), int(indices[-1])]
    return [[begin, last + 1] for begin, last in zip(begins, lasts, strict=True)]


def tensors_in(value: Any, path: str = "") -> list[tuple[str, torch.Tensor]]:
    """The tensors in nested lists, dicts and dataclasses, each with its path."""
    if isinstance(value, torch.Tensor):
        return [(path, value)]
    if isinstance(value, Mapping):
        children = list(value.items())
    elif isinstance(value, list | tuple):
        children = list(enumerate(value))
    elif dataclasses.is_dataclass(value):
        children = [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    else:
        return []
    prefix = f"{path}." if path else ""
    return [found for key, child in children for found in tensors_in(child, f"{prefix}{key}")]
