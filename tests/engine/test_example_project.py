import re
import subprocess
from pathlib import Path

import pytest
from engine_support import BUILD

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_model"


@pytest.mark.slow
def test_the_example_builds_against_the_installed_package_and_learns(tmp_path):
    prefix, project = tmp_path / "prefix", tmp_path / "project"
    for command in (
        ["--install", BUILD, "--prefix", prefix],
        ["-S", EXAMPLE, "-B", project, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}"],
        ["--build", project],
    ):
        subprocess.run(["cmake", *command], check=True)
    output = subprocess.check_output(project / "own_model", text=True)
    assert output.startswith("equal")
    before, after = map(float, re.search(r"loss (\S+) -> (\S+)", output).groups())
    assert after < before / 2
