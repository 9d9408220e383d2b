"""What programs do before their first step, between steps and after their last."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from free_runs import diff_runs
from loops import (
    assert_equal,
    assert_inconclusive,
    classify,
    gathered,
    is_parallel,
    mine,
    mlp,
    own_batch,
    rank,
    root_of,
    shared_batch,
    train,
    world,
)
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch_releases import FSDP2_ON_CPU

import rankwise

pytestmark = pytest.mark.slow

either_way = pytest.mark.parametrize("judge", [rankwise.verify, diff_runs])
train_alike = partial(train, batch=shared_batch)


def shrink(model):
    for weight in model.parameters():
        weight.data.mul_(0.9)


def partly_frozen():
    model = mlp()
    model[0].weight.requires_grad_(False)
    return model


def merge(model):
    model.eval()[0].weight.add_(0.01)


@either_way
@pytest.mark.parametrize("export", [shrink, nn.Module.half, merge])
def test_a_rank_may_replace_its_weights_to_export_them(judge, export):
    def after_step(model, optimizer, step):
        if step == 3 and rank() == 0:
            export(model)

    report = judge(partial(train_alike, partly_frozen, after_step=after_step), 2)
    assert not report.findings
    assert "rank 0 replaced its own" in str(report)


@either_way
def test_weights_that_every_step_replaces_are_held_to_the_last(judge):
    def after_step(model, optimizer, step):
        shrink(model)
        if step == 3 and rank() == 1:
            shrink(model)

    assert root_of(judge(partial(train_alike, after_step=after_step), 2)).step == 3


def test_a_trial_pass_may_be_discarded():
    def wrap(discards, model):
        model = nn.parallel.DistributedDataParallel(model)
        classify(model, shared_batch(77)).backward()
        if discards:
            model.zero_grad()
        return model

    assert_equal(diff_runs(partial(train_alike, wrap=partial(wrap, True)), 2))
    assert root_of(diff_runs(partial(train_alike, wrap=partial(wrap, False)), 2)).step == 1


@either_way
def test_only_the_buffers_that_ddp_broadcasts_count(judge):
    def build():
        model = mlp()
        nn.utils.spectral_norm(model[0])
        return model

    def sample(sampler, model, optimizer, step):
        if step == 1 and rank() == sampler:
            with torch.no_grad():
                model(torch.ones(2, 12))

    def sample_in_the_run(model, optimizer, step):
        sample(0 if is_parallel() else None, model, optimizer, step)

    assert_equal(judge(partial(train_alike, build, after_step=partial(sample, 0)), 2))
    assert judge(partial(train_alike, build, after_step=sample_in_the_run), 2).verdict != "equal"


@either_way
def test_extra_state_is_listed(judge):
    class Counting(nn.Identity):
        def get_extra_state(self):
            return rank()

    report = judge(partial(train_alike, lambda: mlp(Counting())), 2)
    assert_equal(report)
    assert "the extra state of Counting" in report.unchecked


def test_a_head_may_be_stepped_before_a_rank_calls_it():
    def program():
        body, *heads = mlp(), nn.Linear(5, 5), nn.Linear(5, 5)
        weights = [weight for part in (body, *heads) for weight in part.parameters()]
        optimizer = optim.AdamW(weights)
        for step in range(3):
            x = torch.randn(2, 8, 12)
            for task in (0, 1):
                if (task + step) % world() == rank():
                    heads[task](body(x[task])).square().mean().backward()
            for weight in weights:
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
                dist.all_reduce(weight.grad)
            optimizer.step()
            optimizer.zero_grad()

    assert_equal(diff_runs(program, 2))


def test_every_rank_may_validate_with_gradients_on():
    def validate(model, optimizer, step):
        model(torch.randn(6, 12, generator=torch.Generator().manual_seed(9)))

    assert_equal(rankwise.verify(partial(train_alike, after_step=validate), 2))


@either_way
def test_one_rank_may_merge_an_adapter_into_a_frozen_weight_to_evaluate(judge):
    def evaluate(rest, model, optimizer, step):
        if rank() == world() - 1:
            merge(model)
            with torch.no_grad():
                model(torch.ones(2, 12))
            model.train()[0].weight.sub_(0.01 - rest * is_parallel())

    assert_equal(judge(partial(train_alike, partly_frozen, after_step=partial(evaluate, 0)), 2))
    report = judge(partial(train_alike, partly_frozen, after_step=partial(evaluate, 1e-5)), 2)
    assert root_of(report).name.endswith("0.weight")


def test_an_optimizer_that_has_not_stepped_yet_is_listed():
    kept = []

    def build():
        kept.append(optim.RMSprop(nn.Linear(3, 3).parameters()))
        return mlp()

    assert "what an idle RMSprop holds" in diff_runs(partial(train_alike, build), 2).unchecked


def test_a_rank_that_stays_in_eval_mode_is_named():
    def evaluate(model, optimizer, step):
        model.train(rank() == 0)

    run = partial(train, lambda: mlp(nn.Dropout(0.2)), after_step=evaluate)
    finding = root_of(rankwise.verify(run, 2))
    assert (finding.step, finding.ranks) == (2, [1])
    assert "eval mode" in finding.detail


@pytest.mark.parametrize("divisor", [world, lambda: 1], ids=["mean", "sum"])
def test_weights_may_be_written_before_the_gradients_are_final(divisor):
    def decay_and_reduce(model, optimizer, step):
        shrink(model)
        for weight in model.parameters():
            dist.all_reduce(weight.grad.div_(3 * divisor()))

    report = rankwise.verify(partial(train, wrap=lambda m: m, before_step=decay_and_reduce), 2)
    if divisor is world:
        assert_equal(report)
    else:
        assert root_of(report).factor == 2


def test_a_queue_with_as_many_rows_as_a_batch_is_no_data():
    def build():
        model = nn.Linear(12, 8)
        model.register_buffer("queue", torch.randn(8, 5))
        return model

    def loss(model, batch):
        queue = next(model.buffers())
        return classify(lambda x: model(x) @ queue.clone() + model(x) @ queue, batch)

    assert_equal(rankwise.verify(partial(train, build, loss=loss), 2))


@either_way
def test_an_average_must_move_however_little(judge):
    class WithAverage(nn.Module):
        def __init__(self):
            super().__init__()
            self.fast = nn.Linear(12, 5, bias=False)
            self.slow = copy.deepcopy(self.fast).requires_grad_(False)

        def forward(self, x):
            return self.fast(x)

    def follow(model, optimizer, step):
        if not is_parallel():
            model.slow.weight.lerp_(model.fast.weight.detach(), 2e-5)
        with torch.no_grad():
            model.eval()(torch.ones(12))
        model.train()

    report = judge(partial(train_alike, WithAverage, after_step=follow), 2)
    assert root_of(report).name.endswith("slow.weight")


def dealt_in_turn(step):
    return [torch.randn(16, 12, generator=torch.Generator().manual_seed(step))[rank() :: world()]]


@pytest.mark.parametrize("batch", [own_batch, dealt_in_turn])
def test_a_queue_may_be_assigned_anew(batch):
    def build():
        model = nn.Linear(12, 5)
        model.register_buffer("queue", torch.randn(48, 5))
        return model

    def loss(model, batch):
        inner, keys = getattr(model, "module", model), model(batch[0])
        scores = (keys @ inner.queue.T).logsumexp(1).mean()
        inner.queue = torch.cat([gathered(keys), inner.queue])[:48]
        return scores

    assert_equal(rankwise.verify(partial(train, build, batch, loss), 2))


def test_a_buffer_may_take_in_a_batch_before_its_pass():
    def build():
        model = mlp()
        model.register_buffer("total", torch.zeros(12))
        return model

    def loss(model, batch):
        dist.all_reduce(total := batch[0].sum(0))
        next(model.buffers()).add_(total)
        return classify(model, batch)

    report = rankwise.verify(partial(train, build, loss=loss, steps=4), 2)
    assert_equal(report)
    assert "total after step 3" in report.unchecked


@pytest.mark.parametrize("is_kept_by_all", [True, False])
def test_a_teacher_that_is_updated_after_one_rank_has_evaluated(is_kept_by_all):
    def run():
        student = mlp()
        teacher = copy.deepcopy(student).requires_grad_(False)

        @torch.no_grad()
        def after_step(model, optimizer, step):
            if rank() == 0:
                model(torch.ones(4, 12))
            for own, weight in zip(teacher.parameters(), model.parameters(), strict=True):
                own.lerp_(weight, 0.1 if is_kept_by_all or rank() == 0 else 0)

        def loss(model, batch):
            return (model(batch[0]) + teacher(batch[0])).square().mean()

        train(lambda: student, loss=loss, after_step=after_step)

    assert rankwise.verify(run, 2).verdict == ("equal" if is_kept_by_all else "diverged")


def test_a_rank_that_leaves_all_updates_to_another_is_refused():
    def run():
        model = mlp()
        optimizer = optim.Adam(model.parameters())
        for step in range(3):
            model.zero_grad()
            (classify(model, shared_batch(step)) / world()).backward()
            for weight in model.parameters():
                dist.reduce(weight.grad, 0)
            if rank() == 0:
                optimizer.step()
            for weight in model.parameters():
                dist.broadcast(weight.data, 0)

    with pytest.raises(rankwise.Error, match="update some weights itself"):
        rankwise.verify(run, 2)


@either_way
def test_an_average_that_is_the_model_itself_is_not_passed_over(judge):
    def program(is_copied):
        model = mlp()
        average = copy.deepcopy(model) if is_copied() else model

        def after_step(model, optimizer, step):
            for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
                mean.data.lerp_(weight.data, 0.1)

        train_alike(build=lambda: model, after_step=after_step)

    assert_equal(judge(partial(program, lambda: True), 2))
    report = judge(partial(program, lambda: not is_parallel()), 2)
    assert_inconclusive(report, "no such copy was found")


def test_master_weights_that_stay_in_fp32_calibrate_a_run_in_bf16():
    def program(divisor=world):
        model = mlp().bfloat16()
        masters = [weight.detach().float().requires_grad_() for weight in model.parameters()]
        optimizer = optim.AdamW(masters)
        for step in range(3):
            x, y = shared_batch(step)
            classify(model, (x.bfloat16(), y)).backward()
            for master, weight in zip(masters, model.parameters(), strict=True):
                master.grad, weight.grad = weight.grad.float() / divisor(), None
                dist.all_reduce(master.grad)
            optimizer.step()
            for master, weight in zip(masters, model.parameters(), strict=True):
                weight.data.copy_(master)

    assert_equal(diff_runs(program, 2), 0.1)
    assert root_of(diff_runs(partial(program, lambda: 1), 2)).cause == "scaled"


@pytest.mark.parametrize("factor", [2, 0])
def test_a_slight_decay_by_hand_must_be_the_references(factor):
    def decay(model, optimizer, step, factor=1):
        for weight in model.parameters():
            weight.data.mul_(1 - 3e-6 * (factor if is_parallel() else 1))

    assert_equal(diff_runs(partial(train_alike, after_step=decay), 2))
    wrong = partial(train_alike, after_step=partial(decay, factor=factor))
    assert root_of(diff_runs(wrong, 2)).kind == "update"


def test_an_optimizer_that_is_not_replayed_must_decay_as_the_reference_does():
    class Decaying(optim.Optimizer):
        def __init__(self, weights, decay=3e-6):
            super().__init__(weights, {})
            self.decay = decay if is_parallel() else 3e-6

        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.data.mul_(1 - self.decay).sub_(weight.grad.tanh(), alpha=0.1)

    assert_equal(diff_runs(partial(train_alike, optimizer=Decaying), 2))
    wrong = partial(train_alike, optimizer=partial(Decaying, decay=0))
    assert "less weight decay" in root_of(diff_runs(wrong, 2)).detail


@FSDP2_ON_CPU
def test_the_float64_run_lifts_fsdps_mixed_precision():
    def program(scale=lambda: 1):
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        mesh = init_device_mesh("cpu", (world(),))
        train_alike(
            build=lambda: fully_shard(mlp(), mesh=mesh, mp_policy=policy),
            wrap=lambda model: model,
            loss=lambda *a: scale() * classify(*a),
        )

    assert_equal(diff_runs(program, 2), 0.1)
    assert root_of(diff_runs(partial(program, world), 2)).cause == "scaled"


def test_a_loose_clip_may_measure_a_ranks_own_gradients_before_the_real_one():
    def program(first_limit):
        def before_step(model, optimizer, step):
            nn.utils.clip_grad_norm_(model.parameters(), first_limit)
            for weight in model.parameters():
                dist.all_reduce(weight.grad.div_(world()))
            nn.utils.clip_grad_norm_(model.parameters(), 0.001)

        train_alike(wrap=lambda model: model, before_step=before_step)

    assert_equal(diff_runs(partial(program, 100), 2), 1e-3)
    assert root_of(diff_runs(partial(program, 0.1), 2)).kind == "gradient"


@either_way
def test_a_trial_pass_through_one_part_may_initialise_another(judge):
    def build(factor=lambda: 1):
        model = mlp()
        features = model[0](torch.ones(4, 12)).detach()
        model[2].weight.data.copy_(torch.eye(5, 24) * factor() / features.norm())
        return model

    assert_equal(judge(partial(train_alike, build), 2))
    assert root_of(judge(partial(train_alike, partial(build, world)), 2)).kind == "weight"


@pytest.mark.parametrize("compare", [rankwise.verify, diff_runs])
def test_a_dry_run_may_make_lazy_weights(compare):
    def build():
        model = nn.Sequential(nn.LazyLinear(24), nn.Tanh(), nn.LazyLinear(5))
        model(torch.zeros(1, 12))
        return model

    assert_equal(compare(partial(train, build, shared_batch), 2))


@pytest.mark.parametrize("compare", [rankwise.verify, diff_runs])
def test_a_model_may_differentiate_with_torch_func(compare):
    class Forces(nn.Module):
        def __init__(self):
            super().__init__()
            self.energy = nn.Sequential(nn.Linear(12, 24), nn.Tanh(), nn.Linear(24, 1, False))

        def forward(self, x):
            return torch.func.grad(lambda x: self.energy(x).sum())(x)

    assert_equal(compare(partial(train, Forces, shared_batch), 2))


def test_a_model_may_be_called_within_torch_func():
    def loss(model, batch):
        output, tangent = torch.func.jvp(model, (batch[0],), (batch[0].sin(),))
        return (output - tangent.detach()).square().mean()

    def program(factor):
        def before_step(model, optimizer, step):
            for weight in model.parameters():
                dist.all_reduce(weight.grad)
                weight.grad /= factor()

        train(loss=loss, wrap=lambda model: model, before_step=before_step)

    assert_equal(rankwise.verify(partial(program, world), 2))
    assert root_of(rankwise.verify(partial(program, lambda: 1), 2)).cause == "scaled"


@either_way
def test_the_gradient_of_an_input_is_listed(judge):
    def split_by_outputs():
        layer = nn.Linear(12, 4, bias=False)
        layer.weight = nn.Parameter(mine(layer.weight.detach()).clone())
        layer(torch.randn(16, 12, requires_grad=True)).square().sum().backward()

    assert "unchecked: the gradient of an input" in str(judge(split_by_outputs, 2))


def prune_a_layer(model):
    weight = model[2].weight.data
    weight[weight.abs() < 0.05] = 0


def merge_into_frozen(model):
    model[0].weight.data += model[2].weight.data.T.sum(1, keepdim=True)


@either_way
@pytest.mark.parametrize("export", [prune_a_layer, merge_into_frozen])
def test_one_rank_may_change_some_weights_as_it_ends_but_not_after_each_step(judge, export):
    def run(first):
        (model := mlp())[0].requires_grad_(False)

        def after_step(model, optimizer, step):
            if rank() == 0 and step >= first:
                export(model)

        train(lambda: model, shared_batch, after_step=after_step)

    assert_inconclusive(judge(partial(run, 3), 2), "before it ended")
    assert root_of(judge(partial(run, 1), 2)).step == 1


def test_a_recorded_rank_may_test_its_best_weights_without_no_grad():
    def run():
        model, best = mlp(), mlp()
        train(lambda: model, shared_batch)
        if rank() == 0:
            model.load_state_dict(best.state_dict())
            model.eval()(torch.ones(2, 12))

    assert_inconclusive(diff_runs(run, 2), "before it ended")
