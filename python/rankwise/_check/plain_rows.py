"""Finds a value for each row that enters a pass as no tensor, and so cannot be followed."""

import itertools
from typing import Any

import numpy as np


def has_plain_rows(arguments: Any, rows: int) -> bool:
    """In a list or a NumPy array, as the indices of negatives are. A range comes of the shape."""
    if isinstance(arguments, np.ndarray):
        return arguments.shape[:1] == (rows,) and _are_uneven(arguments.reshape(-1).tolist())
    if isinstance(arguments, dict):
        return has_plain_rows(tuple(arguments.values()), rows)
    if isinstance(arguments, list) and _are_numbers(arguments):
        return len(arguments) == rows and _are_uneven(arguments)
    return isinstance(arguments, list | tuple) and any(has_plain_rows(a, rows) for a in arguments)


def _are_numbers(values: list[Any]) -> bool:
    return all(isinstance(value, int | float | np.number) for value in values)


def _are_uneven(values: list[Any]) -> bool:
    return _are_numbers(values) and len({b - a for a, b in itertools.pairwise(values)}) > 1
