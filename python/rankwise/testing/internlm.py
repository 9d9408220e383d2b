"""InternLM's helper whose name ColossalAI uses for something else."""

import torch

from rankwise.testing._assertions import Tolerances, rounded_to

__all__ = ["loose_close"]
__tracebackhide__ = True

_TOLERANCES: Tolerances = {torch.float32: (1.3e-6, 1e-5), torch.bfloat16: (2e-2, 2e-2)}


def loose_close(a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype = torch.float32) -> None:
    """Raises unless the two, cast to `dtype`, are within its tolerance."""
    rounded_to(dtype, _TOLERANCES).require(a.to(dtype), b.to(dtype))
