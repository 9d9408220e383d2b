"""assert_close on two tensors of 256 MB, beside torch's and beside reading them once.

GB/s counts both inputs, best of 3. "Failing" inputs differ in their last element only.
"""

import contextlib
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import rankwise.testing


def resident_mb(key: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key)) / 1024


def measure(function: Callable[[], object], size: int, repeats: int = 3) -> tuple[float, float]:
    """GB/s, and the most MB that were resident beyond those before the call."""
    seconds, extra = [], 0.0
    for _ in range(repeats):
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before, start = resident_mb("VmRSS"), time.perf_counter()
        function()
        seconds.append(time.perf_counter() - start)
        extra = max(extra, resident_mb("VmHWM") - before)
    return size / min(seconds) / 1e9, extra


def expect(passes: bool, check: Callable[..., None], a: torch.Tensor, b: torch.Tensor) -> None:
    passed = False
    with contextlib.suppress(AssertionError):
        check(a, b)
        passed = True
    if passed != passes:
        raise SystemExit(f"{check.__module__} gave the wrong verdict")


def read_speed(a: torch.Tensor, b: torch.Tensor) -> float:
    a, b = a.view(torch.float32), b.view(torch.float32)
    readers = [lambda: (a.sum(), b.sum()), lambda: torch.dot(a, b)]
    return max(measure(reader, 2 * a.nbytes, repeats=9)[0] for reader in readers)


def main() -> None:
    torch.manual_seed(0)
    print(f"{torch.get_num_threads()} threads")
    print("dtype     case     GB/s  torch GB/s  ratio  of read speed  extra MB  torch extra MB")
    for dtype in (torch.float32, torch.bfloat16):
        a = torch.randn((256 << 20) // dtype.itemsize).to(dtype)
        b = a.clone()
        reading = read_speed(a, b)
        for case in ("passing", "failing"):
            b[-1] += case == "failing"
            (ours, our_mb), (theirs, their_mb) = (
                measure(partial(expect, case == "passing", check, a, b), 2 * a.nbytes)
                for check in (rankwise.testing.assert_close, torch.testing.assert_close)
            )
            print(
                f"{str(dtype).removeprefix('torch.'):9} {case} {ours:5.1f} {theirs:11.2f} "
                f"{ours / theirs:5.0f}x {ours / reading:14.0%} {our_mb:9.0f} {their_mb:15.0f}"
            )


if __name__ == "__main__":
    main()
