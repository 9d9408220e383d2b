"""What `rankwise check` costs in time, disk and memory. The last row downloads SmolLM2-135M."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

FRAMEWORKS = Path(__file__).resolve().parents[1] / "tests" / "frameworks"
sys.path.insert(0, str(FRAMEWORKS))

import packages  # noqa: E402

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node"]
TRAINER = FRAMEWORKS / "programs" / "with_trainer.py"
STEPS, WIDTH = 3, 1024
LAYERS = f"""
import sys, torch, torch.distributed as dist
from torch import nn
dist.init_process_group("gloo")
layers = [nn.Sequential(nn.LayerNorm({WIDTH}), nn.Linear({WIDTH}, {WIDTH})) for _ in range(int(sys.argv[1]))]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(dist.get_rank())
for _ in range({STEPS}):
    nn.functional.cross_entropy(model(torch.randn(8, {WIDTH})), torch.randint(10, (8,))).backward()
    optimizer.step()
    optimizer.zero_grad()
"""  # noqa: E501


@dataclass
class Cost:
    seconds: float
    memory: int
    """The peak of all its processes together, without the files that they map."""
    output: str


def memory_under(process: int) -> int:
    with contextlib.suppress(OSError, IndexError):
        own = int(Path(f"/proc/{process}/status").read_text().split("RssAnon:")[1].split()[0])
        children = (file.read_text() for file in Path(f"/proc/{process}").glob("task/*/children"))
        return 1024 * own + sum(memory_under(int(child)) for child in "".join(children).split())
    return 0


def cost_of(command: list[object], folder: str) -> Cost:
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(map(str, command), cwd=folder, stdout=output, stderr=errors)
        while process.poll() is None:
            peak = max(peak, memory_under(process.pid))
            time.sleep(0.05)
        output.seek(0)
        errors.seek(0)
        if process.returncode != 0:
            sys.exit(output.read() + errors.read())
        return Cost(time.perf_counter() - start, peak, output.read())


def row(label: str, ranks: int, program: list[object], trained: int = 0) -> None:
    command = [*TORCHRUN, ranks, *program]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "layers.py").write_text(LAYERS)
        plain = cost_of(command, folder)
        check = cost_of(["rankwise", "check", "--json", "--keep=kept", "--", *command], folder)
        disk = sum(file.stat().st_size for file in Path(folder, "kept").rglob("*"))
    each = f"{disk / trained / STEPS:.1f}" if trained else ""
    print(
        f"{label:<28}{check.seconds:9.1f}{check.seconds / plain.seconds:13.1f}{disk / 1e9:9.3f}"
        f"{each:>26}{check.memory / 1e9:11.2f}{json.loads(check.output)['sensitivity']:13.1e}",
        flush=True,
    )


def main() -> None:
    os.environ.update(packages.environment())
    columns = "seconds  times plain  disk GB  bytes a weight and step  memory GB  sensitivity"
    print(f"{'':<30}{columns}")
    subprocess.run([sys.executable, "-c", "from transformers import Trainer"], check=True)  # warm
    row("the Trainer, a tiny GPT-2", 2, [TRAINER])
    for layers, ranks in ((10, 2), (10, 4), (96, 2)):
        trained = layers * WIDTH * (WIDTH + 3)
        row(f"{trained / 1e6:.0f}M weights, {ranks} ranks", ranks, ["layers.py", layers], trained)
    pretrained = "--model=HuggingFaceTB/SmolLM2-135M-Instruct"
    row(
        "LoRA on SmolLM2, in bf16",
        2,
        [TRAINER, pretrained, "--lora", "--batch=2", "--accumulate=1"],
    )


if __name__ == "__main__":
    main()
