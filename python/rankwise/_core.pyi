# What python/bindings/ defines, one section for each file there.

import os
from collections.abc import Callable, Sequence

import torch

# module.cpp

__version__: str

class Error(RuntimeError): ...

# record.cpp

class Ending:
    FAILED: Ending
    FINISHED: Ending
    LIMIT: Ending

class RecordingWriter:
    def __init__(
        self, folder: str | os.PathLike[str], rank: int, world: int, filtered: bool, /
    ) -> None: ...
    def add(self, line: str, tensor: torch.Tensor, /) -> None: ...
    def flush(self) -> None: ...
    def finish_step(self, step: int, /) -> None: ...
    def end(self, ending: Ending, reason: str, /) -> None: ...

def diff_recordings(
    reference: os.PathLike[str],
    candidate: os.PathLike[str],
    calibrate: os.PathLike[str] | None,
    ignore: Sequence[str],
    place: Sequence[str],
    /,
) -> tuple[str, str]: ...

# trace.cpp

def trace_python_frames(hidden: list[str], standard: list[str], /) -> None: ...

class TraceSession:
    def __init__(self, folder: str | os.PathLike[str], rank: int | None, world: int, /) -> None: ...
    def close(self, raised: bool, /) -> None: ...

class CallWatcher:
    def __init__(self, show: Callable[[str, str, list[str]], None], /) -> None: ...
    def close(self) -> None: ...

# testing.cpp

def mismatch(
    actual: torch.Tensor,
    expected: torch.Tensor,
    rtol: float | None,
    atol: float | None,
    equal_nan: bool,
    /,
) -> str | None: ...
def fingerprint(tensor: torch.Tensor, /) -> str: ...
def odd_ones_out(fingerprints: list[str], ranks: list[int], /) -> list[str]: ...
def listed(failures: list[bytes], /) -> str: ...
