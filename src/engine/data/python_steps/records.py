"""Reads the records of JSONL, a JSON array or Parquet."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from python_steps.files import Refusal, read_text

Records = Iterator[tuple[str, Any]]
"""Each with its place, such as "line 3"."""


def read_records(path: Path) -> Records:
    with path.open("rb") as file:
        is_parquet = file.read(4) == b"PAR1" or path.suffix == ".parquet"
    return _of_parquet(path) if is_parquet else _of_json(path)


def _of_parquet(path: Path) -> Records:
    from pyarrow import ArrowException, parquet

    try:
        batches = parquet.ParquetFile(path).iter_batches(1024)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except (ArrowException, OSError) as error:
        raise Refusal(f"{path} is not Parquet ({error}): download or save it again") from None


def _of_json(path: Path) -> Records:
    def parse(source: str, line: int) -> Any:
        try:
            return json.loads(source)
        except json.JSONDecodeError as error:
            raise Refusal(
                f"{path}, line {line + error.lineno - 1}: not JSON at column {error.colno} "
                f"({error.msg}). Give one whole object on each line"
            ) from None

    text = read_text(path)
    if text.lstrip().startswith("[") and path.suffix != ".jsonl":
        yield from ((f"item {number}", item) for number, item in enumerate(parse(text, 1), 1))
        return
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield f"line {number}", parse(line, number)
