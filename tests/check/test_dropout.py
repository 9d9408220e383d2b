"""Dropout stays on: the reference takes the run's masks, under each kind of parallelism."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as collectives
import torch.nn.functional as F
from loops import assert_equal, is_parallel, mine, mlp, rank, root_of, train, world
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch_releases import FSDP2_ON_CPU

import rankwise

WIDTH, HEAD, VOCABULARY, LENGTH = 16, 4, 11, 6


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(context, part):
        parts = [torch.empty(part.shape, dtype=part.dtype) for _ in range(world())]
        dist.all_gather(parts, part.contiguous())
        return torch.cat(parts, 2)

    @staticmethod
    def backward(context, gradient):
        dist.all_reduce(gradient := gradient.clone(memory_format=torch.contiguous_format))
        return mine(gradient, 2)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.gathers_keys = False

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        if self.gathers_keys:
            k, v = Gather.apply(k), Gather.apply(v)
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=0.2)
        return self.o(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention, self.drop = nn.LayerNorm(WIDTH), Attention(), nn.Dropout(0.2)

    def forward(self, x):
        return x + self.drop(self.attention(self.norm(x)))


def transformer():
    return nn.Sequential(
        nn.Embedding(VOCABULARY, WIDTH), Block(), Block(), nn.Linear(WIDTH, VOCABULARY)
    )


def tokens(seed):
    text = torch.randint(VOCABULARY, (4, LENGTH + 1), generator=torch.Generator().manual_seed(seed))
    return text[:, :-1], text[:, 1:]


def own_tokens(step):
    return tokens(10 * step + rank())


def tokens_of_the_job(step):
    return tokens(10 * step + world())


def predict(model, batch, fault=1):
    return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten()) * fault


def data_parallel(loss):
    train(transformer, own_tokens, loss)


def fully_sharded(loss):
    mesh = dist.init_device_mesh("cpu", (world(),))
    train(transformer, own_tokens, loss, wrap=partial(fully_shard, mesh=mesh))


def sequence_parallel(loss):
    def split(model):
        plan = {"0": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1))}
        plan["3"] = ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate())
        for block in "12":
            plan[f"{block}.norm"] = SequenceParallel(use_local_output=True)
            plan[f"{block}.attention.o"] = RowwiseParallel(output_layouts=Shard(1))
            for name in "qkv":
                plan[f"{block}.attention.{name}"] = ColwiseParallel(input_layouts=Shard(1))
        return parallelize_module(model, dist.init_device_mesh("cpu", (world(),)), plan)

    def build():
        model = transformer()
        model[0], model[3] = nn.Embedding(12, WIDTH), nn.Linear(WIDTH, 12)
        return model

    train(build, tokens_of_the_job, loss, partial(torch.optim.AdamW, foreach=False), split)


def context_parallel(loss):
    def split(model):
        for block in model[1:3]:
            block.attention.gathers_keys = True
        return DistributedDataParallel(model)

    def batch(step):
        return [mine(tensor, 1) for tensor in tokens_of_the_job(step)]

    train(transformer, batch, loss, wrap=split)


def pipeline(loss):
    if not is_parallel():
        return train(transformer, tokens_of_the_job, loss)
    layers = transformer()[2 * rank() : 2 * rank() + 2]
    schedule = ScheduleGPipe(
        PipelineStage(layers, rank(), 2, torch.device("cpu")),
        2,
        lambda logits, labels: loss(lambda _: logits, (None, labels)),
    )
    optimizer = torch.optim.AdamW(layers.parameters())
    torch.manual_seed(rank())
    for step in range(3):
        x, y = tokens_of_the_job(step)
        schedule.step(x) if rank() == 0 else schedule.step(target=y)
        optimizer.step()
        optimizer.zero_grad()


class Experts(nn.Module):
    """Even tokens go to one expert and odd ones to the other, each on a rank of its own."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 12)
        self.experts = nn.ModuleList(mlp(nn.Dropout(0.3)) for _ in range(2))
        self.head = nn.Linear(5, VOCABULARY)
        if is_parallel():
            del self.experts[1 - rank()]

    def forward(self, ids):
        x = self.embedding(ids).flatten(0, 1)
        parts = [x[0::2].contiguous(), x[1::2].contiguous()]
        if is_parallel():
            parts = exchange(self.experts[0](torch.cat(exchange(parts))).chunk(2))
        else:
            parts = [expert(part) for expert, part in zip(self.experts, parts, strict=True)]
        return self.head(torch.stack(parts, 1).view(*ids.shape, -1))


def exchange(parts):
    sent = torch.cat(parts)
    return collectives.all_to_all_single(torch.empty_like(sent), sent).chunk(2)


def expert_parallel(loss):
    def reduce(model, optimizer, step):
        for name, weight in model.named_parameters():
            if not name.startswith("experts"):
                dist.all_reduce(weight.grad)
            weight.grad /= world()

    train(Experts, own_tokens, loss, wrap=lambda model: model, before_step=reduce)


PROGRAMS = [data_parallel, sequence_parallel, context_parallel, expert_parallel]
PROGRAMS.append(pytest.param(fully_sharded, marks=FSDP2_ON_CPU))
if torch.__version__ >= "2.7":  # before that, a schedule does not average its microbatches
    PROGRAMS.append(pipeline)


@pytest.mark.parametrize("program", PROGRAMS)
def test_masks_are_followed_and_hide_no_fault(program):
    report = rankwise.verify(partial(program, predict), 2)
    assert_equal(report)
    assert "dropout masks" in report.notes[-1]
    faulty = rankwise.verify(lambda: program(partial(predict, fault=1 + 0.01 * is_parallel())), 2)
    assert root_of(faulty).factor == pytest.approx(1.01)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_must_draw_the_masks_of_forward(reentrant):
    def recomputing(preserve):
        def loss(model, batch):
            x = batch[0].requires_grad_()
            options = {"use_reentrant": reentrant, "preserve_rng_state": preserve}
            return F.cross_entropy(model(x, partial(checkpoint, **options)), batch[1])

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.body = mlp(nn.Dropout(0.5))

            def forward(self, x, run):
                return run(self.body, x)

        train(Net, loss=loss)

    assert_equal(rankwise.verify(partial(recomputing, True), 2))
    finding = root_of(rankwise.verify(partial(recomputing, False), 2))
    assert (finding.name, finding.mistake) == ("body.1", "recomputation")


def test_noise_that_is_drawn_outside_the_models_is_followed():
    def loss(model, batch):
        logits = F.dropout(model(batch[0] + torch.randn_like(batch[0])), 0.3)
        return F.cross_entropy(logits + torch.randn_like(logits), batch[1])

    assert_equal(rankwise.verify(partial(train, loss=loss), 2))


@pytest.mark.slow
@pytest.mark.parametrize("whole_step", [False, True])
def test_a_compiled_run_is_compiled_and_followed(whole_step, tmp_path):
    def backend(graph, inputs):
        (tmp_path / "compiled").touch()
        return graph

    def program():
        compile_ = partial(torch.compile, backend=backend)
        if whole_step:
            train(transformer, own_tokens, compile_(predict))
        else:
            train(lambda: compile_(transformer()), own_tokens, predict)

    assert_equal(rankwise.verify(program, 2))
    assert (tmp_path / "compiled").exists()
