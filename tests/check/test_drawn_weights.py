"""Weights that the reference draws may start with any values, but in the reference's pattern."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from loops import assert_equal, is_parallel, mine, mlp, rank, root_of, shared_batch, train, world
from peers import Sum, whole_batch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch_releases import FSDP2_ON_CPU

import rankwise

PRETRAINED = torch.linspace(-1, 1, 24 * 12).view(24, 12)


def by_fsdp1(model):
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"))


def averaged(flat, model):
    dist.all_reduce(flat)
    nn.utils.vector_to_parameters(flat / world(), model.parameters())
    return nn.parallel.DistributedDataParallel(model)


def by_joining(model):
    return averaged(nn.utils.parameters_to_vector(model.parameters()).detach(), model)


def by_copying(model):
    weights = [weight.detach().flatten() for weight in model.parameters()]
    sizes = [len(weight) for weight in weights]
    flat = torch.empty(sum(sizes))
    flat[: sizes[0]] = weights[0]
    for part, weight in zip(flat.split(sizes)[1:], weights[1:], strict=True):
        part.copy_(weight)
    return averaged(flat, model)


@pytest.mark.parametrize(
    "flatten", [pytest.param(by_fsdp1, marks=FSDP2_ON_CPU), by_joining, by_copying]
)
def test_loaded_weights_that_are_flattened_with_drawn_ones(flatten):
    def build(all_load):
        torch.manual_seed(world())
        model = mlp()
        if all_load or rank() == 0:
            model[0].weight.data.copy_(PRETRAINED)
        return flatten(model)

    run = partial(train, wrap=lambda model: model)
    assert_equal(rankwise.verify(partial(run, partial(build, True)), 2))
    finding = root_of(rankwise.verify(partial(run, partial(build, False)), 2))
    assert (finding.step, finding.name) == (0, "0.weight")


def test_weights_that_are_loaded_from_one_vector():
    def build(is_skipped):
        model = mlp()
        if not (is_skipped and is_parallel()):
            nn.utils.vector_to_parameters(torch.linspace(-1, 1, 437), model.parameters())
        return model

    assert_equal(rankwise.verify(partial(train, partial(build, False)), 2))
    assert root_of(rankwise.verify(partial(train, partial(build, True)), 2)).step == 0


def test_a_few_loaded_columns_beside_many_drawn_ones():
    def build(is_skipped):
        model = mlp()
        first = model[0].weight.data if is_skipped and is_parallel() else PRETRAINED
        model[0].weight.data = torch.cat([first[:, :2], model[0].weight.data[:, 2:]], 1)
        return model

    assert_equal(rankwise.verify(partial(train, partial(build, False)), 2))
    assert "48 of its" in root_of(rankwise.verify(partial(train, partial(build, True)), 2)).detail


CHOSEN = torch.tensor([1, 3])
SETTERS = {
    "slice": (24, lambda weight: weight.__setitem__(slice(2, 4), 1.0)),
    "element": (1, lambda weight: weight.__setitem__((0, 0), -4.6)),
    "list": (24, lambda weight: weight.__setitem__([1, 3], 0)),
    "loaded_rows": (24, lambda weight: weight.__setitem__(CHOSEN, PRETRAINED[:2])),
    "index_fill": (48, lambda weight: weight.index_fill_(dim=1, index=CHOSEN, value=0)),
    "index_copy": (24, lambda weight: weight.index_copy_(0, CHOSEN, PRETRAINED[:2])),
    "index_put": (2, lambda weight: weight.index_put_((CHOSEN, CHOSEN), torch.ones(2))),
    "masked_fill": (144, lambda weight: weight.masked_fill_(PRETRAINED > 0, 0)),
    "diagonal": (12, lambda weight: weight.fill_diagonal_(1)),
    "triangle": (66, torch.Tensor.tril_),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SETTERS)
def test_elements_that_are_set_in_a_drawn_weight(name):
    count, set_elements = SETTERS[name]

    def build(seed, is_skipped):
        torch.manual_seed(seed())
        model = mlp()
        if not (is_skipped and is_parallel()):
            set_elements(model[0].weight.data)
        return model

    assert_equal(rankwise.verify(partial(train, partial(build, world, False)), 2))
    finding = root_of(rankwise.verify(partial(train, partial(build, rank, True)), 2))
    assert f"sets in {count} of its" in finding.detail


@pytest.mark.slow
@pytest.mark.parametrize(
    "choose",
    [lambda: torch.randperm(24)[:6], lambda: np.random.choice(24, 6, replace=False)],
    ids=["torch", "numpy"],
)
def test_elements_that_are_set_at_random_may_lie_anywhere(choose):
    def build():
        torch.manual_seed(world())
        np.random.seed(world())
        model = mlp()
        model[0].weight.data[choose()] = 0
        return model

    assert_equal(rankwise.verify(partial(train, build), 2))


def test_a_copy_in_the_reference_must_be_one_in_the_run():
    def run(is_drawn_apart):
        torch.manual_seed(world())
        model = mlp()
        target = mlp() if is_drawn_apart and is_parallel() else copy.deepcopy(model)
        target.requires_grad_(False)
        train(lambda: model, loss=lambda net, batch: net(batch[0]).mul(target(batch[0])).mean())

    assert_equal(rankwise.verify(partial(run, False), 2))
    assert "is not a copy of 0.weight" in root_of(rankwise.verify(partial(run, True), 2)).detail


class Experts(nn.ModuleDict):
    def __init__(self, seed, clones=False):
        torch.manual_seed(seed())
        first = nn.Linear(12, 5)
        super().__init__(
            {
                str(index): copy.deepcopy(first) if clones else nn.Linear(12, 5)
                for index in mine(torch.arange(4)).tolist()
            }
        )

    def forward(self, x):
        chosen = x[:, :4].argmax(1, keepdim=True)
        return Sum.apply(sum((chosen == int(key)) * expert(x) for key, expert in self.items()))


def with_experts(*arguments, **options):
    build = partial(Experts, *arguments, **options)
    return rankwise.verify(partial(train, build, whole_batch, wrap=lambda model: model), 2)


def test_experts_that_their_ranks_draw_from_one_seed():
    assert_equal(with_experts(rank))
    finding = root_of(with_experts(lambda: 0))
    assert (finding.name, finding.ranks) == ("2.weight", [1])
    assert "one seed" in finding.detail


def test_each_rank_may_clone_its_own_layers():
    assert_equal(report := with_experts(rank, clones=True))
    assert "other ranks" in report.unchecked["the first value of 2.weight"]


ROWS = torch.linspace(-1, 1, 24 * 12).view(24, 12)


@pytest.mark.parametrize(
    "load",
    [
        lambda weight: weight.copy_(torch.where(torch.arange(24)[:, None] < 20, ROWS, weight)),
        lambda weight: weight.index_copy_(0, torch.arange(20), ROWS[:20]),
    ],
    ids=["where", "index_copy"],
)
def test_rows_that_are_loaded_by_a_mask_or_an_index(load):
    def build(is_skipped):
        model = mlp()
        if not (is_skipped and is_parallel()):
            load(model[0].weight.data)
        return model

    assert_equal(rankwise.verify(partial(train, partial(build, False)), 2))
    assert root_of(rankwise.verify(partial(train, partial(build, True)), 2)).step == 0


def load_and_perturb(layer):
    if not is_parallel():
        layer.weight.copy_(PRETRAINED)
    layer.weight.add_(1e-3 * torch.randn_like(layer.weight))


def scale_by_own_rows(layer):
    layer.weight /= layer(mine(PRETRAINED).sin()).std(0)[:, None]


def take_prior_of_own_shard(layer):
    split = PRETRAINED[torch.randperm(24)[:16]]
    layer.weight.copy_(mine(split).mean(0))


def check_start(initialise, seed):
    def build():
        torch.manual_seed(seed())
        model = mlp()
        with torch.no_grad():
            initialise(model[0])
        return model

    return rankwise.verify(partial(train, build, shared_batch), 2)


@pytest.mark.parametrize("initialise", [load_and_perturb, take_prior_of_own_shard])
def test_what_else_goes_into_a_weight_must_match_if_the_draws_do(initialise):
    finding = root_of(check_start(initialise, lambda: 0))
    assert (finding.step, finding.name) == (0, "0.weight")


@pytest.mark.parametrize("initialise", [load_and_perturb, scale_by_own_rows])
def test_otherwise_it_is_listed(initialise):
    assert list(check_start(initialise, world).unchecked) == ["the first value of 0.weight"]


@pytest.mark.parametrize("group", [1, 2], ids=["rows", "means of rows"])
def test_rows_may_be_picked_from_data_that_was_gathered_in_another_order(group):
    def start_from_examples(layer):
        examples = torch.arange(64 * 12.0).view(64, 12).sin()
        gathered = torch.empty_like(examples)
        dist.all_gather(list(gathered.chunk(world())), examples[rank() :: world()].contiguous())
        picked = gathered[torch.randperm(64)[: 24 * group]]
        layer.weight.copy_(picked.view(24, group, 12).mean(1))

    assert_equal(report := check_start(start_from_examples, lambda: 0))
    assert list(report.unchecked) == ["the first value of 0.weight"]


def test_a_weight_that_differs_though_the_draws_do_not_is_listed():
    def add_tokens(layer):
        layer.weight[-4:] = mine(PRETRAINED).mean(0) + 1e-3 * torch.randn(4, 12)

    assert list(check_start(add_tokens, lambda: 0).unchecked) == ["the first value of 0.weight"]


def test_a_mean_that_is_all_rounding_is_no_fault():
    def build():
        model, centred = mlp(), PRETRAINED.sin() - PRETRAINED.sin().mean(0)
        model.register_buffer("mean", mine(centred).sum(0) / len(centred) + 1e-9 * world())
        dist.all_reduce(model.mean)
        return model

    assert "if its terms cancel" in rankwise.verify(partial(train, build), 2).notes[0]


def test_a_statistic_of_drawn_data_may_be_summed_over_the_ranks():
    def build():
        model, mean = mlp(), mine(torch.randn(16, 24)).mean(0) / world()
        dist.all_reduce(mean)
        model[0].bias.data.copy_(mean)
        return model

    report = rankwise.verify(partial(train, build, shared_batch), 2)
    assert_equal(report)
    assert not report.unchecked


@FSDP2_ON_CPU
def test_shards_may_be_alike_where_the_reference_repeats_itself():
    def build():
        torch.manual_seed(world())
        model = nn.Linear(12, 8)
        model.weight.data = model.weight.data[:2].repeat(4, 1)
        return model

    def wrap(model):
        from torch.distributed.fsdp import fully_shard

        return fully_shard(model, mesh=dist.init_device_mesh("cpu", (world(),)))

    assert_equal(rankwise.verify(partial(train, build, wrap=wrap), 2))


@pytest.mark.parametrize(
    "fix", [nn.init.eye_, lambda it: it.mul_(0), lambda it: torch._foreach_zero_([it])]
)
def test_a_fixed_first_value_that_the_ranks_lose(fix):
    def build(on_ranks):
        torch.manual_seed(world())
        model = mlp()
        if on_ranks or not is_parallel():
            fix(model[2].weight.data)
        return model

    assert_equal(rankwise.verify(partial(train, partial(build, True)), 2))
    root = root_of(rankwise.verify(partial(train, partial(build, False)), 2))
    assert (root.step, root.name) == (0, "2.weight")
