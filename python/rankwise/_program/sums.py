"""Shows in the float64 run what another order of summing does outside the models.

Only the models are widened, since wider data would draw other random numbers. So a statistic of the
data, such as the mean of the rewards, would be rounded just as in the reference.
"""

from collections.abc import Callable
from typing import Any

import torch

from rankwise import _torch

_SUMS = {"sum", "nansum", "mean", "nanmean", "var", "std", "var_mean", "std_mean"}
_PRODUCTS = {"matmul", "__matmul__", "mm"}
_ULPS = 4


def rounded_otherwise(func: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> Any:
    """`result`, moved by a few ulps if it sums over rows that ranks may share out."""
    name = getattr(func, "__name__", "")
    if name == "all_reduce" and args and result is None:
        # NumPy may have taken the sum, which is first seen here.
        with _torch.unobserved():
            if not _is_special(args[0]) and args[0].dtype == torch.float32:
                args[0].copy_(_moved(args[0]))
    if name not in _SUMS and name not in _PRODUCTS and name != "cov":
        return result
    with _torch.unobserved():
        if not _is_over_rows(name, args, kwargs):
            return result
        return tuple(map(_moved, result)) if isinstance(result, tuple) else _moved(result)


def _is_over_rows(name: str, args: Any, kwargs: Any) -> bool:
    if not args or any(map(_is_special, args)) or "out" in kwargs:
        return False
    if name in _PRODUCTS:  # a covariance
        return len(args) == 2 and args[0].data_ptr() == args[1].data_ptr()
    dims = kwargs.get("dim", kwargs.get("axis", args[1] if len(args) > 1 else None))
    if type(dims) is int:
        dims = [dims]
    return not isinstance(dims, list | tuple) or any(dim in (0, -args[0].dim()) for dim in dims)


def _is_special(value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    is_plain = type(value) is torch.Tensor and value.layout == torch.strided
    return not is_plain or value.is_meta or value.is_nested or value.requires_grad


def _moved(sums: torch.Tensor) -> torch.Tensor:
    """Up or down by its own last bit, which draws no random number. A count is exact."""
    if sums.dtype != torch.float32:
        return sums
    bits = sums.view(torch.int32)
    moved = (bits + (bits % 2 * 2 - 1) * _ULPS).view(torch.float32)
    return sums.where((sums == sums.round()) | ~moved.isfinite() | ~sums.isfinite(), moved)
