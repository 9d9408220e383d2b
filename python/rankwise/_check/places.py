"""Where in the program something happens."""

import functools
import itertools
import os
import sys
import sysconfig
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

import torch

from rankwise import _core

_PLUMBING = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parent.parent}/")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class Place(NamedTuple):
    site: str
    """The innermost call outside torch, told apart from others on its line."""
    where: str
    """The innermost line of the user's own code."""


def here() -> Place:
    frame: FrameType | None = sys._getframe(1)  # noqa: SLF001 (it is documented)
    site = where = ""
    while frame is not None:
        code = frame.f_code
        if not site and not code.co_filename.startswith(_PLUMBING):
            site, where = _site(code, frame.f_lasti, frame.f_lineno), _line(frame)
        if _is_users(code.co_filename):
            return Place(site, _line(frame))
        frame = frame.f_back
    return Place(site, where)


def users_call(through: str) -> str:
    """The user's line, if that calls this directly, or only `through` functions of that name."""
    frame: FrameType | None = sys._getframe(1)  # noqa: SLF001
    while frame is not None and (
        frame.f_code.co_filename.startswith(_PLUMBING) or frame.f_code.co_name == through
    ):
        frame = frame.f_back
    return _line(frame) if frame and _is_users(frame.f_code.co_filename) else ""


def _line(frame: FrameType) -> str:
    return f"{_short(frame.f_code.co_filename)}:{frame.f_lineno}"


@functools.cache
def _short(file: str) -> str:
    return _core.unicode(file.removeprefix(os.getcwd() + "/"))


@functools.cache
def _is_users(file: str) -> bool:
    return not (file.startswith((*_PLUMBING, _STANDARD_LIBRARY, "<")) or "-packages/" in file)


@functools.cache
def _site(code: CodeType, offset: int, line: int) -> str:
    # Python 3.11 makes one call at either of two offsets, which have one position.
    position: object = offset
    if hasattr(code, "co_positions"):
        position = next(itertools.islice(code.co_positions(), offset // 2, None))[2:]
    return _core.unicode(f"{os.path.basename(code.co_filename)}:{line}:{position}")
