"""`rankwise diff` on two safetensors files that differ by noise in every element, beside loading
them in Python and calling torch.testing.assert_close on each tensor.

Ours is the whole command, start-up included; Python's leaves out starting and importing torch.
Best of 3 and of 1, with the files in the page cache. Heap is the peak of anonymous memory.
"""

import contextlib
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

TORCH_DEFAULTS = ["--rtol", "1.3e-6", "--atol", "1e-5"]
# Tensors of 20 MiB, noise, flags, and the exit code that they must give.
CASES = [(5, 1e-6, [], 1), (50, 1e-6, [], 1), (50, 1e-6, TORCH_DEFAULTS, 0), (50, 1e-3, [], 1)]


def write_files(folder: Path, tensors: int, noise: float) -> list[Path]:
    paths = [folder / "a.safetensors", folder / "b.safetensors"]
    state = {f"layer{i}.weight": torch.randn(2560, 2048) for i in range(tensors)}
    save_file(state, paths[0])
    for tensor in state.values():
        tensor += noise * torch.randn_like(tensor)
    save_file(state, paths[1])
    return paths


def seconds(action: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def in_python(paths: list[Path]) -> None:
    reference, candidate = map(load_file, paths)
    for name in reference:
        with contextlib.suppress(AssertionError):
            torch.testing.assert_close(candidate[name], reference[name])


def run(command: list[str], code: int) -> None:
    if subprocess.run(command, stdout=subprocess.DEVNULL, check=False).returncode != code:
        raise SystemExit(f"{command} did not exit with {code}")


def heap_mb(command: list[str]) -> float:
    peak = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                if line.startswith("RssAnon"):
                    peak = max(peak, int(line.split()[1]))
            time.sleep(0.002)
    return peak / 1024


def main() -> None:
    torch.manual_seed(0)
    print("MB a file  noise  verdict   seconds  Python seconds  ratio  heap MB")
    for tensors, noise, flags, code in CASES:
        with tempfile.TemporaryDirectory() as folder:
            paths = write_files(Path(folder), tensors, noise)
            command = ["rankwise", "diff", *map(str, paths), *flags]
            ours = min(seconds(run, command, code) for _ in range(3))
            theirs = seconds(in_python, paths)
            print(
                f"{paths[0].stat().st_size / 1e6:9.0f}  {noise:.0e}  "
                f"{'diverged' if code else 'equal':8} {ours:8.2f} {theirs:15.2f} "
                f"{theirs / ours:5.1f}x {heap_mb(command):8.0f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
