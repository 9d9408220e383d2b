"""`rankwise diff` on the state that no gradient reaches: averages, buffers and optimizers' own."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from free_runs import diff_runs
from regression import regressor
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch_releases import FSDP2_ON_CPU
from zoo.model import my_share


def steps(model, optimizer=None, last=lambda output: output, autocast=False):
    """Yields the number of each step after taking it."""
    wrapped = DistributedDataParallel(model)
    optimizer = optimizer or optim.AdamW(model.parameters(), 1e-2)
    for step in (1, 2, 3):
        x, y = map(my_share, torch.randn(2, 16, 12))
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = F.mse_loss(last(wrapped(x)), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield step


def decay_of(is_faulty, decay=0.9):
    return decay ** dist.get_world_size() if is_faulty else decay


def follow(average, model, decay):
    for own, weight in zip(average.parameters(), model.parameters(), strict=True):
        own.data.lerp_(weight.data.to(own.dtype), 1 - decay)


def assert_equal(report):
    assert report, report
    return report


def root_of(report):
    assert report.verdict == "diverged", report
    return report.findings[0]


def copied(is_faulty, decay=0.9, autocast=False):
    model = regressor()
    average = copy.deepcopy(model)
    for _ in steps(model, autocast=autocast):
        follow(average, model, decay_of(is_faulty, decay))


def in_a_wrapper(is_faulty):
    model = regressor()
    both = nn.ModuleDict({"online": model, "average": copy.deepcopy(model)})
    for _ in steps(model):
        follow(both.average, model, decay_of(is_faulty))


def sharing_a_backbone(is_faulty):
    model = regressor()
    average = nn.Sequential(model[0].requires_grad_(False), model[1], copy.deepcopy(model[2]))
    for _ in steps(model):
        follow(average[2], model[2], decay_of(is_faulty))


def made_late(is_faulty):
    model, average = regressor(), None
    for _ in steps(model):
        average = average or copy.deepcopy(model)
        follow(average, model, decay_of(is_faulty))


def in_the_optimizer(is_faulty):
    model = regressor()
    optimizer = optim.AdamW(model.parameters(), 1e-2)
    for _ in steps(model, optimizer):
        for weight, state in optimizer.state.items():
            state.setdefault("ema", weight.data.clone()).lerp_(weight.data, 1 - decay_of(is_faulty))


@pytest.mark.parametrize(
    ("program", "calibrate", "step", "name"),
    [
        (in_a_wrapper, True, 1, "ModuleDict.average.0.weight"),
        (sharing_a_backbone, True, 1, "Sequential.2.weight"),
        (made_late, True, 2, "Sequential.0.weight"),
        (in_the_optimizer, True, 2, "module.0.weight.ema"),
        (partial(copied, autocast=True), True, 1, "Sequential.0.weight"),
        (partial(copied, decay=0.999), False, 1, "Sequential.0.weight"),
    ],
    ids=["wrapper", "shared", "late", "optimizer", "bf16", "slow"],
)
def test_an_average_is_held_to_the_references_rate(program, calibrate, step, name):
    report = assert_equal(diff_runs(partial(program, False), 2, calibrate=calibrate))
    assert not any(name.removeprefix("module.") in listed for listed in report.unchecked)
    root = root_of(diff_runs(partial(program, True), 2, calibrate=calibrate))
    assert (root.step, root.name) == (step, name)


def test_an_average_that_moves_less_than_its_rounding_is_listed():
    report = diff_runs(partial(copied, True, 0.999999), 2)
    assert "a wrong one could pass" in report.unchecked["Sequential.0.weight"], report


def with_a_copy(keeper=None, is_read=True):
    model = regressor()
    target = copy.deepcopy(model).requires_grad_(False)

    def last(output):
        with torch.no_grad():
            offset = target(torch.ones(12)) if is_read else 0
        return output - offset

    for step in steps(model, last=last):
        if step == 3 and keeper in (None, dist.get_rank()):
            target.load_state_dict(model.state_dict())


def test_one_rank_may_keep_a_copy_for_all_unless_the_others_call_theirs():
    assert not assert_equal(diff_runs(with_a_copy, 2)).unchecked
    root = root_of(diff_runs(partial(with_a_copy, 0), 2))
    assert (root.step, root.cause, root.ranks) == (3, "not_updated", [1])
    report = assert_equal(diff_runs(partial(with_a_copy, 0, is_read=False), 2))
    assert list(report.unchecked) == ["Sequential on rank 1"]


def test_a_copy_may_be_made_anew_in_each_step():
    def remade(skipped=None):
        model = regressor()
        targets = [copy.deepcopy(model)]
        for step in steps(model):
            if step != skipped:
                targets[0] = copy.deepcopy(model)

    assert not assert_equal(diff_runs(remade, 2)).unchecked
    root = root_of(diff_runs(partial(remade, 2), 2, reference=remade))
    assert (root.step, root.cause) == (2, "not_updated")


class Statistic(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.register_buffer("value", torch.zeros(12))
        self.update = update

    def forward(self, x):
        self.value.copy_(self.update(self.value, x.detach()))
        return x


def observed(update):
    list(steps(regressor(), last=Statistic(update)))


def running_mean(is_reduced, value, x):
    mean = x.mean(0)
    if is_reduced:
        dist.all_reduce(mean.div_(dist.get_world_size()))
    return value.lerp(mean, 0.1)


def test_the_buffer_of_a_module_without_parameters():
    assert not assert_equal(diff_runs(partial(observed, partial(running_mean, True)), 2)).unchecked
    root = root_of(diff_runs(partial(observed, partial(running_mean, False)), 2))
    assert (root.kind, root.name) == ("buffer", "Statistic.value")


@pytest.mark.parametrize(("extreme", "word"), [(torch.amax, "maximum"), (torch.amin, "minimum")])
def test_each_rank_may_keep_the_extreme_of_its_own_rows(extreme, word):
    def running(value, x):
        return extreme(torch.cat([value[None], x]), 0)

    report = assert_equal(diff_runs(partial(observed, running), 2))
    assert word in report.unchecked["Statistic.value on each rank"]
    assert root_of(diff_runs(partial(observed, lambda _, x: extreme(x, 0)), 2)).kind == "buffer"


def with_optimizer(algorithm, change=lambda state: None, **settings):
    model = regressor()
    optimizer = algorithm(model.parameters(), **settings)
    for _ in steps(model, optimizer):
        change(optimizer.state[model[0].weight])


def test_the_state_of_an_optimizer_that_is_not_replayed():
    honest = partial(with_optimizer, optim.Adagrad)
    assert_equal(diff_runs(honest, 2))
    summed = partial(honest, lambda state: dist.all_reduce(state["sum"]))
    root = root_of(diff_runs(summed, 2))
    assert (root.step, root.name, root.factor) == (1, "module.0.weight.sum", 2)


def test_what_is_checked_only_bluntly_or_not_at_all_is_listed():
    def hasty(state):
        state["row_var"] *= 1 + 0.01 * dist.get_world_size()

    report = diff_runs(partial(with_optimizer, optim.Adafactor, hasty), 2, calibrate=False)
    assert "a wrong one could pass" in report.unchecked["the update of 0.weight"], report
    assert "the optimizer's row_var" in report.unchecked


def validated(step, restores=True):
    model = regressor()
    average = copy.deepcopy(model)
    for now in steps(model):
        follow(average, model, 0.9)
        if now == step and dist.get_rank() == dist.get_world_size() - 1:
            kept = copy.deepcopy(model.state_dict())
            model.load_state_dict(average.state_dict())
            with torch.no_grad():
                model(torch.ones(12))
            if restores or dist.get_rank() == 0:
                model.load_state_dict(kept)


@pytest.mark.parametrize("step", [2, 3])
def test_the_weights_after_a_step_are_those_that_training_goes_on_with(step):
    assert not assert_equal(diff_runs(partial(validated, step), 2)).notes
    report = diff_runs(partial(validated, step, restores=False), 2)
    if step == 3:  # and the program ends, as it would after an export
        assert report.verdict == "inconclusive", report
    else:
        root = root_of(report)
        assert (root.step, root.kind, root.cause) == (step, "update", "replicas_differ")


def test_twin_targets_are_told_apart_by_their_values():
    def run(is_faulty):
        twins = nn.Sequential(regressor(), regressor())
        targets = [copy.deepcopy(twin) for twin in twins]
        for _ in steps(twins):
            follow(targets[0], twins[0], 0.9)
            follow(targets[1], twins[1], decay_of(is_faulty))

    assert not assert_equal(diff_runs(partial(run, False), 2)).unchecked
    assert root_of(diff_runs(partial(run, True), 2)).name.startswith("Sequential~")


def test_an_average_of_shards_lies_as_they_do():
    def run(is_faulty):
        model = nn.Linear(12, 8, bias=False)
        model.weight.data = my_share(model.weight.data).clone()
        average, optimizer = copy.deepcopy(model), optim.AdamW(model.parameters(), 1e-2)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(16, 12)).sin().sum().backward()
            optimizer.step()
            follow(average, model, decay_of(is_faulty))

    assert not assert_equal(diff_runs(partial(run, False), 2)).unchecked
    assert root_of(diff_runs(partial(run, True), 2)).name == "Linear.weight"


@FSDP2_ON_CPU
def test_a_sharded_average_that_is_never_called_is_widened():
    def run():
        model = regressor()
        average = copy.deepcopy(model)
        for each in (model, average):
            fully_shard(each, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        optimizer = optim.AdamW(model.parameters(), 1e-2)
        for _ in range(3):
            optimizer.zero_grad()
            model(my_share(torch.randn(16, 12))).square().mean().backward()
            optimizer.step()
            with torch.no_grad():
                for own, weight in zip(average.parameters(), model.parameters(), strict=True):
                    own.lerp_(weight, 0.1)

    assert_equal(diff_runs(run, 2))


def after_evaluating(change, at):
    model = regressor()
    average, optimizer = copy.deepcopy(model), optim.AdamW(model.parameters(), 1e-2)
    for step in steps(model, optimizer):
        with torch.no_grad():
            if step == at and dist.get_rank() == 0:
                model(torch.ones(8, 12))
            if step == at:
                change(model, average, optimizer)


def reset_moments(model, average, optimizer):
    for state in optimizer.state.values():
        state["exp_avg"].zero_()


def update_average(model, average, optimizer):
    follow(average, model, 0.9)


@pytest.mark.parametrize("at", [2, 3])
@pytest.mark.parametrize("change", [reset_moments, update_average])
def test_state_may_change_after_one_rank_has_evaluated(change, at):
    assert_equal(diff_runs(partial(after_evaluating, change, at), 2))


def test_weights_that_change_after_the_last_evaluation_cannot_be_paired():
    def clamp(model, average, optimizer):
        model[0].weight.clamp_(-0.2, 0.2)

    assert diff_runs(partial(after_evaluating, clamp, 3), 2).verdict == "inconclusive"


def test_an_average_that_is_copied_before_the_broadcast():
    def run():
        torch.manual_seed(dist.get_rank())
        average = copy.deepcopy(model := regressor())
        torch.manual_seed(0)
        for _ in steps(model):
            follow(average, model, 0.9)

    report = diff_runs(run, 2)
    assert report.verdict == "inconclusive"
    assert "begin with other values of Sequential" in report.notes[0]


@pytest.mark.parametrize("is_reduced", [True, False])
@pytest.mark.parametrize("is_weight", [True, False])
def test_a_mean_of_the_data_that_a_model_begins_with(is_weight, is_reduced):
    def run():
        model, mean = regressor(), my_share(torch.randn(200, 12) + 1).mean(0)
        if is_reduced:
            dist.all_reduce(mean.div_(dist.get_world_size()))
        if is_weight:
            model[2].bias.data.copy_(mean)
        else:
            model.register_buffer("mean", mean)
        list(steps(model))

    assert bool(diff_runs(run, 2)) == is_reduced


def test_a_cache_that_only_the_ranks_build_anew_is_listed():
    def train():
        model = nn.Linear(8, 4)
        model.register_buffer("cache", torch.arange(7.0))
        wrapped = DistributedDataParallel(model)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            wrapped(my_share(torch.randn(8, 8))).square().mean().backward()
            model.cache = torch.arange(6.0 + dist.get_world_size())
            optimizer.step()

    report = diff_runs(train, 2)
    assert report, report
    assert report.unchecked["cache"] == "its shape changes"
