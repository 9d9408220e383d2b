"""Programs with faults of kinds that people have reported. Each takes whether to have its fault."""

import copy
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from loops import classify, is_parallel, mine, mlp, rank, shared_batch, train, world
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel


def average_gradients(model, *_):
    for weight in model.parameters():
        dist.all_reduce(weight.grad.div_(world()))


by_hand = partial(train, batch=shared_batch, wrap=lambda m: m, before_step=average_gradients)


def in_bf16(step):
    x, y = shared_batch(step)
    return x.bfloat16(), y


def stale_weights(fault):
    """ZeRO-1 by hand in bf16, whose steps are near one ulp. The fault broadcasts from rank 0."""

    def share(model, optimizer, step):
        for index, weight in enumerate(model.parameters()):
            dist.broadcast(weight.data, 0 if fault else index % world())
        model.zero_grad()

    def owned(weights):
        return optim.AdamW(list(weights)[rank() :: world()], 1e-4)

    by_hand(lambda: mlp().bfloat16(), batch=in_bf16, optimizer=owned, after_step=share)


def doubled_below_noise(fault):
    """A norm's bf16 gradient, which sums thousands of rows, is summed over the ranks too."""

    def batch(step):
        torch.manual_seed(step)
        return mine(torch.randn(8192, 12).bfloat16()), mine(torch.randint(5, (8192,)))

    def reduce(model, *_):
        average_gradients(model)
        model[1].weight.grad *= world() if fault else 1

    by_hand(lambda: mlp(nn.LayerNorm(24)).bfloat16(), batch=batch, before_step=reduce)


def local_running_mean(fault):
    class Centre(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("running_mean", torch.zeros(24))

        def forward(self, x):
            mean = differentiable.all_reduce(x.mean(0)) / world()
            self.running_mean.lerp_((x.mean(0) if fault else mean).detach(), 0.1)
            return torch.tanh(x - mean)

    by_hand(lambda: mlp(Centre()))


def average_of_gathered_copies(fault):
    from torch.distributed.fsdp import fully_shard

    model = mlp()
    average = copy.deepcopy(model).requires_grad_(False)
    if is_parallel():
        mesh = dist.init_device_mesh("cpu", (world(),))
        fully_shard(model, mesh=mesh)
        fully_shard(average, mesh=mesh, reshard_after_forward=True)

    @torch.no_grad()
    def update(*_):
        for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
            if fault and is_parallel():
                slow, fast = slow.full_tensor(), fast.full_tensor()
            slow.lerp_(fast, 0.1)
        average(shared_batch(0)[0])

    train(lambda: model, shared_batch, wrap=lambda m: m, after_step=update)


def schedule_stepped_per_rank(fault):
    model = mlp()
    optimizer = optim.AdamW(model.parameters(), 1e-4)
    schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, 5000)

    def advance(*_):
        for _ in range(world() if fault else 1):
            schedule.step()

    train(lambda: model, shared_batch, optimizer=lambda _: optimizer, after_step=advance)


def resumed_without_moments(fault):
    """torch's `get_state_dict` takes a step of its own, to create the state that is then loaded."""
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    model = mlp()
    optimizer = optim.AdamW(model.parameters())
    if not (fault and is_parallel()):
        get_optimizer_state_dict(model, optimizer)
        for state in optimizer.state.values():
            for slot, value in {"step": 10, "exp_avg": 0.01, "exp_avg_sq": 1e-4}.items():
                state[slot].fill_(value)
    train(lambda: model, shared_batch, optimizer=lambda _: optimizer)


def decay_after_flattening(fault):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = mlp()
    is_matrix = [weight.dim() > 1 for weight in model.parameters()]

    def groups(weights):
        weights = list(weights)
        decays = [weight.dim() > 1 for weight in weights] if fault else is_matrix
        pairs = zip(weights, decays, strict=True)
        return optim.AdamW([{"params": [w], "weight_decay": 0.2 * d} for w, d in pairs])

    wrap = partial(FullyShardedDataParallel, use_orig_params=True, device_id=torch.device("cpu"))
    train(lambda: model, shared_batch, optimizer=groups, wrap=wrap)


class _Attention(nn.Module):
    """Each rank has a slice of the sequence, and gathers the keys and values."""

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24, bias=False)

    def forward(self, x, mask):
        q, *others = self.qkv(x).chunk(3, -1)
        padding = 0, 0, rank() * x.shape[1], (world() - 1 - rank()) * x.shape[1]
        k, v = differentiable.all_reduce(F.pad(torch.stack(others), padding))
        return F.scaled_dot_product_attention(q, k, v, mask)


def packing_under_context_parallelism(fault):
    """The fault is a plain causal mask, under which packed documents see each other."""

    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.attention, self.head = (
                nn.Embedding(9, 8),
                _Attention(),
                nn.Linear(8, 9),
            )

        def forward(self, tokens, mask):
            mask = mine(causal) if fault and is_parallel() else mask
            return self.head(self.attention(self.embed(tokens), mask))

    causal = torch.ones(16, 16, dtype=torch.bool).tril()
    document = torch.repeat_interleave(torch.arange(3), torch.tensor([5, 7, 4]))
    packed = causal & (document[:, None] == document)

    def loss(model, tokens):
        logits = model(mine(tokens[:, :-1], 1), mine(packed))
        return F.cross_entropy(logits.flatten(0, 1), mine(tokens[:, 1:], 1).flatten())

    def batch(step):
        return torch.randint(9, (4, 17), generator=torch.Generator().manual_seed(step))

    train(Decoder, batch, loss)


def loss_scales_apart(fault):
    model = DistributedDataParallel(mlp())
    optimizer = optim.Adam(model.parameters())
    scaler = torch.GradScaler("cpu", 1024.0 * (1 + rank() * fault))
    for step in range(3):
        scaler.scale(classify(model, shared_batch(step))).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
