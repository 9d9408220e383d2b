import contextlib
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from zoo.model import IGNORED, adamw, batches, build, my_share, summed_loss


def ddp(setup, microbatches=1):
    bug, world = setup.bug, dist.get_world_size()
    model = DistributedDataParallel(build(setup))
    forward = model.module if bug == "calls the module inside DDP" else model
    trained = list(model.parameters())
    if bug == "leaves a layer out of the optimizer":
        trained = trained[:-2]
    optimizer = adamw(trained, lr=1e-3 * (world if bug == "scales the rate" else 1))
    for step, (tokens, labels, count) in enumerate(batches(setup), 1):
        if bug == "gives every rank the first slice":
            tokens, labels = (t.chunk(world)[0].repeat(world, 1) for t in (tokens, labels))
        parts = zip(*(my_share(t).chunk(microbatches) for t in (tokens, labels)), strict=True)
        for number, (x, y) in enumerate(parts, 1):
            syncs = number == microbatches and bug != "never leaves no_sync"
            with contextlib.nullcontext() if syncs else model.no_sync():
                loss = summed_loss(forward(x), y)
                if bug == "takes a mean of means":
                    loss = loss / (y != IGNORED).sum() / microbatches
                else:
                    loss = loss * world / count
                (loss * (microbatches if bug == "sums the microbatches" else 1)).backward()
        if bug != "clips on one rank" or dist.get_rank() == 0:
            nn.utils.clip_grad_norm_(model.parameters(), setup.clip)
        if bug == "resumes without the optimizer's state" and step == 2:
            optimizer.state.clear()
        optimizer.step()
        if bug != "never zeroes the gradients":
            model.zero_grad()


def accumulation(setup):
    ddp(setup, microbatches=2)


def by_hand(setup):
    """Reduces its own gradients, and deals out the batch as a DistributedSampler does."""
    bug, rank, world = setup.bug, dist.get_rank(), dist.get_world_size()
    model = build(replace(setup, seed=setup.seed + rank * (bug == "seeds each rank differently")))
    if bug == "freezes a layer":
        model.norm.requires_grad_(False)
    if bug == "loads a square weight transposed":
        square = model.layers[0].attention.out.weight
        square.data = square.data.T.contiguous()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = adamw(trained)
    for tokens, labels, count in batches(setup):
        loss = summed_loss(model(tokens[rank::world]), labels[rank::world])
        (loss * world / count).backward()
        for parameter in trained:
            gradient = parameter.grad
            if bug == "reduces in bf16":
                gradient = gradient.bfloat16()
            if bug == "overflows fp16":
                gradient = (gradient * 2**24).half() / 2**12 / 2**12
            stale = gradient.clone()
            dist.all_reduce(gradient)
            if bug == "reads a bucket before its reduction ends" and parameter is trained[3]:
                gradient[len(gradient) // 2 :] = stale[len(gradient) // 2 :]
            parameter.grad.copy_(gradient).div_(1 if bug == "sums over the ranks" else world)
        nn.utils.clip_grad_norm_(trained, setup.clip)
        optimizer.step()
        optimizer.zero_grad()


def _layers(model):
    return getattr(model, "model", model).layers


def _train_on_mesh(setup, model, data_group):
    world = dist.get_world_size(data_group) if data_group else 1
    optimizer = adamw(model.parameters())
    for tokens, labels, count in batches(setup):
        if data_group:
            tokens, labels = my_share(tokens, data_group), my_share(labels, data_group)
        (summed_loss(model(tokens), labels) * world / count).backward()
        # torch cannot take one norm of gradients that lie on different meshes, or on none.
        wholes = [getattr(p.grad, "full_tensor", p.grad.detach)() for p in model.parameters()]
        norm = nn.utils.get_total_norm(wholes)
        for parameter in model.parameters():
            parameter.grad.mul_((setup.clip / (norm + 1e-6)).clamp(max=1))
        optimizer.step()
        optimizer.zero_grad()


def _shard(model, mesh, **options):
    for module in (*_layers(model), model):
        fully_shard(module, mesh=mesh, **options)


def fsdp(setup):
    model, world = build(setup), dist.get_world_size()
    narrow = torch.bfloat16 if setup.bug == "reduces in bf16" else None
    _shard(model, init_device_mesh("cpu", (world,)), mp_policy=MixedPrecisionPolicy(None, narrow))
    optimizer = adamw(model.parameters())
    for tokens, labels, count in batches(setup):
        loss = summed_loss(model(my_share(tokens)), my_share(labels)) / count
        (loss * (1 if setup.bug == "divides by the ranks twice" else world)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), setup.clip)
        optimizer.step()
        optimizer.zero_grad()


def _split_llama(model, mesh):
    columns = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]
    plan = {name: ColwiseParallel() for name in [*columns, "mlp.gate_proj", "mlp.up_proj"]}
    plan |= {name: RowwiseParallel() for name in ["self_attn.o_proj", "mlp.down_proj"]}
    for layer in _layers(model):
        parallelize_module(layer, mesh, plan)


def dtensor(setup):
    model = build(setup)
    _split_llama(model, init_device_mesh("cpu", (dist.get_world_size(),)))
    _train_on_mesh(setup, model, None)


def mesh_2d(setup):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = build(setup)
    _split_llama(model, mesh["tp"])
    _shard(model, mesh["dp"])
    _train_on_mesh(setup, model, mesh.get_group("dp"))
