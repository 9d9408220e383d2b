"""`rankwise explain` on generated logs whose only fault is the last rank's last call."""

import json
import os
import subprocess
import tempfile
import time


def measure(ranks: int, calls: int) -> tuple[float, float]:
    """Seconds, and peak MB."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["bench_explain", folder, str(ranks), str(calls)], check=True)
        start = time.perf_counter()
        with subprocess.Popen(
            ["rankwise", "explain", folder, "--json"], stdout=subprocess.PIPE
        ) as run:
            report = json.load(run.stdout)
            usage = os.wait4(run.pid, 0)[2]
        seconds = time.perf_counter() - start
    if (report["checked"], report["findings"][0]["ranks"]) != (ranks * calls, [ranks - 1]):
        raise SystemExit("explain missed the fault")
    return seconds, usage.ru_maxrss / 1024


def main() -> None:
    print(f"{'ranks':>6}{'calls each':>12}{'seconds':>9}{'peak MB':>9}{'ns a call':>11}")
    for ranks, calls in [(128, 10_000), (1024, 1_000), (1024, 10_000)]:
        seconds, peak = measure(ranks, calls)
        print(f"{ranks:6}{calls:12,}{seconds:9.2f}{peak:9.0f}{seconds / ranks / calls * 1e9:11.0f}")


if __name__ == "__main__":
    main()
