"""Gradients are taken when they are used, and weights as training goes on with them."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from loops import assert_equal, classify, mlp, own_batch, rank, root_of, shared_batch, train, world
from torch import nn

import rankwise


def in_one_loop(weights, divisor):
    for weight in weights:
        dist.all_reduce(weight.grad)
        weight.grad /= divisor
        weight -= 0.1 * weight.grad


def on_the_owner(weights, divisor):
    for i, weight in enumerate(weights):
        dist.reduce(weight.grad.div_(divisor), i % world())
    for i, weight in enumerate(weights):
        if i % world() == rank():
            weight.sub_(weight.grad, alpha=0.1)
        dist.broadcast(weight.data, i % world())


def all_at_once(weights, divisor):
    for weight in weights:
        dist.all_reduce(weight.grad.div_(divisor))
    torch._foreach_sub_(weights, [weight.grad for weight in weights], alpha=0.1)


@pytest.mark.parametrize("update", [in_one_loop, on_the_owner, all_at_once])
def test_an_update_by_hand_may_reduce_the_gradients_as_it_goes(update):
    def run(divisor):
        model = mlp()
        torch.manual_seed(rank())
        for step in range(3):
            model.zero_grad()
            classify(model, own_batch(step)).backward()
            with torch.no_grad():
                update(list(model.parameters()), divisor())

    report = rankwise.verify(partial(run, world), 2)
    assert_equal(report)
    assert not any(name.startswith("the gradient") for name in report.unchecked)
    finding = root_of(rankwise.verify(partial(run, lambda: 1), 2))
    assert (finding.name, finding.kind, finding.factor) == ("2.bias", "gradient", 2)


def test_one_rank_may_evaluate_on_weights_that_it_swaps_in():
    def evaluate(restores, model, optimizer, step):
        if rank() > 0 or step != 2:
            return
        kept = {name: value.clone() for name, value in model.state_dict().items()}
        model.load_state_dict({name: value / 2 for name, value in kept.items()})
        with torch.no_grad():
            model(torch.ones(2, 12))
        if restores:
            model.load_state_dict(kept)

    assert_equal(rankwise.verify(partial(train, after_step=partial(evaluate, True)), 2))
    finding = root_of(rankwise.verify(partial(train, after_step=partial(evaluate, False)), 2))
    assert (finding.step, finding.cause) == (2, "replicas_differ")


def test_a_generator_may_step_on_what_it_made_in_the_step_before():
    def run(factor):
        generator, critic = nn.Linear(4, 12), mlp(nn.Dropout())
        optimizers = {model: torch.optim.Adam(model.parameters()) for model in (generator, critic)}
        torch.manual_seed(rank())

        def step(model, loss):
            model.zero_grad()
            loss.backward()
            for weight in model.parameters():
                dist.all_reduce(weight.grad.div_(world()))
            optimizers[model].step()

        for _ in range(2):
            fake = generator(torch.randn(8, 4))
            step(critic, (critic(fake.detach()) - critic(torch.randn(8, 12))).tanh().mean())
            step(generator, -critic(fake).tanh().mean() * factor())

    assert_equal(rankwise.verify(partial(run, lambda: 1), 2))
    assert root_of(rankwise.verify(partial(run, world), 2)).step == 2


def test_ranks_that_gather_their_updates_have_swapped_nothing():
    def run():
        model = nn.utils.parametrizations.spectral_norm(nn.Linear(12, 5))
        weights = list(model.parameters())
        optimizer = torch.optim.AdamW(weights[rank() :: world()])
        for step in range(3):
            x, y = shared_batch(step)
            with torch.no_grad():
                model(x)
            model.zero_grad()
            classify(model, (x, y)).backward()
            for weight in weights:
                dist.all_reduce(weight.grad.div_(world()))
            optimizer.step()
            for i, weight in enumerate(weights):
                dist.broadcast(weight.data, i % world())

    assert_equal(rankwise.verify(run, 2))
