"""Starting ranks, forming dp, pp and tp groups, reducing on each, and exiting: whole processes.

Medians of 3 runs in alternation. PyTorch's spawn takes about a minute, and is left out.
"""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

BASELINE = Path(__file__).parent / "baselines" / "torch_spawn.py"


def ours(ranks: int, backend: str) -> float:
    start = time.perf_counter()
    subprocess.run(["bench_startup", str(ranks), backend], check=True)
    return time.perf_counter() - start


def theirs(ranks: int, method: str) -> float:
    command = [sys.executable, BASELINE, "--world", str(ranks), "--methods", method]
    return json.loads(subprocess.check_output(command).splitlines()[-1])[method]["wall_s"]


def main() -> None:
    runs = {
        "torch, threads, 32 ranks": lambda: theirs(32, "threaded"),
        "torch, fork, 32 ranks": lambda: theirs(32, "fork"),
        "rankwise, threads, 32 ranks": lambda: ours(32, "threads"),
        "rankwise, gloo, 32 ranks": lambda: ours(32, "gloo"),
        "rankwise, threads, 512 ranks": lambda: ours(512, "threads"),
    }
    rounds = [{name: run() for name, run in runs.items()} for _ in range(3)]
    seconds = {name: sorted(times[name] for times in rounds) for name in runs}
    best = min(statistics.median(seconds[name]) for name in runs if name.startswith("torch"))
    print(f"{'':30}{'seconds':>8}{'range':>14}{'speed-up on torch at 32':>26}")
    for name, times in seconds.items():
        median, spread = statistics.median(times), f"{times[0]:.2f}-{times[-1]:.2f}"
        print(f"{name:30}{median:8.2f}{spread:>14}{best / median:26.1f}")


if __name__ == "__main__":
    main()
