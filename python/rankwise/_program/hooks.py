"""Where an observer attaches to torch. Every hook is undone when its ExitStack closes."""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from rankwise import _torch
from rankwise._intercept import intercept


class Observer(abc.ABC):
    """The events of a training loop."""

    @property
    @abc.abstractmethod
    def is_on(self) -> bool: ...

    @abc.abstractmethod
    def call_module(
        self, call: Callable[..., Any], module: nn.Module, /, *a: Any, **k: Any
    ) -> Any: ...

    @abc.abstractmethod
    def settle_start(self) -> None:
        """From here on, a change of the weights is training rather than setting up."""

    @abc.abstractmethod
    def before_backward(self, roots: Any) -> None: ...

    @abc.abstractmethod
    def before_clipping(
        self, parameters: list[torch.Tensor], norm: torch.Tensor | None = None, limit: float = 0
    ) -> None: ...

    def after_clipping(self) -> None:  # noqa: B027 (a recording has no use for it)
        pass

    @abc.abstractmethod
    def before_optimizer(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None: ...

    @abc.abstractmethod
    def after_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None: ...

    def before_unscaling(self, loss_scale: float) -> None:  # noqa: B027
        pass

    @abc.abstractmethod
    def list_as_unchecked(self, what: str, why: str) -> None: ...

    @abc.abstractmethod
    def after_overflow(self) -> None:
        """A GradScaler has skipped the step."""

    @abc.abstractmethod
    def before_capture(self) -> None:
        """Must stop for good: reading a tensor would break a CUDA graph, and replays are unseen."""


CAPTURED = "the program captured a CUDA graph, whose replays cannot be seen; turn graphs off"


def attach(observer: Observer, stack: contextlib.ExitStack) -> None:
    def backward(
        original: Callable[..., None], /, tensors: Any, grad_tensors: Any = None, *a: Any, **k: Any
    ) -> None:
        if not _torch.in_backward():
            observer.before_backward(tensors)
        original(tensors, grad_tensors, *a, **k)

    def differentiate(original: Callable[..., Any], /, *a: Any, **k: Any) -> Any:
        observer.settle_start()
        return original(*a, **k)

    def scaled_step(
        original: Callable[..., Any], scaler: Any, /, optimizer: Any, *a: Any, **k: Any
    ) -> Any:
        is_watched = observer.is_on and scaler.is_enabled()
        if is_watched:
            observer.before_unscaling(scaler.get_scale())
        result = original(scaler, optimizer, *a, **k)
        if is_watched and _torch.has_overflowed(scaler, optimizer):
            observer.after_overflow()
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
        observer.before_clipping(parameters, total_norm, float(max_norm))
        original(parameters, max_norm, total_norm, *a, **k)
        observer.after_clipping()

    def clip_to_value(original: Callable[..., None], /, parameters: Any, *a: Any, **k: Any) -> None:
        parameters = _listed(parameters)
        observer.before_clipping(parameters)
        original(parameters, *a, **k)

    def capture(original: Callable[..., None], /, *a: Any, **k: Any) -> None:
        if observer.is_on:
            observer.before_capture()
        original(*a, **k)

    def watch(owner: Any, name: str, handler: Callable[..., Any]) -> None:
        # A trace is no training, and what we did would become part of it.
        def unless_tracing(original: Callable[..., Any], /, *a: Any, **k: Any) -> Any:
            return original(*a, **k) if _torch.is_tracing() else handler(original, *a, **k)

        intercept(stack, owner, name, unless_tracing)

    def as_step_hook(hook: Callable[..., Any]) -> Any:
        return _torch.never_compiled(lambda *a: None if _torch.is_tracing() else hook(*a))

    # torch's global module hooks see no keyword arguments, and run before a module's own hooks,
    # in which DTensor and hand-written layers reduce the output.
    watch(*_torch.module_call(), observer.call_module)
    watch(torch.autograd, "backward", backward)
    watch(torch.autograd, "grad", differentiate)
    watch(torch.cuda.CUDAGraph, "capture_begin", capture)
    watch(torch.GradScaler, "step", scaled_step)
    watch(*_torch.clipping_step(), clip_to_norm)
    watch(nn.utils, "clip_grads_with_norm_", clip_to_norm)
    watch(nn.utils, "clip_grad_value_", clip_to_value)
    stack.enter_context(register_optimizer_step_pre_hook(as_step_hook(observer.before_optimizer)))
    stack.enter_context(register_optimizer_step_post_hook(as_step_hook(observer.after_optimizer)))


def watch_operators(
    stack: contextlib.ExitStack, names: Iterable[str], handler: Callable[..., Any]
) -> None:
    """Has each call go to `handler(name, operator, keys, ...)`, which must redispatch it."""
    library = _torch.library("aten", stack)
    for name in names:
        packet, _, overload = name.partition(".")
        operator = _torch.Operator(getattr(getattr(torch.ops.aten, packet), overload or "default"))
        kernel = _torch.never_compiled(functools.partial(handler, packet, operator))
        library.impl(name, kernel, "BackendSelect", with_keyset=True)


def _listed(parameters: torch.Tensor | Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
