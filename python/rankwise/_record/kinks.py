"""Sees the jumps in a pass that neither its graph nor its modules' outputs show.

A straight-through gradient hides a quantiser, and an L1 loss jumps at its target.
"""

import contextlib
import importlib
import weakref
from collections.abc import Callable
from typing import Any

import torch

from rankwise import _torch
from rankwise._host_memory import has_memory
from rankwise._program.hooks import watch_operators
from rankwise._rank import rank_and_world
from rankwise._record.margins import AT_ZERO, JUMPS, is_decision, margins_of

Kink = tuple[int, int]
"""The manifest's (width, kept)."""

_QUANTISER, _NEAR_JUMP, _NEAR_DECISION = -1, -3, -5
_QUANTISERS = (
    *("round", "round_", "floor", "floor_", "_fused_moving_avg_obs_fq_helper"),
    *("fake_quantize_per_tensor_affine_cachemask", "fake_quantize_per_channel_affine_cachemask"),
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams",
)
_NEAR = 2e-5
"""Of a typical value. Rounding and a few steps' drift move one less far."""
_MOST_TIES = 4
"""More values than this that lie right on a jump were put there, as by a mask."""


class Kinks:
    def __init__(self, in_model: Callable[[], bool]) -> None:
        self._after_call = self._in_pass = False
        """From any call of a model, and from one with gradients, until backward."""
        self._in_model = in_model
        self.begin_step()

    def begin_step(self) -> None:
        self._found: set[Kink] = set()
        self._shown: weakref.WeakSet[Any] = weakref.WeakSet()
        """The storages of the recorded outputs, whose signs show where a ReLU has flipped."""
        self._unless_shown: list[tuple[weakref.ref[Any], set[Kink]]] = []
        """Those of a ReLU whose input is no such output, with the storage of its result."""

    def before_call(self, has_gradients: bool) -> None:
        self._after_call = True
        self._in_pass |= has_gradients

    def end_pass(self) -> None:
        self._after_call = self._in_pass = False

    def recorded(self, output: torch.Tensor) -> None:
        if _is_plain(output) and has_memory(output):
            self._shown.add(storage := output.untyped_storage())
            self._unless_shown = [it for it in self._unless_shown if it[0]() is not storage]

    def found(self) -> set[Kink]:
        return self._found.union(*(kinks for _, kinks in self._unless_shown))

    def attach(self, stack: contextlib.ExitStack) -> None:
        # Our kernels import it when they are first called, and torch 2.6 calls them to import it.
        importlib.import_module("torch._dynamo")
        watch_operators(stack, _QUANTISERS, self._quantise)
        watch_operators(stack, JUMPS, self._jump)

    def _quantise(self, _: str, op: _torch.Operator, keys: Any, /, *a: Any, **k: Any) -> Any:
        if self._in_model():
            self._found.add((_QUANTISER, 0))
        with _torch.unobserved():
            return op.redispatch(op.read_keys(keys)[0], *a, **k)

    def _jump(self, name: str, op: _torch.Operator, keys: Any, /, *a: Any, **k: Any) -> Any:
        keys, is_meta, _ = op.read_keys(keys)
        with _torch.unobserved():
            # Only a reference's kinks are read.
            if not self._after_call or is_meta or (rank_and_world() or (0, 1))[1] > 1:
                return op.redispatch(keys, *a, **k)
            near = self._near_jumps(
                name, op.defaults | dict(zip(op.argument_names, a, strict=False)) | k
            )
            result = op.redispatch(keys, *a, **k)
            if near and name in AT_ZERO:
                self._unless_shown.append((weakref.ref(result.untyped_storage()), near))
            else:
                self._found |= near
            return result

    def _near_jumps(self, name: str, arguments: dict[str, Any]) -> set[Kink]:
        values = arguments.pop("grid" if name.startswith("grid") else "self")
        if not _is_plain(values) or (name in AT_ZERO and values.untyped_storage() in self._shown):
            return set()
        decides = is_decision(name, values)
        if not (self._in_pass or decides):
            return set()
        # In 16 bits many paths flip, which the noise shows, and few decisions.
        share = max(_NEAR, 2 * torch.finfo(values.dtype).eps) if decides else _NEAR
        self._after_call = False
        try:
            found = set()
            for margins in margins_of(name, values, arguments):
                limit = share * values.detach().nan_to_num(0, 0, 0).abs().mean()
                near, ties = int((margins <= limit).sum()), int((margins == 0).sum())
                if near := near - ties * (ties > _MOST_TIES or not limit):
                    found.add((_NEAR_DECISION if decides else _NEAR_JUMP, margins.numel() // near))
            return found
        finally:
            self._after_call = True


def _is_plain(values: torch.Tensor) -> bool:
    is_dense = type(values) is torch.Tensor and values.layout == torch.strided
    return is_dense and not values.is_nested and values.is_floating_point() and values.numel() > 1
