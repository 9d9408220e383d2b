"""Writes one rank's log, a step at a time. docs/formats.md lists the fields."""

import json
import os
import shutil
from pathlib import Path
from typing import Any, TextIO

import torch

from rankwise import _core
from rankwise._check.held import Piece
from rankwise._check.settings import Settings
from rankwise._host_memory import fingerprint, from_host_memory, in_host_memory

_VERSION = 1
_OF_STATE = ("weight", "buffer", "master", "misplaced", "state", "sketch")

Stored = dict[str, Any]
"""A tensor's digest, dtype and shape."""


class Log:
    def __init__(self, settings: Settings) -> None:
        self.step = 1 - settings.skipped_steps
        self._settings = settings
        self._store = settings.store
        self._lines: dict[tuple[str, int, str], dict[str, Any]] = {}
        self._file: TextIO | None = None

    @property
    def is_checked(self) -> bool:
        return self.step >= self._settings.first_step and self._settings.role != "seek"

    def store(self, tensor: torch.Tensor) -> Stored:
        try:
            return _core.store_put(self._store, in_host_memory(tensor))
        except _core.Error as error:
            self._settings.refuse(str(error))

    def keep(
        self, piece: Piece, theirs: torch.Tensor | None = None, role: str = ""
    ) -> dict[str, Any]:
        """The fields for a weight or gradient, with as much of it stored as this run's part needs.

        `theirs` is the candidate's, which has that `role` in its log.
        """
        if self._settings.role == "candidate":
            values, fields = piece.as_it_lies()
            return {"tensors": [self.store(values)]} | fields
        values, fields = piece.in_its_shape()
        if self._settings.role == "probe":
            return {"tensors": [fingerprint(values)]} | fields
        if self._settings.role == "calibration":
            return {"tensors": [self.store(sketch_of(values))]} | fields
        if theirs is not None and (excess := _small_excess(values, theirs)) is not None:
            return {"tensors": [self.store(excess)], "exceeds": role} | fields
        return {"tensors": [self.store(values)]} | fields

    def keep_first(self, piece: Piece, is_needed: bool) -> dict[str, Any]:
        """As the run began. The probe stores that for the reference, which only confirms it."""
        if self._settings.role not in ("probe", "reference"):
            return self.keep(piece)
        values, fields = piece.in_its_shape()
        is_stored = is_needed and self._settings.role == "probe"
        return {"tensors": [self.store(values) if is_stored else fingerprint(values)]} | fields

    def candidates_whole_weights(self) -> dict[str, list[int]]:
        """The shapes of those that its rank 0 begins with, by name."""
        file = Path(self._settings.candidate, "rank-0.jsonl")
        return {
            line["name"]: line["tensors"][0]["shape"]
            for line in map(json.loads, file.read_text().split("\n")[:-1])
            if line.get("role") == "weight"
            and line["step"] < self._settings.first_step
            and line.keys().isdisjoint({"shard", "flat"})
        }

    def add(self, role: str, name: str, step: int | None = None, **fields: Any) -> dict[str, Any]:
        """Replaces a line of the same name. Until the step ends, the caller may add to it."""
        step = self.step if step is None else step
        line = {"role": role, "step": step, "name": _core.unicode(name), "tensors": []} | fields
        self._lines[role, step, name] = line
        return line

    def fact(self, name: str, **fields: Any) -> None:
        if self.is_checked or name == "unchecked":
            line = {"role": "fact", "step": self.step, "name": name, "tensors": []} | fields
            self._lines["fact", self.step, json.dumps(line)] = line

    def drop(self, role: str, name: str) -> None:
        del self._lines[role, self.step, name]

    def drop_state(self) -> None:
        self._lines = {k: v for k, v in self._lines.items() if k[0] not in _OF_STATE}

    def require_room(self, size: int) -> None:
        if size > (free := shutil.disk_usage(self._store).free):
            self._settings.refuse(
                f"the check needs at least {size / 1e9:.3g} GB in {self._store.parent}, which has "
                f"{free / 1e9:.3g} GB free. Name a larger disk with TMPDIR or --keep, or check "
                "fewer steps or a smaller model"
            )

    def finish_step(self, rank: int, world: int, is_compiled: bool) -> None:
        if self.is_checked:
            self._file = self._file or self._open(rank, world, is_compiled)
            self._write({"finished": self.step})
        self.step += 1

    def drop_step(self) -> None:
        self._lines.clear()

    def abandon_step(self) -> None:
        """For one that took all its passes, and no update."""
        self.drop_step()
        self.fact("abandoned")
        self._write()

    def close(self, rank: int, world: int) -> None:
        self._write()
        self._settings.signal(f"rank-{rank}.done", str(world))

    def _write(self, *more: dict[str, Any]) -> None:
        if self._file is not None:
            self._file.writelines(
                json.dumps(line) + "\n" for line in (*self._lines.values(), *more)
            )
            self._file.flush()
        self._lines.clear()

    def _open(self, rank: int, world: int, is_compiled: bool) -> TextIO:
        settings = self._settings
        try:
            file = open(os.path.join(settings.folder, f"rank-{rank}.jsonl"), "x")  # noqa: SIM115
        except FileExistsError:
            settings.refuse(
                f"two processes train as rank {rank}. Check one job at a time, whose ranks have "
                "joined a process group by their first backward pass"
            )
        header = {
            "version": _VERSION,
            "world": world,
            "first_step": settings.first_step,
            "last_step": settings.last_step,
            "skipped_steps": settings.skipped_steps,
            "is_compiled": is_compiled,
            "is_deterministic": torch.are_deterministic_algorithms_enabled(),
        }
        file.write(json.dumps(header) + "\n")
        return file


def sketch_of(tensor: torch.Tensor) -> torch.Tensor:
    return from_host_memory(_core.sketch(in_host_memory(tensor)))


def _small_excess(own: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor | None:
    """Empty if they are the same; in bf16 if that loses less than fp32 has rounded `own` by."""
    if own.shape != theirs.shape or not own.is_floating_point() or own.itemsize < 2:
        return None
    own = own.cpu()
    if torch.equal(own, theirs):
        return torch.empty(0)
    if own.dtype != torch.float32:
        return None
    excess = own - theirs
    is_small = torch.linalg.vector_norm(excess) <= 2**-16 * torch.linalg.vector_norm(own)
    return excess.to(torch.bfloat16) if is_small and excess.isfinite().all() else None
