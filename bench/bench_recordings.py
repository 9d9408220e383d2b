"""Counts the verdicts of diff on recordings of the zoo, honest and with bugs, in fp32 and bf16."""

import argparse
import logging
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "python"))

from zoo.catalogue import BUGS, PROGRAMS, Zoo


def measure(zoo: Zoo, dtype: torch.dtype, seeds: int) -> None:
    honest: Counter[str] = Counter()
    sensitivities = []
    for seed in range(seeds):
        for program in PROGRAMS:
            report = zoo.report(program, seed=seed, dtype=dtype)
            honest[report.verdict] += 1
            sensitivities.append(report.sensitivity)
            if not report:
                print(f"honest {program}, seed {seed}: {report}", file=sys.stderr)
    buggy: Counter[str] = Counter()
    named = 0
    for number, bug in enumerate(BUGS):
        if bug.cause == "precision" and dtype == torch.bfloat16:
            continue  # reducing in bf16 changes nothing in a bf16 run
        report = zoo.report(bug.program, bug.name, seed=number % seeds, dtype=dtype)
        buggy[report.verdict] += 1
        is_named = bool(report.findings) and bug.is_named_by(report.findings[0])
        named += is_named
        if not is_named:
            found = report.findings[0] if report.findings else report.verdict
            print(f"{dtype}: {bug.program} {bug.name}: {found}", file=sys.stderr)

    def row(runs: str, verdicts: Counter[str], rest: str) -> None:
        counts = (verdicts[word] for word in ("equal", "inconclusive", "diverged"))
        cells = "".join(f"{count:>14}" for count in (verdicts.total(), *counts))
        print(f"{str(dtype).removeprefix('torch.'):<10}{runs:<8}{cells}  {rest}", flush=True)

    row("honest", honest, f"sensitivity {min(sensitivities):.1e} to {max(sensitivities):.1e}")
    row("bugs", buggy, f"{named} with the right step, kind and cause")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5, help="for each honest program and dtype")
    seeds = parser.parse_args().seeds
    logging.disable(logging.WARNING)  # DTensor's advice on speed
    columns = ("runs", "equal", "inconclusive", "diverged")
    print(" " * 18 + "".join(f"{column:>14}" for column in columns))
    with tempfile.TemporaryDirectory() as folder:
        for dtype in (torch.float32, torch.bfloat16):
            measure(Zoo(Path(folder)), dtype, seeds)


if __name__ == "__main__":
    main()
