"""Diverts the models that a run saves to a scratch folder, and reads them back from there.

A followed or widened model must never pass for a trained one, nor replace a real checkpoint.
"""

import builtins
import contextlib
import hashlib
import importlib
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from rankwise._intercept import intercept

_SUFFIXES = {".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".distcp", ".pkl", ".npz", ".tar"}


class _Scratch:
    def __init__(self, folder: str, has_trained: Callable[[], bool]) -> None:
        self._folder, self._has_trained = Path(folder), has_trained

    def to_write(self, path: Any, is_model: bool = False) -> Any:
        if not isinstance(path, str | os.PathLike) or not self._has_trained():
            return path
        if not is_model and _SUFFIXES.isdisjoint(Path(os.fsdecode(path)).suffixes):
            return path
        self._folder.mkdir(exist_ok=True)
        return self._twin(path)

    def to_read(self, path: Any) -> Any:
        is_diverted = isinstance(path, str | os.PathLike) and self._has_trained()
        return self._twin(path) if is_diverted and os.access(self._twin(path), os.F_OK) else path

    def _twin(self, path: Any) -> str:
        whole = os.path.abspath(os.fsdecode(path))
        if whole.startswith(str(self._folder)):
            return whole
        return str(self._folder / hashlib.sha256(os.fsencode(whole)).hexdigest())


def divert(stack: contextlib.ExitStack, folder: str, has_trained: Callable[[], bool]) -> None:
    scratch = _Scratch(folder, has_trained)

    def save(original: Callable[..., None], /, obj: Any, f: Any, *a: Any, **k: Any) -> None:
        original(obj, scratch.to_write(f, is_model=True), *a, **k)

    def serialize(original: Callable[..., None], /, data: Any, filename: Any, **k: Any) -> None:
        original(data, scratch.to_write(filename, is_model=True), **k)

    def open_(
        original: Callable[..., Any], /, file: Any, mode: str = "r", *a: Any, **k: Any
    ) -> Any:
        is_new = "w" in mode or "x" in mode
        return original(scratch.to_write(file) if is_new else scratch.to_read(file), mode, *a, **k)

    def read(original: Callable[..., Any], /, *a: Any, **k: Any) -> Any:
        return original(*map(scratch.to_read, a[:1]), *a[1:], **k)

    def move(original: Callable[..., None], /, src: Any, dst: Any, **k: Any) -> None:
        diverted = scratch.to_read(src)
        original(diverted, scratch.to_write(dst, is_model=diverted is not src), **k)

    intercept(stack, torch, "save", save)
    for owner in (builtins, io):
        intercept(stack, owner, "open", open_)
    for name in ("rename", "replace"):
        intercept(stack, os, name, move)
    for name in ("remove", "unlink", "chmod"):
        intercept(stack, os, name, read)
    for name in ("exists", "isfile", "getsize"):
        intercept(stack, os.path, name, read)
    with contextlib.suppress(ImportError):
        intercept(stack, importlib.import_module("safetensors"), "serialize_file", serialize)
