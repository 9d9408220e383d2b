"""Who made a call: the user's frames, and the part of torch in between."""

import inspect
import os
import sysconfig
from types import FrameType

import torch

from rankwise import _torch
from rankwise._trace import control_flow

_MOST_FRAMES = 32
_MOST_STACKS = 1024
_VIA_TORCH = " (via torch)"  # kViaTorch of src/checker/trace/frames.h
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


def _is_tracers(file: str) -> bool:
    return file.startswith(_RANKWISE) or _torch.COMPILER_FOLDER in file


class Stack:
    """What the frames of a call say, which is the same whenever the program comes by again."""

    def __init__(self, frames: list[FrameType]) -> None:
        self._codes = [frame.f_code for frame in frames]  # kept, so that their ids stay theirs
        while frames and _is_tracers(frames[0].f_code.co_filename):
            frames = frames[1:]
        self.caller_depth = len(self._codes) - len(frames)

        file = frames[0].f_code.co_filename if frames else ""
        self.is_from_torch_distributed = file.endswith(_C10D)
        self.is_from_operator = file.endswith(_torch.OPERATOR_CALL_FILE)
        """As the calls of functional collectives are."""
        self.is_from_autograd = (
            bool(frames) and frames[0].f_code.co_name == _torch.BACKWARD_FUNCTION
        )
        """From C++ code in backward, such as DDP's reducer."""
        self.in_blocking_message = False
        """Whether the call is part of a send or recv, which wait for it."""
        self.moves_objects = False
        """Whether it is one of the two that exchange pickles: their sizes, then their bytes."""

        lines: list[str] = []
        via_torch = False
        for frame in frames:
            file, function = frame.f_code.co_filename, frame.f_code.co_name
            if _is_users(file):
                place = f"{file}:{frame.f_lineno} in {function}{_VIA_TORCH * via_torch}"
                lines.append(f"{place}{control_flow.around(file, frame.f_lineno or 0)}\n")
                via_torch = False
            elif function == _torch.BACKWARD_FUNCTION or (not lines and file.endswith(_DDP)):
                via_torch = True
            elif not lines and function in ("send", "recv"):
                self.in_blocking_message = True
            elif file.endswith(_C10D) and function.endswith(("_object", "_object_list")):
                self.moves_objects = True
        self.frames = "".join(lines[:_MOST_FRAMES])


_stacks: dict[tuple[int, ...], Stack] = {}


def current_stack() -> tuple[Stack, FrameType | None]:
    """The stack of the kernel that asks, and its caller's frame if this thread has any."""
    frames: list[FrameType] = []
    places: list[int] = []
    frame = inspect.currentframe()
    while frame and (frame := frame.f_back):
        frames.append(frame)
        places += id(frame.f_code), frame.f_lasti  # a line number would have to be searched for
    if (stack := _stacks.get(key := tuple(places))) is None:
        if len(_stacks) >= _MOST_STACKS:
            _stacks.clear()
        stack = _stacks[key] = Stack(frames)
    return stack, frames[stack.caller_depth] if stack.caller_depth < len(frames) else None
