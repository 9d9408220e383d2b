"""Updates that are made in unusual ways, or are hard to see."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from free_runs import diff_runs
from loops import (
    assert_equal,
    classify,
    gathered,
    is_parallel,
    mine,
    mlp,
    own_batch,
    root_of,
    shared_batch,
    train,
    world,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import rankwise

pytestmark = pytest.mark.slow


def line_search(seed):
    torch.manual_seed(seed)
    model = DistributedDataParallel(mlp())
    optimizer = torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe")
    batch = [mine(torch.randn(64, 12)), mine(torch.randint(5, (64,)))]

    def closure():
        optimizer.zero_grad()
        (loss := classify(model, batch)).backward()
        dist.all_reduce(mean := loss.detach() / world())
        return mean

    for _ in range(3):
        optimizer.step(closure)


@pytest.mark.parametrize("seed", range(3))
def test_a_line_search_is_no_alarm(seed):
    report = rankwise.verify(partial(line_search, seed), 2)
    assert report.verdict != "diverged", report


def test_an_update_may_rebind_the_weights():
    def program(rate):
        model = DistributedDataParallel(mlp())
        torch.manual_seed(dist.get_rank())
        for step in range(3):
            model.zero_grad()
            classify(model, own_batch(step)).backward()
            for weight in model.parameters():
                weight.data = weight.data - rate() * weight.grad

    assert_equal(rankwise.verify(partial(program, lambda: 0.1), 2))
    assert not rankwise.verify(partial(program, lambda: 0.1 + 0.03 * dist.get_rank()), 2)


class Sliced(torch.optim.Optimizer):
    """Each rank steps its own rows, with momentum in a tensor of the whole shape."""

    def __init__(self, weights, decay=0.9):
        super().__init__(weights, {})
        self.decay = decay

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            momentum = mine(self.state[weight].setdefault("momentum", torch.zeros_like(weight)))
            momentum.mul_(self.decay).add_(mine(weight.grad))
            weight.copy_(gathered(mine(weight) - 0.1 * momentum))


@pytest.mark.parametrize("judge", [rankwise.verify, diff_runs])
def test_state_of_which_each_rank_fills_a_slice(judge):
    def program(decay):
        optimizer = partial(Sliced, decay=decay if is_parallel() else 0.9)
        train(lambda: nn.Linear(12, 6), shared_batch, optimizer=optimizer)

    assert_equal(judge(partial(program, 0.9), 2))
    assert not judge(partial(program, 0.5), 2)


def test_an_update_that_rounding_could_hide_an_error_in_is_listed():
    class Nudge(torch.optim.Optimizer):
        def __init__(self, weights, rate):
            super().__init__(weights, {})
            self.rate = rate

        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.sub_(weight.grad.sign() * weight.abs(), alpha=self.rate)

    def program(error):
        train(optimizer=partial(Nudge, rate=1e-6 * (1 + error * is_parallel())))

    assert "hides errors of over 1%" in str(rankwise.verify(partial(program, 0.05), 2))
    assert "hides errors" not in str(rankwise.verify(partial(program, 0), 2))


@pytest.mark.parametrize("judge", [rankwise.verify, diff_runs])
def test_the_gradient_of_a_plain_tensor_is_listed(judge):
    def program():
        scale = torch.ones(5, requires_grad=True)
        train(batch=shared_batch, loss=lambda model, batch: (model(batch[0]) * scale).mean())

    assert "unchecked: the gradient of an input or other plain tensor" in str(judge(program, 2))


def test_a_last_change_that_only_the_run_makes_is_no_export():
    def spoil(model, optimizer, step):
        if step == 3 and is_parallel():
            model[0].weight.data.mul_(1.01)

    root = root_of(rankwise.verify(partial(train, after_step=spoil), 2))
    assert (root.step, root.kind, root.name) == (3, "update", "0.weight")


def test_two_optimizers_that_step_one_weight_have_their_own_rates():
    def program(first_rate):
        model = DistributedDataParallel(mlp())
        rates = (first_rate() * world(), 1e-3 * world())
        optimizers = [torch.optim.Adam(model.parameters(), rate) for rate in rates]
        torch.manual_seed(dist.get_rank())
        for step in range(3):
            model.zero_grad()
            classify(model, own_batch(step)).backward()
            for optimizer in optimizers:
                optimizer.step()

    assert_equal(rankwise.verify(partial(program, lambda: 3e-4), 2))
    faulty = partial(program, lambda: 1e-3 if is_parallel() else 3e-4)
    assert root_of(rankwise.verify(faulty, 2)).mistake == "setting"


@pytest.mark.parametrize("judge", [rankwise.verify, diff_runs])
def test_a_factor_that_a_clip_by_hand_divides_out_is_listed(judge):
    def clip(model, optimizer, step):
        if not is_parallel():
            return nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        gradients = [weight.grad.mul_(2) for weight in model.parameters()]
        norm = torch.stack([gradient.norm() for gradient in gradients]).norm()
        return [gradient.mul_(0.01 / norm) for gradient in gradients]

    report = judge(partial(train, batch=shared_batch, before_step=clip), 2)
    assert "the scale of the gradients before clipping" in report.unchecked, str(report)


def test_an_average_that_moves_too_little_to_compare_is_listed():
    def program():
        model = mlp()
        average = copy.deepcopy(model).requires_grad_(False)

        def after_step(*_):
            for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
                mean.lerp_(weight.detach(), 1e-4 / world())

        optimizer = partial(torch.optim.AdamW, lr=1e-4)
        train(lambda: model, shared_batch, optimizer=optimizer, after_step=after_step)

    report = rankwise.verify(program, 2)
    assert any("slow average" in why for why in report.unchecked.values()), str(report)
