"""Where a program draws random numbers: with torch, Python or NumPy."""

import contextlib
import functools
import inspect
import random
import sys
import sysconfig
from collections.abc import Callable
from types import CodeType
from typing import Any

import numpy as np

from rankwise._intercept import intercept, replace
from rankwise._program.hooks import watch_operators

_OPERATORS = (
    *("bernoulli_.float", "bernoulli_.Tensor", "native_dropout", "uniform_", "normal_"),
    *("normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor", "exponential_"),
    *("random_", "random_.from", "random_.to", "randperm.generator_out", "geometric_", "cauchy_"),
    *("log_normal_", "poisson", "binomial", "_standard_gamma", "_sample_dirichlet"),
    "multinomial",
)
_OF_PYTHON = (
    *("random", "uniform", "gauss", "normalvariate", "betavariate", "expovariate"),
    *("triangular", "lognormvariate", "gammavariate", "paretovariate", "weibullvariate"),
    *("randint", "randrange", "choice", "choices", "sample", "shuffle"),
)
_NO_DRAWS = {"seed", "get_state", "set_state", "bit_generator", "spawn", "bytes", "shuffle"}
_SHUFFLED = 16
"""So many items stand for the order of a list."""
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def watch_torch(stack: contextlib.ExitStack, handler: Callable[..., Any]) -> None:
    watch_operators(stack, _OPERATORS, handler)


def watch_python(stack: contextlib.ExitStack, listener: Callable[[Any], None]) -> None:
    """Tells `listener` of all that the program draws with Python or NumPy."""

    def draw(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        caller = sys._getframe(2).f_code  # noqa: SLF001 (it is documented)
        if _is_programs(caller) and caller is not draw.__code__:  # NumPy's own code has no frames
            is_shuffle = result is None and args and isinstance(args[-1], list)
            listener(args[-1][:_SHUFFLED] if is_shuffle else result)
        return result

    for name in _OF_PYTHON:
        intercept(stack, random, name, draw)
        intercept(stack, random.Random, name, draw)
    for name in filter(vars(np.random).__contains__, _draws_of(np.random.RandomState)):
        intercept(stack, np.random, name, draw)

    # NumPy's classes cannot be patched, so the program gets subclasses.
    generator = _subclass(np.random.Generator, draw)
    state = _subclass(np.random.RandomState, draw)

    def default_rng(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return generator(original(*args, **kwargs).bit_generator)

    intercept(stack, np.random, "default_rng", default_rng)
    for watched in (generator, state):
        replace(stack, np.random, watched.__name__, watched)


def _draws_of(generator: type) -> list[str]:
    return [name for name in dir(generator) if not name.startswith("_") and name not in _NO_DRAWS]


def _is_programs(code: CodeType) -> bool:
    """One draw is made of others, temporary files have drawn names, and sympy draws on import."""
    if "-packages/" in code.co_filename:
        return bool(code.co_flags & inspect.CO_OPTIMIZED)
    return not code.co_filename.startswith(_STANDARD_LIBRARY)


def _subclass(base: type, handler: Callable[..., Any]) -> type:
    """Stands in for `base`, and has its draws go to `handler(original, ...)`."""

    class StandIn(type):
        def __instancecheck__(cls, value: object) -> bool:
            is_stand_in = cls.__base__ is base
            return isinstance(value, base) if is_stand_in else super().__instancecheck__(value)

    def method(name: str) -> Callable[..., Any]:
        @functools.wraps(original := getattr(base, name))
        def watched(*args: Any, **kwargs: Any) -> Any:
            return handler(original, *args, **kwargs)

        return watched

    return StandIn(base.__name__, (base,), {name: method(name) for name in _draws_of(base)})
