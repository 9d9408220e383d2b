"""Runs the benchmarks of this folder, bench_NAME.py, one after another."""

import subprocess
import sys
from pathlib import Path


def main(names: list[str]) -> int:
    scripts = {p.stem.removeprefix("bench_"): p for p in Path(__file__).parent.glob("bench_*.py")}
    for name in names:
        if name not in scripts:
            print(f"no benchmark {name!r}: choose from {sorted(scripts)}", file=sys.stderr)
            return 2
    status = 0
    for name in names or sorted(scripts):
        print(f"\n== {name} ==", flush=True)
        status |= subprocess.run([sys.executable, scripts[name]], check=False).returncode
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
