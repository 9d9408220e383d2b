"""Shows in the float64 run what another order of summing does outside the models.

Only the models are widened, since wider data would draw other random numbers. So a statistic of the
data, such as the mean of the rewards, would be rounded just as in the reference.
"""

from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from rankwise import _torch

_SUMS = {"sum", "nansum", "mean", "nanmean", "var", "std", "var_mean", "std_mean"}
_PRODUCTS = {"matmul", "__matmul__", "mm"}
_WATCHED = {*_SUMS, *_PRODUCTS, "cov", "all_reduce"}
_ULPS = 4


class Sums:
    def __init__(self) -> None:
        self._moved: MutableMapping[torch.Tensor, None] = WeakIdKeyDictionary()

    def rounded_otherwise(
        self, func: Callable[..., Any], args: Any, kwargs: Any, result: Any
    ) -> Any:
        """`result`, moved by a few ulps if it sums over rows that ranks may share out."""
        name = getattr(func, "__name__", "")
        if name not in _WATCHED:
            return result
        with _torch.unobserved():
            if name == "all_reduce":
                # NumPy may have taken the sum, which is then first seen here.
                if args and result is None and self._is_unmoved(args[0]):
                    args[0].copy_(_moved(args[0]))
            elif _is_over_rows(name, args, kwargs):
                result = tuple(map(_moved, result)) if isinstance(result, tuple) else _moved(result)
                self._moved.update(dict.fromkeys(result if isinstance(result, tuple) else [result]))
        return result

    def _is_unmoved(self, sums: torch.Tensor) -> bool:
        return not _is_special(sums) and sums.dtype == torch.float32 and sums not in self._moved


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
