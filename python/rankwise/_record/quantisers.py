"""Sees a program round its values, which a straight-through gradient hides from the graph."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from rankwise import _torch

KINK = (-1, 0)
"""In the manifest."""

_OPERATORS = (
    *("round", "round_", "floor", "floor_", "_fused_moving_avg_obs_fq_helper"),
    *("fake_quantize_per_tensor_affine_cachemask", "fake_quantize_per_channel_affine_cachemask"),
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams",
)


def attach(stack: contextlib.ExitStack, listener: Callable[[], None]) -> None:
    def kernel(operator: _torch.Operator, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        listener()
        with _torch.unobserved():
            return operator.redispatch(operator.read_keys(keys)[0], *args, **kwargs)

    library = _torch.library("aten", stack)
    for name in _OPERATORS:
        bound = functools.partial(kernel, _torch.Operator(getattr(torch.ops.aten, name).default))
        library.impl(name, _torch.never_compiled(bound), "BackendSelect", with_keyset=True)
