import os
import re
import subprocess
from pathlib import Path

import pytest
from engine_support import BUILD

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "own_model"


@pytest.mark.slow
def test_the_example_builds_against_the_installed_package_and_learns(tmp_path):
    prefix, project = tmp_path / "prefix", tmp_path / "project"
    as_a_user = {name: value for name, value in os.environ.items() if name != "CXX"}
    for command in (
        ["--install", BUILD, "--prefix", prefix],
        ["-S", EXAMPLE, "-B", project, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}"],
        ["--build", project],
    ):
        subprocess.run([ROOT / "dev", "exec", "cmake", *command], env=as_a_user, check=True)
    output = subprocess.check_output(project / "own_model", text=True)
    assert output.startswith("equal")
    before, after = map(float, re.search(r"loss (\S+) -> (\S+)", output).groups())
    assert after < before / 2
