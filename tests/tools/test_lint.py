"""The lints that are our own."""

import runpy
from pathlib import Path

import pytest

lint = runpy.run_path(str(Path(__file__).parents[2] / "tools/lint.py"))


@pytest.mark.parametrize(
    ("file", "header", "fault"),
    [
        ("checker/diff/recording/run.cpp", '"checker/diff/name_rules.h"', None),
        ("checker/diff/a.cpp", '"common/files/zip.h"', None),
        ("engine/train/a.cpp", "<ATen/ATen.h>", None),
        ("common/files/a.cpp", '"checker/judge/judge.h"', "only lower layers"),
        ("checker/diff/a.cpp", '"checker/explain/fault.h"', "only lower layers"),
        ("checker/judge/a.h", '"engine/layout/mesh.h"', "only lower layers"),
        ("checker/judge/a.h", "<c10/util/Half.h>", "without torch"),
        ("common/new/a.cpp", "<vector>", "has no layer"),
    ],
)
def test_a_folder_includes_only_what_lies_below_it(
    file: str, header: str, fault: str | None
) -> None:
    faults = lint["layering_faults"](file, f"#include {header}\n")
    assert [fault in text for text in faults] == ([True] if fault else [])


def test_a_typedef_is_refused():
    assert lint["typedef_faults"]("struct A {\n  typedef int Rank;\n};")
    assert not lint["typedef_faults"]("using Rank = int;  // no typedef")
