"""DeepSpeed's ZeRO stages and its pipeline engine, on the model of `plain`."""

import argparse
import sys

import deepspeed
import torch.distributed as dist
from deepspeed.pipe import PipelineModule
from torch import nn

from programs import plain

sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # or it compiles C++ at start


def config_of(stage, precision, rows, **zero):
    """`precision` is fp32, bf16, or bf16acc, which accumulates gradients in fp32."""
    buckets = {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}  # not gigabytes
    gathering = {"stage3_param_persistence_threshold": 20, "stage3_prefetch_bucket_size": 1000}
    return {
        "train_micro_batch_size_per_gpu": rows,
        "gradient_clipping": plain.CLIP,
        "bf16": {"enabled": precision != "fp32"},
        "data_types": {"grad_accum_dtype": "fp32"} if precision == "bf16acc" else {},
        "zero_optimization": {"stage": stage} | buckets | gathering | zero,
    }


def train(stage, precision="fp32", bug="", folder="", accumulate=1, **zero):
    deepspeed.init_distributed("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    model = plain.build()
    if bug == "gradient":
        plain.double_gradient(model.get_parameter(plain.DOUBLED))
    optimizer = plain.adamw(model.parameters(), 0.1 * (bug == "decay"))
    config = config_of(stage, precision, 8 // world // accumulate, **zero)
    config["gradient_accumulation_steps"] = accumulate
    config["gradient_clipping"] *= 1 + 0.1 * (bug == "clipping")
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for batch in plain.batches():
        for tokens in batch.chunk(world)[0 if bug == "same rows" else rank].chunk(accumulate):
            engine.backward(plain.loss_of(engine, tokens) * (2 if bug == "loss" else 1))
            engine.step()
    if folder:
        engine.save_checkpoint(folder)


def train_pipeline(bug="", folder="", clip=plain.CLIP, dropout=0.0):
    """Each rank is a stage."""
    deepspeed.init_distributed("gloo")
    layers = plain.build()
    if bug == "gradient":
        plain.double_gradient(layers.get_parameter(plain.DOUBLED))
    if dropout:
        layers.insert(4, nn.Dropout(dropout))
    model = PipelineModule(list(layers), dist.get_world_size(), loss_fn=plain.cross_entropy)
    config = config_of(0, "fp32", 2) | {"gradient_accumulation_steps": 4, "gradient_clipping": clip}
    optimizer = plain.adamw(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for batch in plain.batches():
        engine.train_batch(iter([(rows[:, :-1], rows[:, 1:]) for rows in batch.chunk(4)]))
    if folder:
        engine.save_checkpoint(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stage", type=int, default=1)
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--pipeline", action="store_true")
    parser.add_argument("--local_rank")
    options = parser.parse_args()
    train_pipeline() if options.pipeline else train(options.stage, options.precision)
    dist.destroy_process_group()
