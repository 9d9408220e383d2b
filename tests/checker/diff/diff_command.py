"""Runs `rankwise diff`, for the tests here and for those of the frameworks' checkpoints."""

import json
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch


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

    @property
    def unchecked(self):
        return {each["name"]: each["why"] for each in self.report.get("unchecked", [])}

    def finding(self, name):
        return next(finding for finding in self.report["findings"] if finding["name"] == name)

    def assert_equal(self, checked):
        assert self.code == 0, self
        assert (self.report["verdict"], self.report["checked"]) == ("equal", checked)

    def assert_refused(self, *words):
        assert self.code == 2, self
        for word in words:
            assert word in self.error


def diff(*arguments):
    command = ["rankwise", "diff", "--json", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    return Outcome(done.returncode, json.loads(done.stdout or "{}"), done.stderr)


def assert_holds(checkpoint, state, name, *flags):
    """`checkpoint` equals the tensors of `state`, and no longer if the last of `name` is changed.

    Returns the outcome of the first comparison.
    """
    with tempfile.TemporaryDirectory() as folder:
        whole = Path(folder, "whole.pt")
        torch.save(state, whole)
        same = diff(whole, checkpoint, *flags)
        same.assert_equal(sum(map(torch.is_tensor, state.values())))
        changed = state[name].detach().clone(memory_format=torch.contiguous_format)
        changed.view(-1)[-1] += 0.5
        torch.save(state | {name: changed}, whole)
        outcome = diff(whole, checkpoint, *flags)
    assert list(outcome.causes) == [name], outcome
    last = [size - 1 for size in changed.shape]
    assert f"in 1 of {changed.numel():,} values; worst at {last}" in outcome.finding(name)["detail"]
    return same


def edit_saved(path, change):
    """Calls `change` on what `torch.save` wrote to `path`, and saves that again."""
    state = torch.load(path, weights_only=False)
    change(state)
    torch.save(state, path)
