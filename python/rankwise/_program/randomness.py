"""Where a program draws random numbers: with torch, Python or NumPy."""

import contextlib
import functools
import inspect
import random
import sys
import sysconfig
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any

import numpy as np

from rankwise._intercept import intercept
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
    *("randint", "randrange", "choice", "choices", "sample", "shuffle"),
)
_OF_BOTH = (
    *("random", "uniform", "normal", "standard_normal", "beta", "gamma", "exponential"),
    *("choice", "permutation", "binomial", "poisson", "geometric", "dirichlet", "multinomial"),
)
_OF_GENERATORS = (*_OF_BOTH, "integers")
_OF_NUMPY = (*_OF_BOTH, "rand", "randn", "randint", "random_sample")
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
    for name in _OF_NUMPY:
        intercept(stack, np.random, name, draw)

    # NumPy's classes cannot be patched, so the program gets subclasses.
    generator = _subclass(np.random.Generator, _OF_GENERATORS, draw)
    state = _subclass(np.random.RandomState, _OF_NUMPY, draw)

    def default_rng(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return generator(original(*args, **kwargs).bit_generator)

    intercept(stack, np.random, "default_rng", default_rng)
    for watched in (generator, state):
        stack.callback(setattr, np.random, watched.__name__, watched.__base__)
        setattr(np.random, watched.__name__, watched)


def _is_programs(code: CodeType) -> bool:
    """One draw is made of others, temporary files have drawn names, and sympy draws on import."""
    if "-packages/" in code.co_filename:
        return bool(code.co_flags & inspect.CO_OPTIMIZED)
    return not code.co_filename.startswith(_STANDARD_LIBRARY)


def _subclass(base: type, names: Iterable[str], handler: Callable[..., Any]) -> type:
    """Stands in for `base`, and has these methods go to `handler(original, ...)`."""

    class StandIn(type):
        def __instancecheck__(cls, value: object) -> bool:
            is_stand_in = cls.__base__ is base
            return isinstance(value, base) if is_stand_in else super().__instancecheck__(value)

    def method(name: str) -> Callable[..., Any]:
        @functools.wraps(original := getattr(base, name))
        def watched(*args: Any, **kwargs: Any) -> Any:
            return handler(original, *args, **kwargs)

        return watched

    return StandIn(base.__name__, (base,), {name: method(name) for name in names})
