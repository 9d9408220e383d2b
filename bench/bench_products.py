"""Our matrix product beside the libraries', on one core, on the shapes of a rank under dp=2."""

import os
import statistics
import subprocess

os.environ["OMP_NUM_THREADS"] = "1"  # before any of the libraries starts

import torch
from baselines.torch_train import MODELS
from library_products import Product, by_torch, fp32_libraries, rates

Shape = tuple[int, int, int, str]


def shapes_of(model: str) -> list[Shape]:
    """Each linear layer's forward product, and its two backward ones."""
    c = MODELS[model]
    tokens, width = c["batch"] // 2 * c["seq"], c["width"]
    layers = [(width, out) for out in (3 * width, width, 4 * width, c["vocab"])]
    return [
        shape
        for ins, outs in [*layers, (4 * width, width)]
        for shape in (
            (tokens, ins, outs, "nn"),
            (tokens, outs, ins, "nt"),
            (ins, tokens, outs, "tn"),
        )
    ]


def ours(shapes: list[Shape], dtype: str, leaves: int) -> list[float]:
    words = [",".join(map(str, shape)) for shape in shapes]
    output = subprocess.check_output(["bench_product", dtype, str(leaves), *words])
    return [float(line) for line in output.split()]


def theirs(shapes: list[Shape], product: Product, dtype: torch.dtype) -> list[float]:
    def factor(height: int, width: int, order: str) -> torch.Tensor:
        x = torch.randn(height, width, dtype=dtype)
        return x.T.contiguous().T if order == "t" else x

    return [
        max(rates(product, factor(m, k, way[0]), factor(k, n, way[1]))) for m, k, n, way in shapes
    ]


def main() -> None:
    print(f"GFLOP/s with {torch.backends.cpu.get_cpu_capability()}: all 15 shapes (the range)")
    for model in ("small", "medium"):
        shapes = shapes_of(model)
        speeds = {"ours": ours(shapes, "fp32", 1), "ours, 8 leaves": ours(shapes, "fp32", 8)}
        for name, product in fp32_libraries().items():
            speeds[name] = theirs(shapes, product, torch.float32)
        speeds["ours, bf16"] = ours(shapes, "bf16", 1)
        speeds["torch.mm, bf16"] = theirs(shapes, by_torch, torch.bfloat16)
        work = [m * k * n for m, k, n, _ in shapes]
        for name, each in speeds.items():
            overall = statistics.harmonic_mean(each, work)
            print(f"{model:8}{name:18}{overall:5.0f} ({min(each):.0f}-{max(each):.0f})")


if __name__ == "__main__":
    main()
