"""`rankwise diff` on recordings of the many ways in which people write a training loop."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from free_runs import diff_runs
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from zoo.model import my_share
from zoo.model_parallel import Conjugates, cut, keep, reduce

import rankwise


def regressor(middle=None):
    return nn.Sequential(nn.Linear(12, 24), middle or nn.Tanh(), nn.Linear(24, 1))


def average_gradients(model):
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad.div_(dist.get_world_size()))


def backward(forward, shape=(12,)):
    x, y = torch.randn(16, *shape), torch.randn(16, 1)
    loss = F.mse_loss(forward(my_share(x)), my_share(y))
    loss.backward()
    return loss


def train(build=regressor, optimizer=optim.AdamW, forward=None, after=None, shape=(12,)):
    model = build()
    optimizer = optimizer(model.parameters())
    for _ in range(3):
        backward(partial(forward, model) if forward else model, shape)
        average_gradients(model)
        optimizer.step()
        optimizer.zero_grad()
        if after:
            after(model)


@pytest.mark.parametrize(
    "optimizer",
    [
        partial(optim.SGD, lr=0.1),
        partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
        partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.3, maximize=True, foreach=True),
        partial(optim.Adam, weight_decay=0.1, amsgrad=True, betas=(0.8, 0.5)),
        partial(optim.AdamW, lr=torch.tensor(0.01), fused=True),
    ],
)
def test_updates_are_replayed_as_torch_takes_them(optimizer):
    report = diff_runs(partial(train, optimizer=optimizer), 2)
    assert report, report
    assert report.notes == []


def test_another_optimizer_is_named_and_still_held_to_its_rate():
    honest = partial(train, optimizer=optim.RMSprop)
    report = diff_runs(honest, 2)
    assert report, report
    assert "RMSprop were not checked" in report.notes[0]
    hasty = partial(train, optimizer=partial(optim.RMSprop, lr=0.02))
    assert diff_runs(hasty, 2, reference=honest).findings[0].factor == 2


def with_closure():
    model = DistributedDataParallel(regressor())
    optimizer = optim.Adam(model.parameters())
    for _ in range(3):
        optimizer.step(lambda: (optimizer.zero_grad(), backward(model))[1])


def without_optimizer():
    backward(DistributedDataParallel(regressor()))


def zero_redundancy(parameters):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(parameters, optim.AdamW)


def stepped_by_owners():
    model, world = regressor(), dist.get_world_size()
    optimizer = optim.AdamW(list(model.parameters())[dist.get_rank() :: world])
    for _ in range(3):
        backward(model)
        for index, parameter in enumerate(model.parameters()):
            dist.reduce(parameter.grad.div_(world), index % world)
        optimizer.step()
        for index, parameter in enumerate(model.parameters()):
            dist.broadcast(parameter.data, index % world)
        model.zero_grad()


def two_models():
    body, head = nn.Linear(12, 12), regressor()
    optimizers = [optim.SGD(body.parameters(), 0.1), optim.Adam(head.parameters())]
    for _ in range(3):
        backward(lambda x: head(body(x)))
        for model, optimizer in zip((body, head), optimizers, strict=True):
            average_gradients(model)
            optimizer.step()
            optimizer.zero_grad()


def convolutions():
    return nn.Sequential(
        nn.Conv2d(2, 6, 3), nn.GroupNorm(6, 6), nn.GELU(), nn.Flatten(), nn.Linear(96, 1)
    )


def in_autocast(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        return model(x).to(x.dtype)


def evaluate_on_one_rank(model):
    if dist.get_rank() == 0:
        with torch.no_grad():
            model(torch.ones(3, 12))


HONEST = {
    "closure": with_closure,
    "no optimizer": without_optimizer,
    "ZeroRedundancyOptimizer": partial(train, optimizer=zero_redundancy),
    "each weight stepped by one rank": stepped_by_owners,
    "two models": two_models,
    "convolutions": partial(train, convolutions, shape=(2, 6, 6)),
    "autocast": partial(train, forward=in_autocast),
    "forward called by name": partial(train, forward=lambda model, x: model.forward(x)),
    "recomputation": partial(train, forward=partial(checkpoint, use_reentrant=False)),
    "compiled": partial(train, lambda: torch.compile(regressor(), backend="eager")),
    "clamped weights": partial(train, after=lambda model: model[0].weight.data.clamp_(-0.2, 0.2)),
    "evaluation": partial(train, after=evaluate_on_one_rank),
}


@pytest.mark.slow
@pytest.mark.parametrize("program", HONEST)
def test_an_unusual_loop_is_equal(program):
    report = diff_runs(HONEST[program], 2)
    assert report, report
    assert report.checked >= 12


def cloned_layers(lose_gradient=False):
    """A pipeline by hand, over layers that all start out the same."""
    rank, world = dist.get_rank(), dist.get_world_size()
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True)
    layers = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False).layers
    stage = nn.Sequential(*list(layers)[rank * 4 // world :][: 4 // world])
    x, y = torch.randn(2, 4, 6, 16)
    if rank > 0:
        dist.recv(x, 0)
    output = stage(x.requires_grad_(rank > 0))
    if rank < world - 1:
        dist.send(output.detach().contiguous(), 1)
        dist.recv(y, 1)
        output.backward(y * (0.5 if lose_gradient else 1))
    else:
        F.mse_loss(output, y).backward()
    if rank > 0:
        dist.send(x.grad.contiguous(), 0)


def test_renumbered_layers_with_equal_weights_are_told_apart():
    report = diff_runs(cloned_layers, 2)
    assert report, report
    root = diff_runs(partial(cloned_layers, True), 2, reference=cloned_layers).findings[0]
    assert (root.name, root.factor, root.ranks) == ("1.norm2.bias", 0.5, [0])


def split_regressor(constant=False):
    model = regressor()
    if constant:
        nn.init.constant_(model[0].weight, 0.1)
        nn.init.zeros_(model[0].bias)
        nn.init.constant_(model[2].weight, 0.1)
    for layer, name, dim in (
        (model[0], "weight", 0),
        (model[0], "bias", 0),
        (model[2], "weight", 1),
    ):
        setattr(layer, name, nn.Parameter(cut(dim)(getattr(layer, name).data)))
    if dist.get_rank() > 0:
        model[2].bias = None
    model[2].register_forward_hook(lambda _, x, output: Conjugates.apply(output, reduce, keep))
    F.mse_loss(model(torch.randn(8, 12)), torch.randn(8, 1)).backward()


def test_what_cannot_be_placed_is_listed_and_can_be_declared():
    assert diff_runs(split_regressor, 2)
    constant = partial(split_regressor, constant=True)
    report = diff_runs(constant, 2)
    assert report.verdict == "inconclusive", report
    assert "0.weight, 0.bias, 2.weight" in report.notes[0]
    report = diff_runs(constant, 2, place=["0.weight=0", "2.weight=1"])
    assert report, report
    with pytest.raises(rankwise.Error, match="GLOB=DIM"):
        diff_runs(constant, 2, place=["0.weight=rows"])


def sequence_parallel():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, parallel

    model = nn.Sequential(nn.LayerNorm(12), nn.Linear(12, 24), nn.GELU(), nn.Linear(24, 12))
    plan = {
        "0": parallel.SequenceParallel(),
        "1": parallel.ColwiseParallel(input_layouts=Shard(1)),
        "3": parallel.RowwiseParallel(output_layouts=Replicate()),
    }
    parallel.parallelize_module(model, init_device_mesh("cpu", (dist.get_world_size(),)), plan)
    optimizer = optim.AdamW(model.parameters())
    for _ in range(3):
        model(cut(1)(torch.randn(4, 6, 12))).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.slow
def test_a_gradient_that_dtensor_declares_partial_is_summed():
    import torch.distributed.tensor.parallel  # noqa: F401 (once, not on every rank)

    report = diff_runs(sequence_parallel, 2)
    assert report, report


def test_a_wrong_output_counts_even_if_the_loss_hides_it_from_the_gradients():
    def offset():
        model = regressor()
        model[2].register_forward_hook(lambda _, x, output: output + dist.get_world_size())
        model(torch.randn(8, 12)).sum().backward()

    root = diff_runs(offset, 2).findings[0]
    assert (root.kind, root.name) == ("activation", "2")


def test_dropout_is_inconclusive_until_it_is_turned_off():
    dropping = partial(train, partial(regressor, nn.Dropout(0.1)))
    report = diff_runs(dropping, 2)
    assert (report.verdict, report.findings) == ("inconclusive", [])
    assert "from 1 on" in report.notes[0]
    assert "--no-dropout" in report.notes[0]
    assert diff_runs(dropping, 2, dropout=False)


def test_a_modules_own_generator_is_watched():
    class Noise(nn.Module):
        def __init__(self):
            super().__init__()
            self.generator = torch.Generator().manual_seed(dist.get_rank())

        def forward(self, x):
            return x + torch.randn(x.shape, generator=self.generator)

    report = diff_runs(lambda: train(lambda: regressor(Noise())), 2)
    assert (report.verdict, report.findings) == ("inconclusive", [])


def test_a_flipped_relu_is_inconclusive():
    def on_the_edge():
        model = regressor(nn.ReLU())
        x = torch.randn(64, 12)
        # One unit's input is as near to zero as rounding, on a side that depends on the run.
        x[0], model[0].bias.data[0] = 0, 1e-9
        side = torch.zeros(64, 24)
        side[0, 0] = 2e-9 * (dist.get_world_size() - 1)
        model[0].register_forward_hook(lambda _, x, output: output - side)
        model(x).square().mean().backward()

    report = diff_runs(on_the_edge, 2)
    assert report.verdict == "inconclusive", report
    assert "--float64" in report.notes[0]


@pytest.mark.parametrize(
    "pool",
    [nn.MaxPool2d(2), nn.AdaptiveMaxPool2d(1), lambda x: x.amax(-2), lambda x: x.max(2).values],
    ids=["windows", "adaptive", "amax", "max"],
)
def test_a_flipped_pool_is_inconclusive(pool):
    def run():
        model, x = nn.Conv2d(3, 4, 1), torch.randn(8, 3, 6, 10)
        # Two pixels of one window are as near as rounding, in an order that depends on the run.
        with torch.no_grad():
            shift = torch.zeros(8, 4, 6, 10, dtype=torch.float64)
            shift[0, 0, :2, 0] = 9 - model.forward(x)[0, 0, :2, 0]
            shift[0, 0, dist.get_world_size() - 1, 0] += 3e-6
        model.register_forward_hook(lambda _, x, output: output + shift.to(output.dtype))
        pool(model(x)).square().mean().backward()

    report = diff_runs(run, 2)
    assert report.verdict == "inconclusive", report
    assert "max pool" in report.notes[0]


def test_other_data_is_named_as_such():
    def own_data():
        model = DistributedDataParallel(regressor())
        torch.manual_seed(dist.get_world_size())
        backward(model)

    root = diff_runs(own_data, 2).findings[0]
    assert root.kind == "input"
    assert "other data" in root.detail


def test_a_trial_pass_before_the_broadcast_is_dropped():
    def tried(wrap=DistributedDataParallel):
        torch.manual_seed(dist.get_rank())
        model = regressor()
        model(torch.zeros(1, 12))
        torch.manual_seed(0)
        backward(wrap(model))

    report = diff_runs(tried, 2)
    assert report, report
    root = diff_runs(partial(tried, lambda model: model), 2).findings[0]
    assert (root.step, root.cause) == (0, "replicas_differ")


def test_draws_between_modules_are_inconclusive_but_not_those_of_the_batch():
    def noisy(model, x):
        hidden = model[0](x)
        return model[2](hidden + torch.randn(hidden.shape))

    report = diff_runs(partial(train, forward=noisy), 2)
    assert report.verdict == "inconclusive", report
    assert "drew random numbers" in report.notes[0]

    def shifted(model, x):
        model[0](torch.randn(2, 12))
        return model[2](model[0](x + 0 * torch.randn(12)) + dist.get_world_size())

    assert diff_runs(partial(train, forward=shifted), 2).verdict == "diverged"


class BuiltByTrial(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.utils.parametrizations.spectral_norm(nn.Linear(12, 24))
        self.head = nn.Linear(self.body(torch.zeros(1, 12)).shape[1], 1)
        nn.init.normal_(self.body.bias)

    def forward(self, x):
        return self.head(self.body(x).tanh())


def test_passes_while_a_model_is_built_are_left_alone():
    report = diff_runs(partial(train, BuiltByTrial), 2)
    assert report, report


def test_an_output_that_is_masked_and_summed_afterwards_is_not_the_root():
    class Tagger(nn.Module):
        def __init__(self, gain, middle):
            super().__init__()
            self.table, self.squash, self.head = nn.Embedding(12, 8), middle, nn.Linear(8, 1)
            self.table.weight.data = my_share(self.table.weight.data).clone()
            self.gain = gain

        def forward(self, ids):
            rows = len(self.table.weight)
            own = ids - rows * dist.get_rank()
            found = self.table(own % rows) * (own // rows == 0)[:, None]
            dist.all_reduce(found.detach())
            return self.head(self.gain * self.squash(found))

    def step(gain, skew=0, middle=nn.Tanh):
        model, ids = Tagger(gain + skew * dist.get_rank(), middle()), torch.randint(12, (16,))
        torch.manual_seed(dist.get_rank())
        model(ids).square().mean().backward()

    report = diff_runs(partial(step, 2), 2, reference=partial(step, 1))
    assert report.findings[0].name == "head", report
    report = diff_runs(partial(step, 1, skew=1), 2)
    assert report.findings[0].name == "head", report
    report = diff_runs(partial(step, 1, middle=nn.Dropout), 2)
    assert report.verdict == "inconclusive", report
    assert "from squash on, which drew random numbers" in report.notes[0]
