"""How far the outcomes of an operation that jumps are from being others."""

import math
from typing import Any

import torch

AT_ZERO = ("relu", "relu_", "leaky_relu", "leaky_relu_", "_prelu_kernel")
_AT_BOUNDS = (
    *("abs", "abs_", "sign", "sgn", "threshold", "threshold_", "softshrink", "hardshrink"),
    *("clamp", "clamp_", "clamp.Tensor", "clamp_min", "clamp_min_", "clamp_max", "clamp_max_"),
    *("gt.Scalar", "ge.Scalar", "lt.Scalar", "le.Scalar"),
    *("gt.Tensor", "ge.Tensor", "lt.Tensor", "le.Tensor", "maximum", "minimum", "fmax", "fmin"),
    *("hardtanh", "hardtanh_", "hardswish", "hardswish_", "hardsigmoid", "hardsigmoid_"),
    *("elu", "elu_"),
)
_EXTREMES = ("amax", "amin", "max", "min")
_CHOICES = (*_EXTREMES, "max.dim", "min.dim", "argmax", "argmin", "topk", "sort.stable")
JUMPS = (
    *AT_ZERO,
    *_AT_BOUNDS,
    *_CHOICES,
    *("linalg_vector_norm", "grid_sampler_2d", "grid_sampler_3d"),
)


def is_decision(name: str, values: torch.Tensor) -> bool:
    """Whether it makes labels or a mask, which no gradient flows through."""
    is_choice = name in _CHOICES and not values.requires_grad
    return is_choice or name in ("argmax", "argmin", "gt", "ge", "lt", "le")


def margins_of(name: str, values: torch.Tensor, arguments: dict[str, Any]) -> list[torch.Tensor]:
    """`name` is one of `JUMPS`, less its overload. `arguments` are its others."""
    dims = arguments.get("dim")
    gives_no_place = name.startswith(("amax", "amin", "linalg")) or (
        name in _EXTREMES and dims is None
    )
    if gives_no_place and not values.requires_grad:
        return []  # only its gradient would jump
    values = values.detach()
    if name.startswith("grid"):
        return [_from_whole_pixels(values, arguments["input"].shape, arguments["align_corners"])]
    if name == "linalg_vector_norm":
        if (order := arguments["ord"]) == math.inf:
            return _gaps(values.abs(), dims, 1, is_greatest=True)
        return [values.abs()] if order <= 1 else []
    if name == "sort":
        return _gaps(values, dims, values.numel(), is_greatest=True)
    if name in _CHOICES:
        return _gaps(values, dims, arguments.get("k", 1), arguments.get("largest", "max" in name))
    return [(values - _like(values, it)).abs() for it in _bounds(name, arguments)]


def _gaps(values: torch.Tensor, dims: Any, kept: int, is_greatest: bool) -> list[torch.Tensor]:
    """Between neighbours in order, down to the first that is not kept."""
    dims = [dims] if isinstance(dims, int) else dims or list(range(values.dim()))
    rows = values.movedim(dims, list(range(-len(dims), 0))).flatten(-len(dims))
    return [rows.topk(min(kept + 1, rows.shape[-1]), largest=is_greatest).values.diff().abs()]


def _bounds(name: str, arguments: dict[str, Any]) -> list[Any]:
    if name in AT_ZERO:
        return [0]
    if name.startswith(("hardswish", "hardsigmoid")):
        return [-3, 3]
    if name.startswith("threshold"):
        return [arguments["threshold"]]
    if name.endswith("shrink"):
        return [-arguments["lambd"], arguments["lambd"]]
    if name.startswith("elu"):
        return [] if arguments["alpha"] * arguments["input_scale"] == 1 else [0]
    return [bound for bound in arguments.values() if bound is not None] or [0]


def _like(values: torch.Tensor, bound: torch.Tensor | float) -> torch.Tensor | float:
    return bound.detach().to(values) if isinstance(bound, torch.Tensor) else bound


def _from_whole_pixels(grid: torch.Tensor, image: torch.Size, aligns_corners: bool) -> torch.Tensor:
    sizes = grid.new_tensor(image[:1:-1])
    pixels_per_unit = (sizes - int(aligns_corners)).clamp(min=1) / 2
    pixels = grid * pixels_per_unit + (sizes - 1) / 2
    return (pixels - pixels.round()).abs() / pixels_per_unit
