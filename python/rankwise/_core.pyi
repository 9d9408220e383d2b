# What python/bindings/ defines, one section for each file there.

import torch

# module.cpp

__version__: str

class Error(RuntimeError): ...

# record.cpp

# trace.cpp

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
def listed(failures: list[str], /) -> str: ...
