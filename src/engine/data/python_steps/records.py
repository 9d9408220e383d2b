"""Reads the records of JSONL, JSON or Parquet."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from python_steps.files import Refusal, read_text

Records = Iterator[tuple[str, Any]]
"""Each with its place, such as "line 3"."""

_NOT_BLANK = re.compile(r"\S")


def read_records(path: Path, fields: Collection[str]) -> Records:
    """Fields other than `fields` may be left out."""
    with path.open("rb") as file:
        is_parquet = file.read(4) == b"PAR1" or path.suffix == ".parquet"
    return _of_parquet(path, fields) if is_parquet else _of_json(path)


def outline(value: Any) -> str:
    if not isinstance(value, dict):
        return "null" if value is None else type(value).__name__
    return "{" + ", ".join(f"{key}: {outline(item)}" for key, item in value.items())[:200] + "}"


def _of_parquet(path: Path, fields: Collection[str]) -> Records:
    from pyarrow import ArrowException, parquet

    try:
        file = parquet.ParquetFile(path)
        names = file.schema_arrow.names
        if not (columns := [name for name in names if name in fields]):
            raise Refusal(f"{path} has the columns {names}. Give some of {list(fields)}")
        batches = file.iter_batches(1024, columns=columns)
        rows = (_without_nulls(row) for batch in batches for row in batch.to_pylist())
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except (ArrowException, OSError) as error:
        raise Refusal(f"{path} is not Parquet ({error}): download or save it again") from None


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the fields of all in its column."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _of_json(path: Path) -> Records:
    """Values one after another, on one line each or indented. A list stands for its items."""
    text, decoder = read_text(path), json.JSONDecoder()
    line, start, end = 1, 0, 0
    while found := _NOT_BLANK.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise Refusal(f"{path}, line {line}: not JSON ({error}). Mend it") from None
        if isinstance(value, list):
            yield from ((f"line {line}, item {i}", item) for i, item in enumerate(value, 1))
        else:
            yield f"line {line}", value
