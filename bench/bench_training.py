"""Training beside PyTorch on two cores: median ratios of runs in alternation, with their range."""

import functools
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from baselines.torch_train import MODELS
from library_products import fp32_libraries, rates
from step_runs import ROUNDS
from training_runs import ours, prepare, spread, theirs

PIPELINE = "pp=2,microbatches=4"
MEMORY = "peak memory, medium, dp=2,zero=1, over DDP"
VERIFIED = "a verified step, small, dp=2,tp=2, in steps"

# model, our flags, PyTorch's modes (of which the best counts)
RACES = [
    ("small", "--layout dp=2", ["ddp"]),
    ("small", "--layout tp=2", ["tp"]),
    ("small", f"--layout {PIPELINE}", ["pp"]),
    ("medium", "--layout dp=2", ["single", "ddp", "tp"]),
    ("medium", "--layout tp=2", ["single", "ddp", "tp"]),
    ("small", "--layout dp=2 --backend gloo", ["ddp"]),
    ("small", "--layout tp=2 --backend gloo", ["tp"]),
    ("small", f"--layout {PIPELINE} --backend gloo", ["pp"]),
    ("medium", "--layout dp=2 --backend gloo", ["ddp"]),
    ("medium", "--layout tp=2 --backend gloo", ["tp"]),
    ("small", "--layout dp=2", ["single --compile", "ddp --compile"]),
    ("medium", "--layout dp=2", ["single --compile", "ddp --compile"]),
]
if torch.ops.mkldnn._is_mkldnn_bf16_supported():  # elsewhere autocast is fifty times slower
    RACES.append(("medium", "--layout dp=2 --dtype bf16", ["single --bf16", "ddp --bf16"]))

# model, our flags, and what is added to them
CHANGES = [
    ("small", "--layout dp=2", " --dtype bf16"),
    ("medium", f"--layout {PIPELINE}", ",balance=1"),
    ("small", "--layout dp=2", " --same-bits"),
    ("small", "--layout tp=2,sp=1", " --same-bits"),
    ("medium", "--layout dp=2", " --same-bits"),
    ("medium", "--layout tp=2", " --same-bits"),
    ("medium", f"--layout {PIPELINE},balance=1", " --same-bits"),
]


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def seconds_per_verified_step(job: list[str]) -> float:
    def run(steps: int) -> float:
        command = ["rankwise", "verify", *job, "--layout=dp=2,tp=2", f"--steps={steps}"]
        return seconds(lambda: subprocess.run(command, check=True, capture_output=True))

    return (run(11) - run(1)) / 10


def fastest_product() -> dict[str, float]:
    """FLOP/s of the fastest square fp32 product of any library: its median call, and its best."""
    runs = [
        rates(product, *torch.randn(2, side, side), seconds=1)
        for product in fp32_libraries().values()
        for side in (1024, 1536, 2048)
    ]
    return {"median": 1e9 * max(map(statistics.median, runs)), "best": 1e9 * max(map(max, runs))}


def flops_per_token(model: str) -> float:
    c = MODELS[model]
    weights = 12 * c["layers"] * c["width"] ** 2 + c["vocab"] * c["width"]
    return float(6 * weights + 6 * c["layers"] * c["seq"] * c["width"])


def one_round(jobs: dict[str, list[str]]) -> dict[str, float]:
    @functools.cache
    def speed(model: str, flags: str) -> float:
        return ours(jobs[model], MODELS[model]["steps"], flags).tokens_per_s

    peer = functools.cache(theirs)
    figures = {}
    for model, flags, modes in RACES:
        figures[f"{model} {flags} speed"] = speed(model, flags)
        best = max(peer(model, *mode.split()).tokens_per_s for mode in modes)
        figures[f"{model} {flags} against {modes}"] = speed(model, flags) / best
    for model, flags, change in CHANGES:
        both = [ours(jobs[model], MODELS[model]["steps"], f) for f in (flags + change, flags)]
        figures[f"{model} {flags}{change}, over without"] = (
            both[0].tokens_per_s / both[1].tokens_per_s
        )
    zero = ours(jobs["medium"], 3, "--layout dp=2,zero=1")
    figures[MEMORY] = zero.peak_mb / peer("medium", "ddp").peak_mb
    step = MODELS["small"]["batch"] * MODELS["small"]["seq"] / speed("small", "--layout dp=2,tp=2")
    figures[VERIFIED] = seconds_per_verified_step(jobs["small"]) / step
    return figures | fastest_product()


def main() -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    torch.set_num_threads(2)
    with tempfile.TemporaryDirectory() as folder:
        jobs = {model: prepare(Path(folder), model) for model in ("small", "medium")}
        rounds = [one_round(jobs) for _ in range(ROUNDS)]

    def of(name: str) -> list[float]:
        return [figures[name] for figures in rounds]

    peaks = {"median": statistics.median(of("median")), "best": max(of("best"))}
    print(f"{ROUNDS} rounds with {torch.backends.cpu.get_cpu_capability()}")
    for call, peak in peaks.items():
        print(f"the fastest fp32 product, {call} call: {peak / 1e9:.0f} GFLOP/s")
    print(f"{'':72}{'times PyTorch':>18}{'tokens/s':>10} of median   of best  PyTorch's mode")
    for model, flags, modes in RACES:
        name = f"{model} {flags}"
        speed = statistics.median(of(f"{name} speed"))
        shares = "".join(
            f"{speed * flops_per_token(model) / peak:10.0%}" for peak in peaks.values()
        )
        ratios = of(f"{name} against {modes}")
        print(f"{name:72}{spread(ratios)}{speed:10.0f}{shares}  {'|'.join(modes)}")
    changed = [f"{model} {flags}{change}, over without" for model, flags, change in CHANGES]
    for name in (*changed, MEMORY, VERIFIED):
        print(f"{name:72}{spread(of(name))}")


if __name__ == "__main__":
    main()
