"""Shows in the float64 run what another order of summing does outside the models.

Only the models are widened, since wider data would draw other random numbers. So a statistic of the
data, such as the mean of the rewards, would be rounded just as in the reference.
"""

from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from rankwise import _torch

_SUMS = {
    *("sum", "nansum", "mean", "nanmean", "var", "std", "var_mean", "std_mean"),
    *("softmax", "log_softmax", "logsumexp", "bincount", "index_add", "scatter_add"),
}
_IN_PLACE = {"index_add_", "scatter_add_"}
_PRODUCTS = {"matmul", "__matmul__", "mm"}
_WATCHED = {*_SUMS, *_IN_PLACE, *_PRODUCTS, "cov", "all_reduce"}
_ULPS = 4


class Sums:
    def __init__(self) -> None:
        self._moved: MutableMapping[torch.Tensor, None] = WeakIdKeyDictionary()

    def rounded_otherwise(
        self, func: Callable[..., Any], args: Any, kwargs: Any, result: Any
    ) -> Any:
        """`result`, moved by a few ulps if it sums over what ranks may share out."""
        name = getattr(func, "__name__", "")
        if name not in _WATCHED:
            return result
        with _torch.unobserved():
            if name == "all_reduce":
                # NumPy may have taken the sum, which is then first seen here.
                if args and result is None and self._is_unmoved(args[0]):
                    args[0].copy_(_moved(args[0]))
            elif _is_a_sum(name, args, kwargs):
                moved = tuple(map(_moved, result)) if isinstance(result, tuple) else _moved(result)
                result = result.copy_(moved) if name in _IN_PLACE else moved
                self._moved.update(dict.fromkeys(result if isinstance(result, tuple) else [result]))
        return result

    def _is_unmoved(self, sums: torch.Tensor) -> bool:
        return not _is_special(sums) and sums.dtype == torch.float32 and sums not in self._moved


def _is_a_sum(name: str, args: Any, kwargs: Any) -> bool:
    if not args or any(map(_is_special, (*args, *kwargs.values()))) or "out" in kwargs:
        return False
    if name in _PRODUCTS:  # over rows, as for a covariance or the sums of groups
        is_transposed = args[0].dim() == 2 and args[0].stride(0) == 1 < args[0].stride(1)
        return len(args) == 2 and (is_transposed or args[0].data_ptr() == args[1].data_ptr())
    return True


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
