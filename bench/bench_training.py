"""Training beside PyTorch on two cores: median ratios of runs in alternation, with their range."""

import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from baselines.torch_train import MODELS
from step_runs import ROUNDS
from training_runs import Speed, ours, prepare, spread, theirs

PIPELINE = "pp=2,microbatches=4"

# model, our flags, PyTorch's modes (of which the best counts), target
RACES = [
    ("small", "--layout dp=2", ["ddp"], 1.5),
    ("small", "--layout tp=2", ["tp"], 2.5),
    ("small", f"--layout {PIPELINE}", ["pp"], 1.3),
    ("medium", "--layout dp=2", ["single", "ddp", "tp"], 0.95),
    ("medium", "--layout tp=2", ["single", "ddp", "tp"], 0.9),
    ("small", "--layout dp=2 --backend gloo", ["ddp"], 1.0),
    ("small", "--layout tp=2 --backend gloo", ["tp"], 1.0),
    ("small", f"--layout {PIPELINE} --backend gloo", ["pp"], 1.0),
    ("medium", "--layout dp=2 --backend gloo", ["ddp"], 1.0),
    ("medium", "--layout tp=2 --backend gloo", ["tp"], 1.0),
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


def peak_flops() -> float:
    def rate(side: int) -> float:
        a, out = torch.randn(2, side, side)
        return 2 * side**3 / seconds(lambda: torch.mm(a, a, out=out))

    return max(rate(side) for side in (1024, 1536, 2048) for _ in range(8))


def flops_per_token(model: str) -> float:
    c = MODELS[model]
    weights = 12 * c["layers"] * c["width"] ** 2 + c["vocab"] * c["width"]
    return float(6 * weights + 6 * c["layers"] * c["seq"] * c["width"])


def one_round(jobs: dict[str, list[str]]) -> dict[str, float]:
    torchs: dict[tuple[str, str], Speed] = {}
    figures = {}
    for model, flags, modes, _ in RACES:
        for mode in modes:
            if (model, mode) not in torchs:
                torchs[model, mode] = theirs(model, mode)
        speed = ours(jobs[model], MODELS[model]["steps"], flags).tokens_per_s
        figures[f"{model} {flags}"] = speed / max(torchs[model, m].tokens_per_s for m in modes)
        figures[f"{model} {flags} speed"] = speed
    zero = ours(jobs["medium"], 3, "--layout dp=2,zero=1")
    figures["memory"] = zero.peak_mb / torchs["medium", "ddp"].peak_mb
    small = MODELS["small"]
    step = (
        small["batch"] * small["seq"] / ours(jobs["small"], 30, "--layout dp=2,tp=2").tokens_per_s
    )
    figures["verify"] = seconds_per_verified_step(jobs["small"]) / step
    bf16 = ours(jobs["small"], 30, "--layout dp=2 --dtype bf16").tokens_per_s
    figures["bf16"] = bf16 / figures["small --layout dp=2 speed"]
    by_count, by_cost = (
        ours(jobs["medium"], 8, f"--layout {PIPELINE},balance={on}").tokens_per_s for on in (0, 1)
    )
    figures["balance"] = by_cost / by_count
    figures["peak"] = peak_flops()
    return figures


def main() -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    torch.set_num_threads(2)
    with tempfile.TemporaryDirectory() as folder:
        jobs = {model: prepare(Path(folder), model) for model in ("small", "medium")}
        rounds = [one_round(jobs) for _ in range(ROUNDS)]

    def of(name: str) -> list[float]:
        return [figures[name] for figures in rounds]

    peak = max(of("peak"))
    print(f"matmul peak: {peak / 1e9:.0f} GFLOP/s; {ROUNDS} rounds")
    print(
        f"{'':52}{'times PyTorch':>18}{'target':>8}{'tokens/s':>10}{'of peak':>9}  PyTorch's mode"
    )
    for model, flags, modes, target in RACES:
        name = f"{model} {flags}"
        speed = statistics.median(of(f"{name} speed"))
        share = speed * flops_per_token(model) / peak
        print(f"{name:52}{spread(of(name))}{target:8}{speed:10.0f}{share:9.0%}  {'|'.join(modes)}")
    print(f"{'peak memory, medium, dp=2,zero=1, over DDP':52}{spread(of('memory'))}{0.6:8}")
    print(f"{'a verified step, small, dp=2,tp=2, in steps':52}{spread(of('verify'))}{8:8}")
    print(f"{'bf16 over fp32, small, dp=2':52}{spread(of('bf16'))}{0.5:8}")
    print(f"{'balance=1 over balance=0, medium, pp=2':52}{spread(of('balance'))}")


if __name__ == "__main__":
    main()
