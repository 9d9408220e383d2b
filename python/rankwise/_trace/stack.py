"""Who made a call: the user's frames, and the part of torch in between."""

import functools
import inspect
import os
import sysconfig

import torch

from rankwise import _torch

_MOST_FRAMES = 32
_VIA_TORCH = " (via torch)"  # kViaTorch of src/checker/explain/order.h
_RANKWISE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_HIDDEN = (_RANKWISE, os.path.dirname(torch.__file__) + os.sep, "<frozen ", "<eval_with_key>", "<@")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
# Join stands in for DDP on a rank that has run out of inputs.
_DDP = ("/nn/parallel/distributed.py", "/algorithms/join.py")
_C10D = "/distributed/distributed_c10d.py"


@functools.lru_cache(maxsize=4096)
def _is_users(file: str) -> bool:
    if file.startswith(_HIDDEN) or "/torchinductor_" in file:
        return False
    # Installed packages may lie inside the standard library.
    return not file.startswith(_STANDARD_LIBRARY) or "-packages/" in file


class Stack:
    """The stack of the kernel that makes it."""

    def __init__(self) -> None:
        frame = inspect.currentframe()
        while frame and _is_tracers(frame.f_code.co_filename):
            frame = frame.f_back
        self.caller = frame
        """The innermost frame, if this thread has any."""
        self.in_blocking_message = False
        """Whether the call is part of a send or recv, which are isend and irecv, and a wait."""
        lines: list[str] = []
        via_torch = False
        while frame and len(lines) < _MOST_FRAMES:
            file, function = frame.f_code.co_filename, frame.f_code.co_name
            if _is_users(file):
                lines.append(f"{file}:{frame.f_lineno} in {function}{_VIA_TORCH * via_torch}\n")
                via_torch = False
            elif function == _torch.BACKWARD_FUNCTION or (not lines and file.endswith(_DDP)):
                via_torch = True
            elif not lines and function in ("send", "recv"):
                self.in_blocking_message = True
            frame = frame.f_back
        self.frames = "".join(lines)

    def _is_called_from(self, file: str) -> bool:
        return self.caller is not None and self.caller.f_code.co_filename.endswith(file)

    @property
    def is_from_torch_distributed(self) -> bool:
        return self._is_called_from(_C10D)

    @property
    def is_from_operator(self) -> bool:
        """As the calls of functional collectives are."""
        return self._is_called_from(_torch.OPERATOR_CALL_FILE)

    def asks_for_async(self) -> bool:
        """For the operators that do not take this argument themselves."""
        return self.caller is not None and self.caller.f_locals.get("async_op") is True


def _is_tracers(file: str) -> bool:
    return file.startswith(_RANKWISE) or _torch.COMPILER_FOLDER in file
