"""Reads the user's text, and writes ids."""

import array
import json
import os
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any


class Refusal(Exception):
    """A message for the user."""


def read_text(path: Path) -> str:
    data = path.read_bytes()
    try:
        return data.decode(json.detect_encoding(data)).lstrip("\ufeff").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        line = 1 + data.count(b"\n", 0, error.start)
        raise Refusal(
            f"{path} is not UTF-8 at byte {error.start}, in line {line}: save it as UTF-8"
        ) from None


def read_json(path: Path) -> Any:
    return json.loads(read_text(path)) if path.exists() else {}


def write_npy(entry: Path, pieces: Iterable[list[int]]) -> None:
    """The file appears whole, or not at all."""
    partial = entry.with_suffix(f".{uuid.uuid4().hex}")
    try:
        with partial.open("wb") as file:
            file.seek(128)
            count = sum(file.write(array.array("i", piece)) for piece in pieces) // 4
            header = f"{{'descr': '<i4', 'fortran_order': False, 'shape': ({count},), }}"
            file.seek(0)
            file.write(b"\x93NUMPY\x01\x00" + (118).to_bytes(2, "little"))
            file.write(f"{header:117}\n".encode())
            file.flush()
            os.fsync(file.fileno())
        partial.replace(entry)
    finally:
        partial.unlink(missing_ok=True)
