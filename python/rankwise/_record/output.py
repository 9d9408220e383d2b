"""Where a rank's tensors go, and which of them."""

import fnmatch
import os
from typing import Any

import torch
from torch.utils.data import get_worker_info

from rankwise import _torch
from rankwise._core import Ending, RecordingWriter, unicode
from rankwise._host_memory import in_host_memory
from rankwise._program.tensors import local_part
from rankwise._rank import rank_and_world

_OF_MODULES_AND_WEIGHTS = ("weight", "activation", "unclipped", "gradient", "state", "buffer")


class Output:
    def __init__(
        self, folder: str | os.PathLike[str], only: list[str], skip: list[str], is_lazy: bool
    ) -> None:
        """If it `is_lazy`, the process learns its rank later, or may be no rank at all."""
        # The program may change its working directory. The writer refuses an empty name.
        self._folder = os.fspath(folder) and os.path.join(os.getcwd(), folder)
        self._only, self._skip = only, skip
        self._opened = None if is_lazy else self._open()
        self._process: int | None = os.getpid()
        self._unchecked: dict[str, str] = {}
        self.step = 1
        """The one that is being written."""

    @property
    def writer(self) -> RecordingWriter:
        self._opened = self._opened or self._open()
        return self._opened

    @property
    def has_begun(self) -> bool:
        return self._opened is not None

    @property
    def is_on(self) -> bool:
        # A forked child inherits the hooks. It is a rank only if its parent has recorded nothing.
        if self._process and not self.has_begun and get_worker_info() is None:
            self._process = os.getpid()
        return self._process == os.getpid()

    def write(
        self, role: str, name: str, tensor: torch.Tensor | None, scale: float = 1, /, **fields: Any
    ) -> bool:
        if not self.is_on or (role in _OF_MODULES_AND_WEIGHTS and not self._is_wanted(name)):
            return False
        local = local_part(tensor)
        if local is None:
            if role == "weight" and tensor is not None and _torch.is_wrapper(tensor):
                why = f"the values of a {type(tensor).__name__} cannot be read"
                self.list_as_unchecked(name, why)
            return False
        line = {"role": role, "step": self.step, "name": name} | fields | local.fields
        self.writer.add(line, in_host_memory(local.values if scale == 1 else local.values / scale))
        return True

    def list_as_unchecked(self, what: str, why: str) -> None:
        self._unchecked.setdefault(what, why)

    def start_again(self) -> None:
        self.writer.end(Ending.FAILED, "")
        self._opened = self._open()

    def end(self, ending: Ending, reason: str) -> None:
        for what, why in self._unchecked.items():
            self.writer.remark(unchecked=unicode(what), why=why)
        self.writer.end(ending, reason)
        self._process = None

    def _open(self) -> RecordingWriter:
        is_filtered = bool(self._only or self._skip)
        return RecordingWriter(self._folder, *(rank_and_world() or (0, 1)), is_filtered)

    def _is_wanted(self, name: str) -> bool:
        # Wrappers put prefixes before a name, so a glob may match from any dot on.
        def matches(globs: list[str]) -> bool:
            return any(fnmatch.fnmatchcase(f".{name}", f"*.{glob}") for glob in globs)

        return (not self._only or matches(self._only)) and not matches(self._skip)
