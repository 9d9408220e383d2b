"""What the call stack says about why a module or an optimizer is running."""

import inspect
from collections.abc import Iterator
from types import FrameType

from torch import nn
from torch.nn.utils.prune import BasePruningMethod

from rankwise import _torch


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def in_shape_inference() -> bool:
    return any(map(_torch.infers_shapes, _frames()))


def in_dummy_step() -> bool:
    """torch's `get_state_dict` and `set_state_dict` step at a rate of 0, to create the state."""
    return any(map(_torch.creates_optimizer_state, _frames()))


def in_construction() -> bool:
    """Whether a model that is still being built is trying out one of its parts."""
    return any(
        frame.f_code.co_name == "register_parametrization"
        or frame.f_code is BasePruningMethod.apply.__code__
        or (
            frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), nn.Module)
        )
        for frame in _frames()
    )
