"""Sees the single numbers that a program draws with Python or NumPy. No rows carry them."""

import contextlib
import functools
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from rankwise._intercept import intercept

_OF_PYTHON = ("random", "uniform", "gauss", "normalvariate", "betavariate", "randint", "randrange")
_OF_GENERATORS = ("random", "uniform", "normal", "standard_normal", "beta", "choice", "permutation")
_OF_NUMPY = (*_OF_GENERATORS, "rand", "randn", "randint", "random_sample")


def attach(
    stack: contextlib.ExitStack,
    listener: Callable[[float], None],
    of_arrays: Callable[[tuple[int, ...]], None],
) -> None:
    def draw(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if isinstance(result, int | float | np.number | np.ndarray) and np.size(result) == 1:
            number = np.asarray(result).item()
            if isinstance(number, int | float):
                listener(number)
        elif isinstance(result, np.ndarray):
            of_arrays(result.shape)
        return result

    for name in (*_OF_PYTHON, "choice"):
        intercept(stack, random, name, draw)
    for name in _OF_NUMPY:
        intercept(stack, np.random, name, draw)

    methods = {
        name: functools.partialmethod(functools.partial(draw, getattr(np.random.Generator, name)))
        for name in _OF_GENERATORS
    }
    watched = type("Generator", (np.random.Generator,), methods)

    def default_rng(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return watched(original(*args, **kwargs).bit_generator)

    intercept(stack, np.random, "default_rng", default_rng)
