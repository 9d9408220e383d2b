"""One rank's training beside PyTorch's, on the GPU; without one, a small model on the CPU."""

import statistics
import tempfile
from pathlib import Path

import torch
from baselines.torch_train import MODELS
from step_runs import ROUNDS
from training_runs import ours, prepare, spread, theirs

PEER_FLAGS = {"fp32": [], "bf16": ["--bf16"]}


def main() -> None:
    device, model = ("cuda", "large") if torch.cuda.is_available() else ("cpu", "small")
    name = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    print(f"the {model} model on {name}, torch {torch.__version__}; {ROUNDS} rounds")
    print(f"{'':6}{'times PyTorch':>18}{'tokens/s':>10}")
    with tempfile.TemporaryDirectory() as folder:
        job = [*prepare(Path(folder), model), f"--device={device}"]
        for dtype, flags in PEER_FLAGS.items():
            speeds, ratios = [], []
            for _ in range(ROUNDS):
                speeds.append(ours(job, MODELS[model]["steps"], f"--dtype {dtype}").tokens_per_s)
                peer = theirs(model, "single", f"--device={device}", *flags)
                ratios.append(speeds[-1] / peer.tokens_per_s)
            print(f"{dtype:6}{spread(ratios)}{statistics.median(speeds):10.0f}", flush=True)


if __name__ == "__main__":
    main()
