"""What one rank holds of a tensor, and where that lies in the whole. Nothing here communicates."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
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
    if _torch.is_wrapper(tensor):
        return None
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


def parts_in(
    value: Any, is_part: Callable[[Any], bool], path: str = "", *, in_objects: bool = False
) -> list[tuple[str, Any]]:
    """Those in nested lists, dicts and dataclasses, each with its path.

    With `in_objects`, also in any other object that holds tensors, as a batch may be.
    """
    if is_part(value):
        return [(path, value)]
    prefix = f"{path}." if path else ""
    children, in_objects = _children(value, in_objects)
    return [
        pair
        for key, child in children
        for pair in parts_in(child, is_part, f"{prefix}{key}", in_objects=in_objects)
    ]


OF_A_FREE_LEAF = (
    "the gradient of an input or other plain tensor",
    "it is no weight. To check it, give it to an optimizer, or put a trained layer before it",
)


def is_free_leaf(tensor: torch.Tensor) -> bool:
    """Whether backward leaves it a gradient, though it is no parameter."""
    return tensor.requires_grad and tensor.is_leaf and not isinstance(tensor, torch.nn.Parameter)


def tensors_in(value: Any, *, in_objects: bool = False) -> list[tuple[str, torch.Tensor]]:
    return parts_in(value, _is_tensor, in_objects=in_objects)


def map_parts(
    function: Callable[[Any], Any],
    value: Any,
    is_part: Callable[[Any], bool],
    *,
    in_objects: bool = False,
) -> Any:
    """A container is copied only if one of its parts is replaced."""
    if is_part(value):
        return function(value)
    children, in_objects = _children(value, in_objects)
    mapped = [map_parts(function, child, is_part, in_objects=in_objects) for _, child in children]
    if all(new is old for new, (_, old) in zip(mapped, children, strict=True)):
        return value
    if isinstance(value, tuple):
        is_named = hasattr(value, "_make")
        return type(value)(*mapped) if is_named else type(value)(mapped)
    copied = copy.copy(value)
    for (key, _), new in zip(children, mapped, strict=True):
        if isinstance(value, Mapping | list):
            copied[key] = new
        else:
            object.__setattr__(copied, key, new)
    return copied


def map_tensors(
    function: Callable[[torch.Tensor], torch.Tensor], value: Any, *, in_objects: bool = False
) -> Any:
    return map_parts(function, value, _is_tensor, in_objects=in_objects)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


def _children(value: Any, in_objects: bool) -> tuple[list[tuple[Any, Any]], bool]:
    """And whether to look into the objects among them. Not twice, as they may form a cycle."""
    if isinstance(value, Mapping):
        return list(value.items()), in_objects
    if isinstance(value, list | tuple):
        return list(enumerate(value)), in_objects
    if dataclasses.is_dataclass(value):
        names = [f.name for f in dataclasses.fields(value)]
        return [(name, getattr(value, name, None)) for name in names], in_objects
    is_open = in_objects and not callable(value) and not _is_tensor(value)
    attributes = getattr(value, "__dict__", {}) if is_open else {}
    return list(attributes.items()) if any(map(_is_tensor, attributes.values())) else [], False
