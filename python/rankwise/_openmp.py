"""Keeps a forked process from waiting forever for its parent's idle GNU OpenMP threads."""

import ctypes
import warnings

import torch

_PAUSE_SOFT = 1
# The runtime is found through the library that links it.
_torch_library = ctypes.CDLL("libtorch_cpu.so")
_pause = getattr(_torch_library, "omp_pause_resource_all", None)


def before_fork() -> None:
    if _pause is not None:
        _pause(_PAUSE_SOFT)


def after_fork() -> None:
    """The runtime in PyPI's torch 2.6 cannot let its threads go, so the child may start none."""
    if _pause is None and hasattr(_torch_library, "GOMP_parallel"):
        vars(torch)["set_num_threads"] = _stay_on_one_thread


def _stay_on_one_thread(count: int, /) -> None:
    if count != 1:
        warnings.warn(
            f"this rank keeps one thread, not {count}: in a forked process, the OpenMP of torch "
            f"{torch.__version__} would hang with more. Update torch to use them",
            stacklevel=2,
        )
