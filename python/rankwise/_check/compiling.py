"""The candidate is compiled as the program asks. Its reference, and any widened run, is eager."""

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from rankwise._check.forward import Forward
from rankwise._intercept import intercept


def attach(stack: contextlib.ExitStack, forward: Forward, is_eager: bool) -> None:
    def compile_(original: Callable[..., Any], /, model: Any = None, **options: Any) -> Any:
        if is_eager:
            torch.compiler.set_stance("force_eager")
        else:
            # Inductor's own generator draws inside its kernels, where masks cannot be read.
            importlib.import_module("torch._inductor.config").fallback_random = True  # type: ignore[attr-defined]
        compiled = original(model, **options)
        if model is None or is_eager or isinstance(compiled, nn.Module):
            return compiled

        @functools.wraps(compiled)
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return model(*args, **kwargs)
            return forward.call_compiled(compiled, *args, **kwargs)

        return call

    intercept(stack, torch, "compile", compile_)
