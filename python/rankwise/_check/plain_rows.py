"""Finds a value for each row that enters a pass as no tensor, and so cannot be followed."""

import itertools
from typing import Any

import numpy as np


def has_plain_rows(arguments: Any, rows: int) -> bool:
    """In a list or a NumPy array, as the indices of negatives are. A range comes of the shape."""
    if isinstance(arguments, np.ndarray):
        return arguments.ndim > 0 and _are_rows(
            arguments.reshape(-1).tolist(), len(arguments), rows
        )
    if isinstance(arguments, dict):
        return has_plain_rows(tuple(arguments.values()), rows)
    if isinstance(arguments, list) and all(
        isinstance(n, int | float | np.number) for n in arguments
    ):
        return _are_rows(arguments, len(arguments), rows)
    return isinstance(arguments, list | tuple) and any(has_plain_rows(a, rows) for a in arguments)


def _are_rows(numbers: list[Any], count: int, rows: int) -> bool:
    if count != rows or not all(isinstance(n, int | float | np.number) for n in numbers):
        return False
    return len({b - a for a, b in itertools.pairwise(numbers)}) > 1
