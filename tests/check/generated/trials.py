"""Checks one generated program, with or without a fault."""

import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import rankwise
from generated.faults import Fault, Planter
from generated.programs import Program


@dataclass(frozen=True)
class Trial:
    program: Program
    fault: Fault | None
    report: rankwise.Report
    error: float = 0
    """That the fault put into its tensor, as the program itself measured it."""
    is_listed: bool = False
    """Whether the report lists that tensor as unchecked."""

    @property
    def is_visible(self):
        return self.error > self.report.sensitivity and not self.is_listed

    @property
    def is_false(self):
        if self.fault is None:
            return self.report.verdict == "diverged"
        return self.report.verdict == "equal" and self.is_visible

    def __str__(self):
        return f"{self.program}\n{self.fault}, error {self.error:.2g}\n{self.report}"


def honest(seed):
    program = Program.draw(seed)
    return Trial(program, None, rankwise.verify(program.train, program.ranks))


def faulty(seed):
    program, fault = Program.draw(seed), Fault.draw(seed)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "error")
        planter = Planter(fault, program.parallelism == "fsdp1", file)
        report = rankwise.verify(partial(program.train, planter), program.ranks)
        name, error = file.read_text().split()
    is_listed = f"the {fault.target} of {name}" in report.unchecked
    return Trial(program, fault, report, float(error), is_listed)
