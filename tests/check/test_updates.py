"""The reference steps its own optimizer on the run's gradients, and all state is compared."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from loops import (
    assert_equal,
    assert_inconclusive,
    classify,
    is_parallel,
    mlp,
    own_batch,
    rank,
    root_of,
    shared_batch,
    train,
    world,
)
from torch import nn, optim
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import rankwise


class SignMomentum(optim.Optimizer):
    """Nobody's but this program's. `blend` is no setting, so only the update shows it."""

    def __init__(self, parameters, blend=0.1, reduces=False):
        super().__init__(parameters, {"lr": 1e-3})
        self.blend, self.reduces = blend, reduces

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            if self.reduces:
                dist.all_reduce(weight.grad.div_(world()))
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            weight.sub_(momentum.lerp_(weight.grad, self.blend).sign(), alpha=self.defaults["lr"])


OPTIMIZERS = {
    "adafactor": optim.Adafactor,
    "rmsprop": optim.RMSprop,
    "fused adam": partial(optim.Adam, fused=True),
    "tensor rate": lambda weights: optim.AdamW(weights, torch.tensor(0.01)),
    "own": SignMomentum,
    "zero": lambda weights: ZeroRedundancyOptimizer(weights, optim.Adam),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_any_optimizer_is_checked(optimizer):
    assert_equal(rankwise.verify(partial(train, optimizer=optimizer), 2))


def test_an_unknown_optimizer_is_held_to_its_own_rule():
    def optimizer(weights):
        return SignMomentum(weights, 0.5 if is_parallel() else 0.1)

    finding = root_of(rankwise.verify(partial(train, optimizer=optimizer), 2))
    assert (finding.step, finding.name, finding.factor) == (1, "0.weight.momentum", 5)


def test_an_optimizer_may_reduce_the_gradients_itself():
    run = partial(train, optimizer=partial(SignMomentum, reduces=True), wrap=lambda model: model)
    assert_equal(rankwise.verify(run, 2))


def test_weights_may_be_updated_by_hand():
    def by_hand(rate):
        model = DistributedDataParallel(mlp())
        torch.manual_seed(rank())
        for step in range(3):
            classify(model, own_batch(step)).backward()
            with torch.no_grad():
                for weight in model.parameters():
                    weight.add_(weight.grad, alpha=-rate if is_parallel() else -0.1)
            model.zero_grad()

    assert_equal(rankwise.verify(partial(by_hand, 0.1), 2))
    finding = root_of(rankwise.verify(partial(by_hand, 0.3), 2))
    assert (finding.kind, finding.factor) == ("update", 3)


def test_a_rate_may_depend_on_the_world_size_only_if_the_batch_does():
    def optimizer(weights):
        return optim.AdamW(weights, 1e-3 * world())

    report = rankwise.verify(partial(train, optimizer=optimizer), 2)
    assert_equal(report)
    assert "0.002 in step 1, where its own was 0.001" in report.notes[0]
    finding = root_of(rankwise.verify(partial(train, batch=shared_batch, optimizer=optimizer), 2))
    assert finding.mistake == "setting"
    assert "lr = 0.002" in finding.detail


def test_a_batch_of_the_same_size_fixes_the_rate_whatever_its_rows():
    def noisy(step):
        x, y = shared_batch(step)
        return x + torch.randn_like(x), y

    run = partial(train, optimizer=lambda weights: optim.AdamW(weights, 1e-3 * world()))
    assert root_of(rankwise.verify(partial(run, batch=noisy), 2)).mistake == "setting"


def test_a_rate_must_be_the_same_on_all_ranks():
    run = partial(train, optimizer=lambda weights: optim.AdamW(weights, 1e-3 * (1 + rank())))
    assert root_of(rankwise.verify(run, 2)).ranks == [1]


def test_clipping_is_judged_apart_from_the_gradients():
    def clip(limit):
        def before_step(model, optimizer, step):
            nn.utils.clip_grad_norm_(model.parameters(), limit if is_parallel() else 0.1)

        return partial(train, before_step=before_step)

    assert_equal(rankwise.verify(clip(0.1), 2))
    finding = root_of(rankwise.verify(clip(0.2), 2))
    assert (finding.kind, finding.mistake) == ("grad_norm", "clipping")
    assert "test_updates.py" in finding.where


def test_clipping_by_hand_blames_no_innocent_gradient():
    def before_step(model, optimizer, step):
        model[0].bias.grad *= world()
        norm = torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm()
        for weight in model.parameters():
            weight.grad /= norm

    assert root_of(rankwise.verify(partial(train, before_step=before_step), 2)).name == "0.bias"


@pytest.mark.parametrize("fault", [False, True])
def test_a_moving_average_is_compared_even_if_one_rank_keeps_it(fault):
    kept = []

    def build():
        model = mlp()
        kept.append(copy.deepcopy(model).requires_grad_(False))
        return model

    def after_step(model, optimizer, step):
        if rank() == 0 and not (fault and is_parallel()):
            for slow, fast in zip(kept[0].parameters(), model.parameters(), strict=True):
                slow.lerp_(fast.detach(), 0.1)

    report = rankwise.verify(partial(train, build, after_step=after_step), 2)
    if fault:
        assert (root_of(report).name, root_of(report).cause) == (
            "Sequential#2.0.weight",
            "not_updated",
        )
    else:
        assert_equal(report)
        assert "Sequential#2.0.weight on rank 1" in report.unchecked


def test_what_the_reference_makes_without_random_numbers_is_not_followed():
    def build():
        model = mlp()
        with torch.no_grad():
            model[0].weight.copy_(torch.linspace(-1, world(), 24 * 12).view(24, 12))
        return model

    finding = root_of(rankwise.verify(partial(train, build), 2))
    assert (finding.step, finding.kind, finding.name) == (0, "weight", "0.weight")


def test_weights_that_are_drawn_from_another_seed_are_followed():
    assert_equal(rankwise.verify(partial(train, lambda: torch.manual_seed(world()) and mlp()), 2))


def test_weights_may_be_broadcast_by_the_first_forward_pass():
    from torch.distributed._composable import replicate

    run = partial(train, lambda: torch.manual_seed(rank()) and mlp(), wrap=replicate)
    assert_equal(rankwise.verify(run, 2))


def test_a_network_that_never_stepped_is_listed():
    def critic_only():
        generator, critic = nn.Linear(12, 12), DistributedDataParallel(mlp())
        optimizer = optim.Adam(critic.parameters())
        torch.manual_seed(rank())
        for _ in range(3):
            critic(generator(torch.randn(8, 12)).detach()).mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    report = rankwise.verify(critic_only, 2)
    assert_equal(report)
    assert "no optimizer" in report.unchecked["the gradient of Linear#2.weight"]


def test_a_late_window_is_as_sharp_as_the_first_step():
    def late(fault):
        def before_step(model, optimizer, step):
            model[2].bias.grad *= 1 + 1e-3 * (fault and is_parallel() and step == 51)

        return partial(train, before_step=before_step, steps=60)

    assert_equal(rankwise.verify(late(False), 2, steps=(50, 52)), 1e-5)
    finding = root_of(rankwise.verify(late(True), 2, steps=(50, 52)))
    assert (finding.step, finding.name) == (51, "2.bias")


def test_a_step_that_a_scaler_skips_is_inconclusive():
    def scaled():
        model = DistributedDataParallel(mlp())
        optimizer, scaler = optim.Adam(model.parameters()), torch.GradScaler("cpu", 2.0**127)
        for step in range(3):
            scaler.scale(100 * classify(model, shared_batch(step))).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    report = rankwise.verify(scaled, 2)
    assert report.verdict == "inconclusive"
    assert "init_scale" in str(report)


def test_weights_that_cannot_be_read_are_listed():
    class Wrapped(torch.Tensor):
        @staticmethod
        def __new__(cls, inner):
            return torch.Tensor._make_wrapper_subclass(cls, inner.shape)

        def __init__(self, inner):
            self.inner = inner

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            result = func(*(a.inner if isinstance(a, cls) else a for a in args), **kwargs or {})
            return cls(result) if func is torch.ops.aten.detach.default else result

    def build():
        model = mlp()
        model[2].bias = nn.Parameter(Wrapped(model[2].bias.detach()))
        return model

    def reduce(model, optimizer, step):
        for weight in model.parameters():
            dist.all_reduce(weight.grad.div_(world()))

    run = partial(train, build, wrap=lambda model: model, before_step=reduce)
    assert_inconclusive(rankwise.verify(partial(run, optimizer=optim.SGD), 2), "2.bias", "Wrapped")
