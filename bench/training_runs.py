"""Trains the baseline's models with `rankwise train` and with PyTorch."""

import json
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from baselines.torch_train import MODELS, WARMUP
from step_runs import gpt2_config

BASELINE = Path(__file__).parent / "baselines" / "torch_train.py"


@dataclass
class Speed:
    tokens_per_s: float
    peak_mb: float


def prepare(folder: Path, model: str) -> list[str]:
    """Writes the baseline's model and kind of data, and returns the flags that name them."""
    c = MODELS[model]
    (folder / model).mkdir()
    (folder / model / "config.json").write_text(json.dumps(gpt2_config(c)))
    np.save(folder / f"{model}.npy", np.random.default_rng(0).integers(c["vocab"], size=100_000))
    files = ["--model", str(folder / model), "--data", str(folder / f"{model}.npy")]
    return [*files, "--seq-len", str(c["seq"]), "--batch", str(c["batch"]), "--clip", "0", "--json"]


def ours(job: list[str], steps: int, flags: str) -> Speed:
    with tempfile.TemporaryDirectory() as out:
        command = [
            "rankwise",
            "train",
            *job,
            *flags.split(),
            f"--steps={WARMUP + steps}",
            f"--out={out}",
        ]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
            assert child.stdout is not None
            speeds, peak_kb = [], 0
            for line in child.stdout:
                speeds.append(json.loads(line)["tokens_per_s"])
                # Not from rusage, where a child starts with the high-water mark of this process.
                status = Path(f"/proc/{child.pid}/status").read_text().partition("VmHWM:")[2]
                peak_kb = max(peak_kb, int(status.split()[0]) if status else 0)
            _, messages = child.communicate()
    if child.returncode:
        sys.exit(messages.decode())
    return Speed(statistics.median(speeds[WARMUP:]), peak_kb / 1024)


def theirs(model: str, mode: str, *flags: str) -> Speed:
    command = [sys.executable, str(BASELINE), "--model", model, "--mode", mode, *flags]
    output = subprocess.check_output(command)
    result = json.loads(output.splitlines()[-1])
    return Speed(result["tokens_per_s"], result["peak_rss_mb"])


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):6.2f} ({min(values):.2f}-{max(values):.2f})"
