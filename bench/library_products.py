"""The matrix products of other libraries, and their speed."""

import ctypes
import os
import time
from collections.abc import Callable
from pathlib import Path

import torch

Product = Callable[[torch.Tensor, torch.Tensor], Callable[[], object]]


def by_torch(a: torch.Tensor, b: torch.Tensor) -> Callable[[], object]:
    out = a @ b
    return lambda: torch.mm(a, b, out=out)


def by_onednn(a: torch.Tensor, b: torch.Tensor) -> Callable[[], object]:
    """Its factors are converted beforehand, which favours it."""
    x, weight = a.contiguous().to_mkldnn(), b.T.contiguous().to_mkldnn()
    return lambda: torch.ops.aten.mkldnn_linear(x, weight, None)


def by_blas(path: str) -> Product:
    sgemm = ctypes.CDLL(path, os.RTLD_DEEPBIND).cblas_sgemm
    row_major, plain, transposed = 101, 111, 112

    def product(a: torch.Tensor, b: torch.Tensor) -> Callable[[], object]:
        out = a @ b
        ways = [plain if x.is_contiguous() else transposed for x in (a, b)]
        left, right, result = (
            (ctypes.c_void_p(x.data_ptr()), max(x.stride())) for x in (a, b, out)
        )
        sizes = (*out.shape, a.shape[1])
        one, zero = ctypes.c_float(1), ctypes.c_float(0)
        return lambda: (sgemm(row_major, *ways, *sizes, one, *left, *right, zero, *result), out)

    return product


def fp32_libraries() -> dict[str, Product]:
    """Torch's two, and those whose paths BLAS_LIBRARIES lists, between colons."""
    paths = filter(None, os.environ.get("BLAS_LIBRARIES", "").split(":"))
    others = {Path(path).name.split(".")[0].removeprefix("lib"): by_blas(path) for path in paths}
    return {"torch.mm": by_torch, "oneDNN": by_onednn} | others


def rates(product: Product, a: torch.Tensor, b: torch.Tensor, seconds: float = 0.2) -> list[float]:
    """In GFLOP/s, of each call that fits in that time."""
    run = product(a, b)
    times, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        run()
        times.append(time.perf_counter() - start)
    return [2e-9 * a.numel() * b.shape[1] / each for each in times]
