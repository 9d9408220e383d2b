"""Checks that a parallel PyTorch run computes what one process would."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = [
    "Error",
    "Finding",
    "Recording",
    "Report",
    "StateMap",
    "adaptor",
    "record",
    "trace",
    "verify",
]

if TYPE_CHECKING:
    from rankwise._check.adaptors.registry import adaptor
    from rankwise._check.state_map import StateMap
    from rankwise._core import Error
    from rankwise._core import __version__ as __version__
    from rankwise._record import Recording, record
    from rankwise._trace import trace
    from rankwise._verify import Finding, Report, verify
else:
    # Imported on first use, so that the `rankwise` command starts fast, and without torch.
    _MODULE_OF = {
        "adaptor": "_check.adaptors.registry",
        "StateMap": "_check.state_map",
        "Error": "_core",
        "__version__": "_core",
        "Recording": "_record",
        "record": "_record",
        "trace": "_trace",
        "Finding": "_verify",
        "Report": "_verify",
        "verify": "_verify",
    }

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'rankwise' has no attribute {name!r}")
        return getattr(importlib.import_module(f"rankwise.{_MODULE_OF[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULE_OF})
