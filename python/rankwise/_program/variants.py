"""Changes to a program that make a comparison possible: float64, and no dropout."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules.lazy import LazyModuleMixin
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from rankwise import _torch
from rankwise._intercept import intercept
from rankwise._program.aliases import double_with_aliases
from rankwise._program.callers import in_construction
from rankwise._program.casts import Casts, kept_wide
from rankwise._program.models import has_parameters, outermost
from rankwise._program.optimizers import parameters_of, state_of
from rankwise._program.sums import Sums
from rankwise._program.tensors import map_tensors, tensors_in

_DRAWS = {"rand", "randn", "rand_like", "randn_like", "normal_", "uniform_"}


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _wide_dtype(tensor: torch.Tensor) -> torch.dtype:
    return torch.complex128 if tensor.is_complex() else torch.float64


def _is_narrow(tensor: torch.Tensor) -> bool:
    return _is_inexact(tensor) and tensor.dtype != _wide_dtype(tensor)


def _mixes_widths(values: Any) -> bool:
    return len({_is_narrow(t) for _, t in tensors_in(values) if _is_inexact(t)}) > 1


def _widened(values: Any) -> Any:
    with _torch.unobserved():
        return map_tensors(lambda t: t.to(_wide_dtype(t)) if _is_narrow(t) else t, values)


def _in_fp32(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """For a kernel that has no wide form, as a grouped product, or that would draw otherwise."""
    args, kwargs = map_tensors(lambda t: t.float() if t.is_floating_point() else t, (args, kwargs))
    return _widened(func(*args, **kwargs))


def _drawn_in_fp32(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """One seed gives other numbers in float64."""
    if _writes_first_argument(func):
        return args[0].copy_(func(args[0].detach().float(), *args[1:], **kwargs))
    drawn = func(*args, **kwargs | {"dtype": torch.float32, "requires_grad": False})
    return drawn.double().requires_grad_(kwargs.get("requires_grad", False))


def _asks_for_float64(args: Any, kwargs: Any) -> bool:
    return (
        kwargs.get("dtype") or getattr(args[0] if args else None, "dtype", None)
    ) is torch.float64


def _writes_first_argument(func: Callable[..., Any]) -> bool:
    name = getattr(func, "__name__", "")
    is_setter = name in ("__setitem__", "__set__")  # as of a master weight's `grad`
    is_collective = getattr(func, "__module__", "") == torch.distributed.all_gather.__module__
    return is_setter or is_collective or (name.endswith("_") and not name.endswith("__"))


def _observed_in_fp32(func: Callable[..., Any], values: Any, /, *args: Any, **kwargs: Any) -> Any:
    """torch's default quantiser has no wide kernel, and writes to its buffers."""
    for _, buffer in tensors_in(args):
        if buffer.dtype == torch.float64:
            _torch.set_data(buffer, buffer.data.float())
    return func(values.float(), *args, **kwargs).to(values.dtype)


def _with_narrow_epsilon(
    input: torch.Tensor, normalized_shape: Any, weight: Any = None, eps: float | None = None
) -> tuple[Any, ...]:
    """That of `rms_norm` defaults to the dtype's, which would make it another function."""
    return input, normalized_shape, weight, torch.finfo(torch.float32).eps if eps is None else eps


class _WidenOnConflict(TorchFunctionMode):
    """Widens a target, a mask or a constant where torch refuses to mix it with float64."""

    def __init__(self) -> None:
        super().__init__()
        self.has_widened = self.has_widened_fp32 = False
        self.casts = Casts()
        self._sums = Sums()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        func, kwargs = (
            func if torch.compiler.is_compiling() else _torch.unpatched(func),
            kwargs or {},
        )
        name = getattr(func, "__name__", "")
        if name == "fused_moving_avg_obs_fake_quant":
            return _observed_in_fp32(func, *args, **kwargs)
        if name in _DRAWS and self.has_widened_fp32 and _asks_for_float64(args, kwargs):
            return _drawn_in_fp32(func, args, kwargs)
        if name == "bernoulli" and self.has_widened_fp32 and _asks_for_float64(args, {}):
            return _in_fp32(func, args, kwargs)
        if self.has_widened:
            func, args, kwargs = kept_wide(func, args, kwargs)
        if name == "rms_norm" and self.has_widened:
            args, kwargs = _with_narrow_epsilon(*args, **kwargs), {}
        if self.has_widened_fp32:
            args = self.casts.with_dither(name, args, kwargs)
        # Older releases of torch refuse a loss's narrow target only in backward, and DTensor
        # prints its refusals.
        is_strict = name.endswith("_loss") or name == "lerp_"
        if not (is_strict and _mixes_widths((args, kwargs))):
            try:
                result = func(*args, **kwargs)
                if torch.compiler.is_compiling():
                    return result
                return self._sums.rounded_otherwise(func, args, kwargs, result)
            except RuntimeError as error:
                if not _mixes_widths((args, kwargs)):
                    if "Double" not in str(error) or _writes_first_argument(func):
                        raise
                    return _in_fp32(func, args, kwargs)
        for _, written in tensors_in(args[:1]) if _writes_first_argument(func) else ():
            if _is_narrow(written):
                _torch.set_data(written, _widened(written.data))
        return func(*_widened(args), **_widened(kwargs))


@contextlib.contextmanager
def in_float64(*, is_seen_by_hooks: bool = True) -> Iterator[None]:
    """Widens each model when it is first called, so that it has the weights of the narrow run."""
    # It is slow to import, and only this run needs it.
    from torch.distributed.fsdp import MixedPrecisionPolicy

    wide: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
    lazy: dict[int, torch.dtype] = {}
    mode = _WidenOnConflict()

    def double(model: nn.Module) -> None:
        mode.has_widened |= any(map(_is_narrow, model.parameters()))
        mode.has_widened_fp32 |= any(it.dtype == torch.float32 for it in model.parameters())
        with torch.no_grad(), _torch.unobserved():
            double_with_aliases(model)

    def widen(module: nn.Module) -> None:
        model = outermost(module) if has_parameters(module) else module
        with torch.inference_mode(False), _torch.unobserved():
            for part in model.modules():
                for weight in filter(nn.parameter.is_lazy, part.parameters(False)):
                    lazy.setdefault(id(part), weight.dtype)
            double(model)
        wide.update({id(part): part for part in model.modules()})

    def call(original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if id(module) not in wide:
            if in_construction() or _torch.is_tracing():
                return original(module, *args, **kwargs)
            widen(module)
        if isinstance(module, LazyModuleMixin) and (narrow := lazy.pop(id(module), None)):
            module.to(narrow).initialize_parameters(*args, **kwargs)  # draws as the narrow run
            module.double()
        return original(module, *_widened(args), **_widened(kwargs))

    def wrap(original: Callable[..., None], ddp: Any, /, module: Any, *a: Any, **k: Any) -> None:
        double(module)  # DDP sizes its buckets now
        original(ddp, module, *a, **k)

    def trace(original: Callable[..., Any], /, func: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(func, nn.Module):
            widen(func)  # torch traces it twice, and wants the same graph
        return original(func, *args, **kwargs)

    def keep_dtypes(original: Callable[..., None], policy: Any, /, *a: Any, **k: Any) -> None:
        original(policy)

    def run_backward(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # The call of backward has taken the mode off, and hooks may compress gradients.
        with mode.casts if mode.has_widened_fp32 else contextlib.nullcontext():
            result = original(*args, **kwargs)
        mode.casts.follows_backward = True
        return result

    def widen_state(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        mode.casts.follows_backward = False
        for parameter in parameters_of(optimizer):
            if parameter.dtype == torch.float64 and (state := state_of(optimizer, parameter)):
                optimizer.state[parameter].update(_widened(state))

    with contextlib.ExitStack() as stack:
        # A recording must see the widened model, even if the program begins it later.
        intercept(stack, *_torch.module_call(), call, stays_first=is_seen_by_hooks)
        intercept(stack, nn.parallel.DistributedDataParallel, "__init__", wrap)
        intercept(stack, *_torch.engine_call(), run_backward)
        intercept(stack, torch.jit, "trace", trace)
        intercept(stack, MixedPrecisionPolicy, "__init__", keep_dtypes)
        stack.enter_context(register_optimizer_step_pre_hook(widen_state))
        stack.enter_context(mode)
        yield


@contextlib.contextmanager
def without_dropout(list_as_unchecked: Callable[[str, str], None]) -> Iterator[None]:
    def note(probability: float) -> float:
        if probability:
            list_as_unchecked("dropout", "it was turned off")
        return 0.0

    def zeroed(position: int, keyword: str) -> Callable[..., Any]:
        """A handler that sets the probability, which is at `position` or `keyword`, to zero."""

        def call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if len(args) > position:
                zero = note(args[position])
                return original(*args[:position], zero, *args[position + 1 :], **kwargs)
            return original(*args, **kwargs | {keyword: note(kwargs.get(keyword, keyword == "p"))})

        return call

    def build_rnn(original: Callable[..., None], rnn: Any, /, *args: Any, **kwargs: Any) -> None:
        original(rnn, *args, **kwargs)
        rnn.dropout = note(rnn.dropout)

    with contextlib.ExitStack() as stack:
        for suffix in ("", "1d", "2d", "3d"):
            intercept(stack, functional, f"dropout{suffix}", zeroed(1, "p"))
        for name in ("alpha_dropout", "feature_alpha_dropout"):
            intercept(stack, functional, name, zeroed(1, "p"))
        intercept(stack, torch, "dropout", zeroed(1, "p"))
        intercept(stack, functional, "scaled_dot_product_attention", zeroed(4, "dropout_p"))
        intercept(stack, nn.RNNBase, "__init__", build_rnn)
        yield
