"""tools/environment.sh, with a stand-in for conda that logs its calls."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

CONDA = """#!/bin/sh
echo "$*" >>"$LOG"
mkdir -p "$5" && touch "$5/from-$1"
sleep 0.1
exit "${STATUS:-0}"
"""


class Checkout:
    def __init__(self, root):
        self.root = root
        self.log = root / "log"
        (root / "bin").mkdir(parents=True)
        for tool in ["mkdir", "touch", "sleep", "cksum", "grep", "flock", "rm", "sed", "tr"]:
            (root / "bin" / tool).symlink_to(shutil.which(tool))
        (root / "bin/mamba").write_text(CONDA)
        (root / "bin/mamba").chmod(0o755)
        self.ask_for("a=1")

    def ask_for(self, package):
        text = f"channels:\r\n  - c\r\ndependencies:\r\n  # Why\r\n  - {package}\r\n"
        (self.root / "environment.yml").write_text(text)

    def start(self, **variables):
        script = 'set -euo pipefail; root=$1; source "$2"; enter_environment'
        command = [shutil.which("bash"), "-c", script, "", self.root, ROOT / "tools/environment.sh"]
        environment = {"PATH": str(self.root / "bin"), "LOG": str(self.log), **variables}
        return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)

    def enter(self, **variables):
        process = self.start(**variables)
        return process.communicate()[1], process.returncode

    def calls(self):
        return [(line.split()[0], line.split()[-1]) for line in self.log.read_text().splitlines()]


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path / "a checkout")


def test_callers_at_once_share_one_set_up(checkout):
    for process in [checkout.start() for _ in range(3)]:
        process.communicate()
        assert process.returncode == 0
    assert checkout.calls() == [("create", "a=1")]


def test_an_interrupted_set_up_starts_afresh(checkout):
    assert checkout.enter(STATUS="130")[1] == 130
    (checkout.root / ".dev/env/half-written").touch()
    assert checkout.enter()[1] == 0
    assert checkout.calls() == [("create", "a=1")] * 2
    assert not (checkout.root / ".dev/env/half-written").exists()


def test_a_new_list_is_applied_in_place_and_an_old_one_does_not_undo_it(checkout):
    for package in ["a=1", "a=2", "a=1", "a=2"]:
        checkout.ask_for(package)
        assert checkout.enter()[1] == 0
    assert checkout.calls() == [("create", "a=1"), ("install", "a=2")]
    assert (checkout.root / ".dev/env/from-create").exists()


def test_without_conda_a_missing_compiler_is_named(checkout):
    (checkout.root / "bin/mamba").unlink()
    (checkout.root / "tools").mkdir()
    (checkout.root / "tools/requirements.txt").touch()
    message, status = checkout.enter()
    assert status == 2
    assert "no C++ compiler: sudo apt-get install g++" in message
