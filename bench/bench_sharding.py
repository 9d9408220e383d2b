"""What ZeRO-3, context parallelism and recomputation save, with FSDP2 and `plan` beside them."""

import json
import os
import resource
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from baselines.torch_train import MALLOC_ENV, build_model
from step_runs import ROUNDS, gpt2_config, run_step
from torch.distributed.fsdp import fully_shard

LARGE = {"layers": 24, "width": 768, "heads": 12, "vocab": 8192, "seq": 64}
LONG = {"model_type": "llama", "num_hidden_layers": 12, "hidden_size": 256, "vocab_size": 2048}
LONG |= {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 704}
# malloc either keeps what is freed, which is fastest, or returns it at once, which is smallest.
RETURNS_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "65536"}
RANKS, BATCH, STEPS = 4, 4, 3


def fsdp2_rank(rank: int, folder: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    with torch.device("meta"):  # or the whole model would count in its peak
        model = build_model(LARGE)
    for module in [*model.blocks, model]:
        fully_shard(module)
    model.to_empty(device="cpu")
    for weight in model.parameters():
        weight.detach().to_local().normal_(std=0.02)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    tokens, times = torch.randint(LARGE["vocab"], (BATCH // RANKS, LARGE["seq"])), []
    for _ in range(1 + STEPS):
        start = time.perf_counter()
        torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - start)
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    figures = torch.tensor([statistics.median(times[1:]), peak], dtype=torch.float64)
    dist.all_reduce(figures, dist.ReduceOp.MAX)
    Path(folder, f"{rank}.json").write_text(json.dumps(figures.tolist()))
    dist.destroy_process_group()


def fsdp2(malloc: dict[str, str]) -> dict[str, float]:
    variables = mock.patch.dict(os.environ, malloc, GLOO_SOCKET_IFNAME="lo")
    with variables, tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(fsdp2_rank, (folder,), RANKS)
        seconds, peak = json.loads(Path(folder, "0.json").read_text())
    return {"step_s": seconds, "resident_bytes": peak}


def compare_zero() -> None:
    def ours(layout: str) -> dict[str, float]:
        return run_step(gpt2_config(LARGE), layout, BATCH, LARGE["seq"], STEPS)

    runs = {f"dp=4,zero={stage}": [ours(f"dp=4,zero={stage}")] for stage in range(3)}
    for _ in range(ROUNDS):
        runs.setdefault("dp=4,zero=3", []).append(ours("dp=4,zero=3"))
        runs.setdefault("FSDP2, returning memory", []).append(fsdp2(RETURNS_MEMORY))
        runs.setdefault("FSDP2, keeping memory", []).append(fsdp2(MALLOC_ENV))
    plain = runs["dp=4,zero=0"][0]["resident_bytes"]
    print(f"{'':24}{'peak MB a rank':>15}{'of dp=4':>9}  seconds a step")
    for name, rounds in runs.items():
        peak = max(run["resident_bytes"] for run in rounds)
        seconds = " ".join(f"{run['step_s']:.2f}" for run in rounds)
        print(f"{name:24}{peak / 1e6:15.0f}{peak / plain:9.2f}  {seconds}")


def compare_activations() -> None:
    print(f"\n{'':24}{'activations, MB':>15}{'of dp=1':>9}{'planned':>9}  seconds a step")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LONG))
        plan = ["rankwise", "plan", f"--model={folder}", "--batch=1", "--seq-len=2048", "--json"]
        runs = {key: run_step(LONG, key, 1, 2048, 2) for key in ("dp=1", "cp=4", "recompute=1")}
        for layout, run in runs.items():
            memory = json.loads(subprocess.check_output([*plan, f"--layout={layout}"]))["memory"]
            used, planned = run["pass_bytes"], memory[0]["activation_bytes"]
            share = used / runs["dp=1"]["pass_bytes"]
            print(f"{layout:24}{used / 1e6:15.1f}{share:9.2f}{planned / 1e6:9.1f}", end="")
            print(f"  {run['step_s']:.2f}")


def compare_bubbles() -> None:
    def bubble(layout: str) -> float:
        plan = subprocess.check_output(["rankwise", "plan", "--json", f"--layout={layout}"])
        return float(json.loads(plan)["bubble"])

    print(f"\n{'simulated bubble':32}{'1f1b':>7}{'zero_bubble':>13}")
    for layout in ("pp=4", "pp=4,microbatches=16", "pp=8,microbatches=32,chunks=2"):
        print(f"{layout:32}{bubble(layout):7.1%}{bubble(layout + ',schedule=zero_bubble'):13.1%}")


if __name__ == "__main__":
    compare_zero()
    compare_activations()
    compare_bubbles()
