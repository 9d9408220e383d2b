"""Runs each file of suites/ in a pytest of its own, since frameworks patch torch as they load."""

import os
import subprocess
import sys
from pathlib import Path

import packages
import pytest

HERE = Path(__file__).parent


@pytest.mark.slow
@pytest.mark.parametrize("suite", sorted(HERE.glob("suites/*.py")), ids=lambda file: file.stem)
def test_suite(suite, tmp_path):
    more = ["for-colossalai"] if suite.stem.startswith("colossalai") else []
    variables = os.environ | packages.environment(*more)
    variables["PYTHONPATH"] += f":{HERE}:{HERE}/../check:{HERE}/../checker/diff"
    command = [sys.executable, "-m", "pytest", "--tb=short", "--basetemp=tests", suite]
    subprocess.run(command, env=variables, cwd=tmp_path, check=True)
