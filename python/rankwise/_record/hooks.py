"""Where a recorder attaches to torch. Every hook is undone when its ExitStack closes."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from rankwise import _torch
from rankwise._intercept import intercept
from rankwise._record.recorder import Recorder


def attach(recorder: Recorder, stack: contextlib.ExitStack) -> None:
    def backward(
        original: Callable[..., None], /, tensors: Any, grad_tensors: Any = None, *a: Any, **k: Any
    ) -> None:
        if not _torch.in_backward():
            recorder.before_backward(tensors)
        original(tensors, grad_tensors, *a, **k)

    def differentiate(original: Callable[..., Any], /, *a: Any, **k: Any) -> Any:
        recorder.settle_start()
        return original(*a, **k)

    def scaled_step(
        original: Callable[..., Any], scaler: Any, /, optimizer: Any, *a: Any, **k: Any
    ) -> Any:
        result = original(scaler, optimizer, *a, **k)
        is_watched = recorder.is_on and scaler.is_enabled()
        if is_watched and _torch.has_overflowed(scaler, optimizer):
            recorder.after_overflow()
        return result

    def clip_to_norm(
        original: Callable[..., None],
        /,
        parameters: Any,
        max_norm: float,
        total_norm: torch.Tensor,
        *a: Any,
        **k: Any,
    ) -> None:
        parameters = _listed(parameters)
        recorder.before_clipping(parameters, total_norm, float(max_norm))
        original(parameters, max_norm, total_norm, *a, **k)

    def clip_to_value(original: Callable[..., None], /, parameters: Any, *a: Any, **k: Any) -> None:
        parameters = _listed(parameters)
        recorder.before_clipping(parameters)
        original(parameters, *a, **k)

    # torch's global module hooks see no keyword arguments, and run before a module's own hooks,
    # in which DTensor and hand-written layers reduce the output.
    intercept(stack, *_torch.module_call(), recorder.call_module)
    intercept(stack, torch.autograd, "backward", backward)
    intercept(stack, torch.autograd, "grad", differentiate)
    intercept(stack, torch.GradScaler, "step", scaled_step)
    intercept(stack, *_torch.clipping_step(), clip_to_norm)
    intercept(stack, nn.utils, "clip_grads_with_norm_", clip_to_norm)
    intercept(stack, nn.utils, "clip_grad_value_", clip_to_value)
    stack.enter_context(register_optimizer_step_pre_hook(recorder.before_optimizer))
    stack.enter_context(register_optimizer_step_post_hook(recorder.after_optimizer))


def _listed(parameters: torch.Tensor | Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
