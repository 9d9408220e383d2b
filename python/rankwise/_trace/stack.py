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


def _is_users(file: str) -> bool:
    if file.startswith(_HIDDEN) or "/torchinductor_" in file:
        return False
    # Installed packages may lie inside the standard library.
    return not file.startswith(_STANDARD_LIBRARY) or "-packages/" in file


@functools.lru_cache(maxsize=1024)
def _read(places: tuple[tuple[str, str, int], ...]) -> tuple[str, bool]:
    """The user's frames, and whether the call is part of a send or recv, which wait for it."""
    lines: list[str] = []
    via_torch = in_blocking_message = False
    for file, function, line in places:
        if _is_users(file):
            lines.append(f"{file}:{line} in {function}{_VIA_TORCH * via_torch}\n")
            via_torch = False
        elif function == _torch.BACKWARD_FUNCTION or (not lines and file.endswith(_DDP)):
            via_torch = True
        elif not lines and function in ("send", "recv"):
            in_blocking_message = True
    return "".join(lines[:_MOST_FRAMES]), in_blocking_message


class Stack:
    """The stack of the kernel that makes it."""

    def __init__(self) -> None:
        frame = inspect.currentframe()
        while frame and _is_tracers(frame.f_code.co_filename):
            frame = frame.f_back
        self.caller = frame
        """The innermost frame, if this thread has any."""
        file = frame.f_code.co_filename if frame else ""
        self.is_from_torch_distributed = file.endswith(_C10D)
        self.is_from_operator = file.endswith(_torch.OPERATOR_CALL_FILE)
        """As the calls of functional collectives are."""
        places = []
        while frame:
            code = frame.f_code
            places.append((code.co_filename, code.co_name, frame.f_lineno))
            frame = frame.f_back
        self.frames, self.in_blocking_message = _read(tuple(places))

    def asks_for_async(self) -> bool:
        """For the operators that do not take this argument themselves."""
        return self.caller is not None and self.caller.f_locals.get("async_op") is True


@functools.lru_cache(maxsize=4096)
def _is_tracers(file: str) -> bool:
    return file.startswith(_RANKWISE) or _torch.COMPILER_FOLDER in file
