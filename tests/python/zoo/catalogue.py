"""Every program and bug of the zoo, and a way to get each one's report."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
import torch._dynamo

from rankwise._verify import RecordedRun, compare
from zoo import data_parallel, model_parallel
from zoo.model import Setup, build, serial


@dataclass(frozen=True)
class Program:
    train: Callable[[Setup], None]
    ranks: int
    architecture: str = "gpt"


PROGRAMS = {
    "ddp": Program(data_parallel.ddp, 2),
    "no_sync": Program(data_parallel.accumulation, 2),
    "by_hand": Program(data_parallel.by_hand, 4),
    "fsdp": Program(data_parallel.fsdp, 2),
    "tensor": Program(model_parallel.tensor, 2),
    "sequence": Program(model_parallel.sequence, 2),
    "pipeline": Program(model_parallel.pipeline, 2),
    "experts": Program(model_parallel.experts, 2, "mixture"),
    "llama_ddp": Program(data_parallel.ddp, 2, "llama"),
    "llama_dtensor": Program(data_parallel.dtensor, 2, "llama"),
    "llama_mesh_2d": Program(data_parallel.mesh_2d, 4, "llama"),
}


@dataclass(frozen=True)
class Bug:
    """A bug, and the root finding that it should get."""

    program: str
    name: str
    kind: str
    cause: str
    tensor: str | None = None
    factor: float | None = None
    step: int = 1

    def is_named_by(self, finding):
        return (
            (finding.step, finding.kind, finding.cause) == (self.step, self.kind, self.cause)
            and self.tensor in (None, finding.name)
            and self.factor in (None, finding.factor)
        )


# fmt: off
BUGS = [
    # A missing reduction.
    Bug("ddp", "calls the module inside DDP", "gradient", "unreduced"),
    Bug("no_sync", "never leaves no_sync", "gradient", "unreduced"),
    Bug("sequence", "leaves a norm's gradient unsummed", "gradient", "unreduced",
        "layers.1.norm1.weight"),
    Bug("tensor", "skips backward's all-reduce", "gradient", "unreduced"),
    Bug("tensor", "skips forward's all-reduce", "activation", "unreduced", "layers.1.mlp.down"),
    # A constant factor.
    Bug("by_hand", "sums over the ranks", "gradient", "scaled", factor=4),
    Bug("no_sync", "sums the microbatches", "gradient", "scaled", factor=2),
    Bug("fsdp", "divides by the ranks twice", "gradient", "scaled", factor=1 / 2),
    Bug("pipeline", "divides by the microbatches twice", "gradient", "scaled", factor=1 / 4),
    Bug("experts", "doubles the experts' gradients", "gradient", "scaled", factor=2),
    Bug("tensor", "reduces both ways", "gradient", "scaled", "layers.1.mlp.down.weight", 2),
    Bug("ddp", "scales the rate", "update", "scaled", factor=2),
    Bug("tensor", "adds a bias on every rank", "activation", "unknown", "layers.1.attention.out"),
    # Token weighting, and other data.
    Bug("ddp", "takes a mean of means", "loss", "unknown"),
    Bug("no_sync", "takes a mean of means", "loss", "unknown"),
    Bug("ddp", "gives every rank the first slice", "input", "missing"),
    Bug("ddp", "never zeroes the gradients", "gradient", "unknown", step=2),
    # The norm and clipping.
    Bug("ddp", "clips on one rank", "gradient", "replicas_differ"),
    Bug("tensor", "counts replicas in the norm", "grad_norm", "unknown"),
    Bug("pipeline", "clips each stage by its own norm", "grad_norm", "replicas_differ"),
    Bug("experts", "leaves the experts out of the norm", "grad_norm", "unknown"),
    # Tied or frozen weights.
    Bug("pipeline", "lets the tied copies drift", "gradient", "unreduced", "embedding.weight"),
    Bug("experts", "never updates the experts", "update", "not_updated"),
    Bug("ddp", "leaves a layer out of the optimizer", "update", "not_updated", "norm.weight"),
    Bug("by_hand", "freezes a layer", "gradient", "missing"),
    # A fused or padded layout.
    Bug("tensor", "splits gate and up as one block", "activation", "unknown", "layers.1.mlp.down"),
    Bug("tensor", "gathers columns in the wrong order", "activation", "permuted",
        "layers.0.mlp.gate_up"),
    Bug("tensor", "lets the padding into the softmax", "loss", "unknown"),
    # Random state.
    Bug("tensor", "initialises the shards alike", "weight", "missing", step=0),
    Bug("by_hand", "seeds each rank differently", "weight", "replicas_differ", step=0),
    # Precision and overlap.
    Bug("by_hand", "reduces in bf16", "gradient", "precision"),
    Bug("fsdp", "reduces in bf16", "gradient", "precision"),
    Bug("by_hand", "overflows fp16", "gradient", "nonfinite"),
    Bug("by_hand", "reads a bucket before its reduction ends", "gradient", "replicas_differ"),
    # Checkpoints.
    Bug("tensor", "loads a fused bias without merging it", "weight", "permuted", step=0),
    Bug("by_hand", "loads a square weight transposed", "weight", "transposed", step=0),
    Bug("ddp", "resumes without the optimizer's state", "update", "unknown", step=2),
]
# fmt: on


class Zoo:
    """Records each reference only once."""

    def __init__(self, folder: Path):
        self.folder = folder

    def report(self, name, bug=None, seed=0, dtype=torch.float32, calibrate=True):
        program = PROGRAMS[name]
        setup = Setup(seed, dtype, architecture=program.architecture)
        references = self.folder / f"{program.architecture}-{seed}-{dtype}"
        if not references.exists():
            build(setup)  # so that the ranks inherit what it imports
            RecordedRun(partial(serial, setup), references / "serial").on(1)
            RecordedRun(partial(serial, setup), references / "exact", float64=True).on(1)
        parallel = self.folder / "parallel"
        RecordedRun(partial(program.train, replace(setup, bug=bug)), parallel).on(program.ranks)
        return compare(references / "serial", parallel, references / "exact" if calibrate else None)
