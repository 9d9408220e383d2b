"""Where a recorder attaches to torch. Every hook is undone when its ExitStack closes."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.utils import clip_grad
from torch.optim import optimizer as optimizers

if TYPE_CHECKING:
    from rankwise._record import Recorder

_behind_the_first: dict[Callable[..., Any], SimpleNamespace] = {}


def intercept(
    stack: contextlib.ExitStack,
    owner: Any,
    name: str,
    handler: Callable[..., Any],
    *,
    stays_first: bool = False,
) -> None:
    """Has calls of `owner.name(...)` go to `handler(original, ...)`, unless torch is compiling.

    A later handler runs before this one, unless this one `stays_first`.
    """
    original = getattr(owner, name)
    if original in _behind_the_first:
        return intercept(stack, _behind_the_first[original], "function", handler)
    behind = SimpleNamespace(function=original)

    @functools.wraps(original)
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(*args, **kwargs)
        return handler(behind.function, *args, **kwargs)

    if stays_first:
        _behind_the_first[intercepted] = behind
        stack.callback(_behind_the_first.pop, intercepted)
    setattr(owner, name, intercepted)
    stack.callback(setattr, owner, name, original)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def in_shape_inference() -> bool:
    """Whether torch.distributed.pipelining is running a stage only to learn its shapes."""
    return any(
        frame.f_code.co_name.endswith(("_metadata_inference", "_shape_inference"))
        and frame.f_globals.get("__name__", "").startswith("torch.distributed.pipelining")
        for frame in _frames()
    )


def in_construction() -> bool:
    """Whether a model that is still being built is trying out one of its parts."""
    return any(
        frame.f_code.co_name == "register_parametrization"
        or (
            frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), nn.Module)
        )
        for frame in _frames()
    )


def attach(recorder: "Recorder", stack: contextlib.ExitStack) -> None:
    def backward(
        original: Callable[..., None], /, tensors: Any, grad_tensors: Any = None, *a: Any, **k: Any
    ) -> None:
        if not in_backward():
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
        if is_watched and any(scaler._found_inf_per_device(optimizer).values()):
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
    intercept(stack, nn.Module, "_call_impl", recorder.call_module)
    intercept(stack, torch.autograd, "backward", backward)
    intercept(stack, torch.autograd, "grad", differentiate)
    intercept(stack, torch.GradScaler, "step", scaled_step)
    # clip_grad_norm_ looks up the first at each call, however the program imported it.
    intercept(stack, clip_grad, "_clip_grads_with_norm_", clip_to_norm)
    intercept(stack, nn.utils, "clip_grads_with_norm_", clip_to_norm)
    intercept(stack, nn.utils, "clip_grad_value_", clip_to_value)
    stack.enter_context(optimizers.register_optimizer_step_pre_hook(recorder.before_optimizer))
    stack.enter_context(optimizers.register_optimizer_step_post_hook(recorder.after_optimizer))


def _listed(parameters: torch.Tensor | Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
