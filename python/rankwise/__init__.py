"""Checks that a parallel PyTorch run computes what one process would."""

import torch

from rankwise import _torch_version

_torch_version.require(torch.__version__)
try:
    from rankwise._core import Error
    from rankwise._core import __version__ as __version__
    from rankwise._record import Recording, record
    from rankwise._trace import trace
    from rankwise._verify import Finding, Report, verify
except ImportError as error:
    raise ImportError(_torch_version.remedy(f"and does not load with this one ({error})")) from None

__all__ = [
    "Error",
    "Finding",
    "Recording",
    "Report",
    "record",
    "trace",
    "verify",
]
