"""Sees the jumps in a pass that neither its graph nor its modules' outputs show.

A straight-through gradient hides a quantiser, and an L1 loss jumps at its target.
"""

import contextlib
import importlib
from collections.abc import Callable
from typing import Any

import torch

from rankwise import _torch
from rankwise._program.hooks import watch_operators
from rankwise._rank import rank_and_world

_QUANTISER, _NEAR_JUMP = -1, -3
_QUANTISERS = (
    *("round", "round_", "floor", "floor_", "_fused_moving_avg_obs_fq_helper"),
    *("fake_quantize_per_tensor_affine_cachemask", "fake_quantize_per_channel_affine_cachemask"),
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams",
)
_JUMPS = (
    *("abs", "sign", "relu", "clamp", "clamp_min", "clamp_max", "hardtanh", "argmin", "argmax"),
    *("gt.Scalar", "ge.Scalar", "lt.Scalar", "le.Scalar"),
    *("gt.Tensor", "ge.Tensor", "lt.Tensor", "le.Tensor", "maximum", "minimum", "sort.stable"),
    *("elu", "elu_", "hardswish", "hardswish_", "hardsigmoid", "hardsigmoid_", "hardtanh_"),
    *("softshrink", "hardshrink", "grid_sampler_2d", "grid_sampler_3d"),
)
_NEAR = 2e-5
"""Of a typical value. Rounding and a few steps' drift move one less far."""
_MOST_TIES = 4
"""More values than this that lie right on a jump were put there, as by a mask."""


class Kinks:
    def __init__(self, in_model: Callable[[], bool]) -> None:
        self.found: set[tuple[int, int]] = set()
        """As the manifest's (width, kept)."""
        self.in_pass = False
        """From a call of a model until backward."""
        self._in_model = in_model

    def attach(self, stack: contextlib.ExitStack) -> None:
        # Our kernels import it when they are first called, and torch 2.6 calls them to import it.
        importlib.import_module("torch._dynamo")
        watch_operators(stack, _QUANTISERS, self._quantise)
        watch_operators(stack, _JUMPS, self._jump)

    def _quantise(self, _: str, op: _torch.Operator, keys: Any, /, *a: Any, **k: Any) -> Any:
        if self._in_model():
            self.found.add((_QUANTISER, 0))
        with _torch.unobserved():
            return op.redispatch(op.read_keys(keys)[0], *a, **k)

    def _jump(self, name: str, op: _torch.Operator, keys: Any, /, *a: Any, **k: Any) -> Any:
        keys, is_meta, _ = op.read_keys(keys)
        # Only a reference's kinks are read, and outputs show where a model's ReLUs have flipped.
        is_wanted = self.in_pass and (rank_and_world() or (0, 1))[1] == 1
        with _torch.unobserved():
            if is_wanted and not is_meta and not (name == "relu" and self._in_model()):
                self._look(name, op.defaults | dict(zip(op.argument_names, a, strict=False)) | k)
            return op.redispatch(keys, *a, **k)

    def _look(self, name: str, arguments: dict[str, Any]) -> None:
        values = arguments.pop("grid" if name.startswith("grid") else "self")
        is_plain = type(values) is torch.Tensor and values.layout == torch.strided
        if not is_plain or values.is_nested or not values.is_floating_point() or values.numel() < 2:
            return
        self.in_pass = False
        try:
            values = values.detach()
            limit = _NEAR * values.nan_to_num(0, 0, 0).abs().mean()
            for margins in _margins(name, values, arguments):
                near, ties = int((margins <= limit).sum()), int((margins == 0).sum())
                if near := near - ties * (ties > _MOST_TIES or not limit):
                    self.found.add((_NEAR_JUMP, margins.numel() // near))
        finally:
            self.in_pass = True


def _margins(name: str, values: torch.Tensor, arguments: dict[str, Any]) -> list[torch.Tensor]:
    """How far each outcome is from being another."""
    if name.startswith("grid"):
        return [_from_whole_pixels(values, arguments["input"].shape, arguments["align_corners"])]
    if name not in ("argmin", "argmax", "sort"):
        return [(values - _like(values, it)).abs() for it in _bounds(name.rstrip("_"), arguments)]
    dim = arguments["dim"]
    rows = values.flatten() if dim is None else values.movedim(dim, -1)
    if rows.shape[-1] < 2:
        return []
    nearest = rows.sort() if name == "sort" else rows.topk(2, largest=name == "argmax")
    return [nearest.values.diff().abs()]


def _bounds(name: str, arguments: dict[str, Any]) -> list[Any]:
    if name in ("hardswish", "hardsigmoid"):
        return [-3, 3]
    if name.endswith("shrink"):
        return [-arguments["lambd"], arguments["lambd"]]
    if name == "elu":
        return [] if arguments["alpha"] * arguments["input_scale"] == 1 else [0]
    return [bound for bound in arguments.values() if bound is not None] or [0]


def _like(values: torch.Tensor, bound: torch.Tensor | float) -> torch.Tensor | float:
    return bound.detach().to(values) if isinstance(bound, torch.Tensor) else bound


def _from_whole_pixels(grid: torch.Tensor, image: torch.Size, aligns_corners: bool) -> torch.Tensor:
    sizes = grid.new_tensor(image[:1:-1])
    pixels_per_unit = (sizes - int(aligns_corners)).clamp(min=1) / 2
    pixels = grid * pixels_per_unit + (sizes - 1) / 2
    return (pixels - pixels.round()).abs() / pixels_per_unit
