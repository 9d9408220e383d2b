"""Logs or prints every collective and message of this process.

`kernels` sees each call start, and `completion` sees it end. The core reads its arguments and
writes the log, as it does for the C++ tracer.
"""

from rankwise._trace.debug_mode import distributed_debug_mode
from rankwise._trace.session import trace, trace_from_init, trace_program

__all__ = ["distributed_debug_mode", "trace", "trace_from_init", "trace_program"]
