import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining import PipelineStage
from torch_releases import Schedule

from zoo.model import (
    VOCABULARY,
    adamw,
    batches,
    build,
    clip_by_squares,
    my_share,
    squares_of,
    summed_loss,
)


class Conjugates(torch.autograd.Function):
    """One collective in forward, and another in backward."""

    @staticmethod
    def forward(ctx, x, in_forward, in_backward):
        ctx.in_backward = in_backward
        return in_forward(x)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.in_backward(gradient), None, None


def keep(x):
    return x.clone()


def reduce(x):
    dist.all_reduce(x := x.contiguous().clone())
    return x


def gather(dim, order=1):
    def collective(x):
        parts = [x.new_empty(x.shape) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, x.contiguous())
        return torch.cat(parts[::order], dim)

    return collective


def cut(dim, blocks=1):
    def part(x):
        shares = [
            b.chunk(dist.get_world_size(), dim)[dist.get_rank()] for b in x.chunk(blocks, dim)
        ]
        return torch.cat(shares, dim)

    return part


def reduce_and_cut(dim):
    return lambda x: cut(dim)(reduce(x))


class Column(nn.Module):
    def __init__(self, linear, blocks, enter):
        super().__init__()
        self.weight = nn.Parameter(cut(0, blocks)(linear.weight.data))
        self.bias = nn.Parameter(cut(0, blocks)(linear.bias.data))
        self.enter = enter

    def forward(self, x):
        return F.linear(Conjugates.apply(x, *self.enter), self.weight, self.bias)


class Row(nn.Module):
    def __init__(self, linear, leave, bias_count):
        super().__init__()
        self.weight, self.bias = nn.Parameter(cut(1)(linear.weight.data)), linear.bias
        self.leave, self.bias_count = leave, bias_count

    def forward(self, x):
        return Conjugates.apply(F.linear(x, self.weight), *self.leave) + self.bias * self.bias_count


class PaddedEmbedding(nn.Module):
    def __init__(self, embedding, leave):
        super().__init__()
        padded = F.pad(embedding.weight.data, (0, 0, 0, -VOCABULARY % 8))
        self.weight, self.leave = nn.Parameter(cut(0)(padded)), leave

    def forward(self, tokens):
        rows = tokens - dist.get_rank() * len(self.weight)
        is_mine = (rows >= 0) & (rows < len(self.weight))
        found = F.embedding(rows * is_mine, self.weight) * is_mine.unsqueeze(-1)
        return Conjugates.apply(found, *self.leave)


class PaddedHead(nn.Module):
    def __init__(self, weight, enter, bug):
        super().__init__()
        self.weight, self.enter, self.bug = weight, enter, bug

    def forward(self, x):
        logits = F.linear(Conjugates.apply(x, *self.enter), self.weight)
        logits = Conjugates.apply(logits, gather(-1), cut(-1))
        return (
            logits if self.bug == "lets the padding into the softmax" else logits[..., :VOCABULARY]
        )


class GatheredColumn(Column):
    """Returns all the columns, for a layer after it that is not split."""

    def __init__(self, linear, order, enter):
        super().__init__(linear, 1, enter)
        self.order = order

    def forward(self, x):
        return Conjugates.apply(super().forward(x), gather(-1, self.order), cut(-1))


def tensor(setup, sequence=False):
    """Megatron's layers, with a padded vocabulary."""
    bug, world = setup.bug, dist.get_world_size()
    enter = (gather(1), reduce_and_cut(1)) if sequence else (keep, reduce)
    leave = (reduce_and_cut(1), gather(1)) if sequence else (reduce, keep)
    model = build(setup)
    first, last = model.layers
    for layer in model.layers:
        attention, mlp = layer.attention, layer.mlp
        wrong = bug if layer is last else None
        attention.qkv = Column(attention.qkv, 3, enter)
        attention.out = Row(
            attention.out, leave, world if wrong == "adds a bias on every rank" else 1
        )
        if layer is first and not sequence:
            order = -1 if bug == "gathers columns in the wrong order" else 1
            mlp.gate_up = GatheredColumn(mlp.gate_up, order, enter)
            continue
        blocks = 1 if wrong == "splits gate and up as one block" else 2
        mlp.gate_up = Column(
            mlp.gate_up, blocks, (keep, keep) if wrong == "skips backward's all-reduce" else enter
        )
        faulty = {"skips forward's all-reduce": (keep, keep), "reduces both ways": (reduce, reduce)}
        mlp.down = Row(mlp.down, faulty.get(wrong, leave), 1)
    model.embedding = PaddedEmbedding(model.embedding, leave)
    model.head = PaddedHead(model.embedding.weight, enter, bug)
    if bug == "initialises the shards alike":
        dist.broadcast(last.attention.qkv.weight.data, 0)
    if bug == "loads a fused bias without merging it":
        bias = first.mlp.down.bias
        bias.data = bias.data.unflatten(0, (2, 2, -1)).transpose(0, 1).flatten()

    split = {model.embedding.weight}
    for module in model.modules():
        split |= set(module.parameters()) if isinstance(module, Column) else set()
        split |= {module.weight} if isinstance(module, Row) else set()
    replicated = [parameter for parameter in model.parameters() if parameter not in split]
    optimizer = adamw(model.parameters())
    for tokens, labels, count in batches(setup):
        (summed_loss(model(tokens), labels) / count).backward()
        for parameter in replicated if sequence else []:
            if not (bug == "leaves a norm's gradient unsummed" and parameter is last.norm1.weight):
                dist.all_reduce(parameter.grad)
        copies = 1 if bug == "counts replicas in the norm" else world
        squares = squares_of(p for p in model.parameters() if p in split)
        clip_by_squares(model.parameters(), squares + squares_of(replicated) / copies, setup.clip)
        optimizer.step()
        optimizer.zero_grad()


def sequence(setup):
    tensor(setup, sequence=True)


def pipeline(setup):
    """Two stages, whose layers are numbered anew, with the embedding tied across them."""
    bug, rank, model = setup.bug, dist.get_rank(), build(setup)
    parts = [(model.embedding, model.layers[0]), (model.layers[1], model.norm, model.head)]
    stage, tied = nn.Sequential(*parts[rank]), model.head.weight
    optimizer = adamw(stage.parameters())
    counts = []
    divides_twice = bug == "divides by the microbatches twice"
    can_scale = torch.__version__ >= "2.7"
    schedule = Schedule(
        PipelineStage(stage, rank, 2, torch.device("cpu")),
        n_microbatches=4,
        loss_fn=lambda logits, labels: summed_loss(logits, labels) / counts[-1],
        **({"scale_grads": divides_twice} if can_scale else {}),
    )
    for tokens, labels, count in batches(setup):
        counts.append(count)
        schedule.step(tokens.contiguous()) if rank == 0 else schedule.step(target=labels)
        if divides_twice and not can_scale:
            for parameter in stage.parameters():
                parameter.grad /= 4
        if bug != "lets the tied copies drift":
            dist.all_reduce(tied.grad)
        if bug == "clips each stage by its own norm":
            nn.utils.clip_grad_norm_(stage.parameters(), setup.clip)
        else:
            counted = [p for p in stage.parameters() if rank == 0 or p is not tied]
            clip_by_squares(stage.parameters(), squares_of(counted), setup.clip)
        optimizer.step()
        optimizer.zero_grad()


class SplitMixture(nn.Module):
    def __init__(self, mixture):
        super().__init__()
        share = len(mixture.experts) // dist.get_world_size()
        self.router = mixture.router
        self.experts = nn.ModuleList(list(mixture.experts)[dist.get_rank() * share :][:share])

    def forward(self, x):
        everyones = Conjugates.apply(x, gather(0), reduce_and_cut(0))
        outputs = torch.stack([expert(everyones) for expert in self.experts], -1)
        outputs = cut(0)(Conjugates.apply(outputs, gather(-1), reduce_and_cut(-1)))
        return (outputs * self.router(x).softmax(-1).unsqueeze(-2)).sum(-1)


def experts(setup):
    bug, world, model = setup.bug, dist.get_world_size(), build(setup)
    for layer in model.layers:
        layer.mlp = SplitMixture(layer.mlp)
    own = [p for name, p in model.named_parameters() if ".experts." in name]
    dense = [p for name, p in model.named_parameters() if ".experts." not in name]
    optimizer = adamw(dense if bug == "never updates the experts" else dense + own)
    for tokens, labels, count in batches(setup):
        (summed_loss(model(my_share(tokens)), my_share(labels)) * world / count).backward()
        for parameter in dense:
            dist.all_reduce(parameter.grad.div_(world))
        for parameter in own if bug != "doubles the experts' gradients" else []:
            parameter.grad.div_(world)
        squares = squares_of(dense) / world
        if bug != "leaves the experts out of the norm":
            squares += squares_of(own)
        clip_by_squares(dense + own, squares, setup.clip)
        optimizer.step()
        model.zero_grad()
