"""`rankwise diff` on two safetensors files that differ by noise in every element, beside loading
them in Python and calling torch.testing.assert_close on each tensor.
Then a ZeRO-3 checkpoint that DeepSpeed saves from two ranks, against a safetensors file of its
weights. Python first joins it with zero_to_fp32's function, which writes nothing to disk.

Ours is the whole command, start-up included; Python's leaves out starting and importing torch.
Best of 3 and of 1, with the files in the page cache. Heap is the peak of anonymous memory.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

FRAMEWORKS = Path(__file__).resolve().parent.parent / "tests" / "frameworks"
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


def in_python(paths: list[Path], load_candidate: Callable[[Path], dict] = load_file) -> None:
    reference, candidate = load_file(paths[0]), load_candidate(paths[1])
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


def measure(
    paths: list[Path], case: str, flags: list[str], code: int, *loader: Callable[[Path], dict]
) -> str:
    command = ["rankwise", "diff", *map(str, paths), *flags]
    ours = min(seconds(run, command, code) for _ in range(3))
    theirs = seconds(in_python, paths, *loader)
    return (
        f"{paths[0].stat().st_size / 1e6:9.0f}  {case:6} "
        f"{'diverged' if code else 'equal':8} {ours:8.2f} {theirs:15.2f} "
        f"{theirs / ours:5.1f}x {heap_mb(command):8.0f}"
    )


def save_zero3(paths: list[Path]) -> None:
    """Plain SGD has no state, so all of the checkpoint is compared."""
    from programs.with_deepspeed import config_of, deepspeed

    deepspeed.init_distributed("gloo")
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2559) for _ in range(50)))
    if torch.distributed.get_rank() == 0:
        save_file(model.state_dict(), paths[0])
    optimizer = torch.optim.SGD(model.parameters())
    config = config_of(3, "fp32", 1) | {"zero_allow_untested_optimizer": True}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    engine.save_checkpoint(paths[1])


def zero3(folder: Path) -> None:
    """Runs in a process that can import DeepSpeed, and leaves its row in `folder`."""
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as join

    from rankwise._spawn import run_on_ranks

    paths = [folder / "model.safetensors", folder / "zero3"]
    run_on_ranks(lambda: save_zero3(paths), 2)
    (folder / "row").write_text(measure(paths, "ZeRO-3", [], 0, join))


def zero3_row() -> str:
    sys.path.append(str(FRAMEWORKS))
    import packages

    variables = os.environ | packages.environment()
    variables["PYTHONPATH"] += f":{FRAMEWORKS}"
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, folder]
        done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise SystemExit(done.stderr)
        return Path(folder, "row").read_text()


def main() -> None:
    torch.manual_seed(0)
    print("MB a file  noise  verdict   seconds  Python seconds  ratio  heap MB")
    for tensors, noise, flags, code in CASES:
        with tempfile.TemporaryDirectory() as folder:
            paths = write_files(Path(folder), tensors, noise)
            print(measure(paths, f"{noise:.0e}", flags, code), flush=True)
    print(zero3_row())


if __name__ == "__main__":
    if sys.argv[1:]:
        zero3(Path(sys.argv[1]))
    else:
        main()
