"""Counts the verdicts on generated programs, honest and with a fault planted in each."""

import argparse
import gc
import logging
import multiprocessing
import os
import statistics
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "check"))

from generated import trials

# Development and the tests use seeds below this.
HELD_OUT = 5_000_000


def row(label: str, chosen: list[trials.Trial]) -> None:
    verdicts = Counter(trial.report.verdict for trial in chosen)
    counts = (len(chosen), *(verdicts[word] for word in ("equal", "inconclusive", "diverged")))
    sharpness = [trial.report.sensitivity for trial in chosen if trial.report] or [float("nan")]
    cells = "".join(f"{count:>14}" for count in counts)
    print(f"{label:<44}{cells}  {statistics.median(sharpness):.1e}, {max(sharpness):.1e}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=1000, help="honest, and as many faulty")
    parser.add_argument("--first-seed", type=int, default=HELD_OUT)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)  # DTensor's advice on speed
    warnings.simplefilter("ignore")
    gc.freeze()  # or each rank searches all of torch's objects for models
    done: list[trials.Trial] = []
    with ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("fork")) as pool:
        seeds = range(arguments.first_seed, arguments.first_seed + 2 * arguments.cases)
        kinds = trials.honest, trials.faulty
        for future in [pool.submit(kinds[seed % 2], seed) for seed in seeds]:
            done.append(trial := future.result())
            if trial.is_false or trial.report.verdict == "inconclusive":
                print("FALSE " * trial.is_false + str(trial), file=sys.stderr, flush=True)
    columns = "".join(f"{word:>14}" for word in ("runs", "equal", "inconclusive", "diverged"))
    print(f"{'':<44}{columns}  sensitivity: median, worst")
    for label, is_fp32 in (("fp32", True), ("bf16", False)):
        alike = [trial for trial in done if (trial.program.dtype == "fp32") == is_fp32]
        faulty = [trial for trial in alike if trial.fault]
        row(f"{label}, honest", [trial for trial in alike if not trial.fault])
        row(f"{label}, a fault above the sensitivity", [t for t in faulty if t.is_visible])
        row(f"{label}, a fault below it, or listed", [t for t in faulty if not t.is_visible])
    false = sum(trial.is_false for trial in done)
    print(f"false verdicts: {false}")
    return int(false > 0)


if __name__ == "__main__":
    sys.exit(main())
