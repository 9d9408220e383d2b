"""What `rankwise.trace` adds to a DDP step of the small baseline model, and to one call.

Two Gloo ranks take traced and untraced turns in alternation; the figures are medians of the pairs.
"""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from baselines.torch_train import MODELS, build_model

import rankwise
from rankwise._spawn import run_on_ranks


def paired_times(work: Callable[[], object], folder: str, pairs: int) -> list[tuple[float, float]]:
    """Seconds without and with tracing."""

    def timed(traced: bool) -> float:
        with rankwise.trace(folder) if traced else contextlib.nullcontext():
            dist.barrier()  # or one rank would wait, on the clock, for the other to open its log
            start = time.perf_counter()
            work()
            return time.perf_counter() - start

    rounds = [
        {traced: timed(traced) for traced in (i % 2 == 0, i % 2 == 1)} for i in range(pairs + 3)
    ]
    return [(times[False], times[True]) for times in rounds[3:]]


def measure(folder: str) -> dict[str, list[tuple[float, float]]]:
    config = MODELS["small"]
    model = torch.nn.parallel.DistributedDataParallel(
        build_model(config), gradient_as_bucket_view=True
    )
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    tokens = torch.randint(config["vocab"], (config["batch"] // 2, config["seq"] + 1))

    def step() -> None:
        logits = model(tokens[:, :-1]).flatten(0, 1)
        torch.nn.functional.cross_entropy(logits, tokens[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()

    scalar = torch.zeros(1)
    return {
        "DDP step": paired_times(step, folder, 400),
        "all-reduce of 4 bytes": paired_times(lambda: dist.all_reduce(scalar), folder, 1000),
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        results = run_on_ranks(lambda: measure(folder), 2)[0]
    print(f"{'':24}{'untraced ms':>12}{'added ms':>10}{'added':>8}{'quartiles':>20}")
    for name, pairs in results.items():
        plain = statistics.median(without for without, _ in pairs)
        low, added, high = statistics.quantiles(traced - without for without, traced in pairs)
        spread = f"{low / plain:+.1%} to {high / plain:+.1%}"
        print(f"{name:24}{plain * 1e3:12.3f}{added * 1e3:10.3f}{added / plain:+8.1%}{spread:>20}")


if __name__ == "__main__":
    main()
