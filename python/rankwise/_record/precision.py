"""Tells in what dtype a program's passes compute, which under autocast its weights do not show."""

from collections import Counter

import torch

_NARROWEST_FIRST = {
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.float64: "F64",
}


def precision_of(outputs: Counter[torch.dtype]) -> str:
    """The narrowest dtype that a quarter of the modules return, as the manifest names it."""
    usual = {dtype for dtype, count in outputs.items() if 4 * count >= outputs.total()}
    return next((name for dtype, name in _NARROWEST_FIRST.items() if dtype in usual), "")
