import json
import subprocess
from dataclasses import dataclass

import pytest


@dataclass
class Outcome:
    code: int
    report: dict
    error: str

    @property
    def causes(self):
        return {finding["name"]: finding["cause"] for finding in self.report["findings"]}

    @property
    def notes(self):
        return "\n".join(self.report["notes"])

    def finding(self, name):
        return next(finding for finding in self.report["findings"] if finding["name"] == name)

    def assert_equal(self, checked):
        assert self.code == 0, self
        assert (self.report["verdict"], self.report["checked"]) == ("equal", checked)

    def assert_refused(self, *words):
        assert self.code == 2, self
        for word in words:
            assert word in self.error


@pytest.fixture
def diff():
    """Runs `rankwise diff --json`."""

    def run(*arguments):
        command = ["rankwise", "diff", "--json", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
        return Outcome(done.returncode, json.loads(done.stdout or "{}"), done.stderr)

    return run


@pytest.fixture
def save(tmp_path):
    """Saves under a file name, with the library that its extension stands for."""
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)

    def to_file(name, state, **options):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        if path.suffix == ".safetensors":
            save_file({key: value.contiguous().clone() for key, value in state.items()}, path)
        else:
            torch.save(state, path, **options)
        return path

    return to_file
