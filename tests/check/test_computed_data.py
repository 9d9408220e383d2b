"""What a program computes from its rows or with its models is not followed as data."""

import random
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from loops import (
    assert_equal,
    assert_inconclusive,
    classify,
    mlp,
    rank,
    root_of,
    shared_batch,
    train,
    world,
)
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, default_collate

import rankwise


def tokens(rows, step):
    return torch.randn(rows, 6, 12), torch.randint(-2, 5, (rows, 6)).clamp(min=-1)


@pytest.mark.parametrize(
    ("as_vector", "rows"),
    [
        (lambda count: count.view(1), 4),
        (lambda count: count.view(1), 1),
        (lambda count: torch.tensor([count.item()]), 4),
    ],
    ids=["viewed", "as long as the batch", "through python"],
)
def test_a_token_count_that_has_a_dimension(as_vector, rows):
    def run(ranks):
        def loss(model, batch):
            count = as_vector((batch[1] >= 0).sum())
            dist.all_reduce(count)
            total = F.cross_entropy(model(batch[0]).mT, batch[1], ignore_index=-1, reduction="sum")
            return total * ranks() / count

        train(batch=partial(tokens, rows), loss=loss)

    assert_equal(rankwise.verify(partial(run, world), 2))
    assert root_of(rankwise.verify(partial(run, lambda: world() ** 2), 2)).factor == 2


def test_a_coefficient_that_is_scheduled_too_fast():
    def run(speed):
        def loss(model, batch):
            logits, coefficient = model(batch[0]), torch.tensor([batch[2] * speed() / 10])
            return F.cross_entropy(logits, batch[1]) + coefficient * logits.square().mean()

        train(batch=lambda step: (torch.randn(8, 12), torch.randint(5, (8,)), step), loss=loss)

    assert_equal(rankwise.verify(partial(run, lambda: 1), 2))
    assert root_of(rankwise.verify(partial(run, world), 2)).kind == "gradient"


def test_class_weights_that_are_counted_in_each_batch():
    def run(share):
        def loss(model, batch):
            share(counts := batch[1].bincount(minlength=5))
            losses = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
            return (losses * (1 / (counts + 1))[batch[1]]).mean()

        train(loss=loss)

    assert_equal(rankwise.verify(partial(run, dist.all_reduce), 2))
    assert root_of(rankwise.verify(partial(run, partial(dist.broadcast, src=0)), 2)).step == 1
    assert_inconclusive(rankwise.verify(partial(run, lambda counts: None), 2), "the table")


def test_what_all_ranks_draw_alike_needs_no_row_for_each_example():
    def loss(model, batch):
        weights = torch.rand(5, generator=torch.Generator().manual_seed(batch[2] + world()))
        return F.cross_entropy(model(batch[0]), batch[1], weights, reduction="none").mean()

    def batch(step):
        return torch.randn(8, 12), torch.randint(5, (8,)), step

    assert_equal(rankwise.verify(partial(train, batch=batch, loss=loss), 2))


def test_negatives_that_python_draws_for_all_ranks():
    def loss(model, batch):
        classes = torch.tensor(random.Random(batch[2] + world()).sample(range(5), 3))
        return model(batch[0])[:, classes].logsumexp(1).mean()

    run = partial(train, batch=lambda step: (torch.randn(8, 12), None, step), loss=loss)
    assert_equal(rankwise.verify(run, 2))


def test_a_count_that_comes_with_the_batch_is_inconclusive():
    def run():
        data = TensorDataset(torch.randn(32, 12), torch.randint(5, (32,)))
        options = {"collate_fn": lambda rows: (*default_collate(rows), len(rows))}
        batches = iter(DataLoader(data, 4, sampler=DistributedSampler(data), **options))

        def loss(model, batch):
            return F.cross_entropy(model(batch[0]), batch[1], reduction="sum") / batch[2]

        train(batch=lambda step: next(batches), loss=loss)

    assert_inconclusive(rankwise.verify(run, 2), "a single number")


def test_a_step_along_the_gradient_of_the_input():
    def adversarial(reduction, model, batch):
        x, y = batch[0].clone().requires_grad_(), batch[1]
        plain = getattr(model, "module", model)
        (slope,) = torch.autograd.grad(F.cross_entropy(plain(x), y, reduction=reduction), x)
        return classify(model, ((x + 4 * slope).detach(), y))

    run = partial(train, batch=shared_batch)
    assert_equal(rankwise.verify(partial(run, loss=partial(adversarial, "sum")), 2))
    assert root_of(rankwise.verify(partial(run, loss=partial(adversarial, "mean")), 2)).step == 1


class Centre(nn.Module):
    """The running mean of a SyncBatchNorm."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(24))

    def forward(self, x):
        dist.all_reduce(total := x.mean(0))
        self.mean.lerp_(total / world(), 0.1)
        return x


def test_what_a_teacher_with_dropout_computes_is_listed():
    def run():
        teacher = mlp(nn.Sequential(nn.Dropout(), Centre())).requires_grad_(False)

        def loss(model, batch):
            with torch.no_grad():
                target = teacher(batch[0])
            return F.mse_loss(model(batch[0]), target)

        train(loss=loss)

    report = rankwise.verify(run, 2)
    assert_equal(report)
    assert any(name.startswith("what a model computed") for name in report.unchecked)
    assert "Sequential#2.1.1.mean" in report.unchecked


def test_labels_that_are_sampled_from_the_model_are_listed():
    def loss(model, batch):
        logits = model(batch[0])
        return F.cross_entropy(logits, logits.detach().softmax(1).multinomial(1)[:, 0])

    report = rankwise.verify(partial(train, loss=loss), 2)
    assert_equal(report)
    assert any(name.startswith("what a model computed") for name in report.unchecked)


def test_ranks_that_draw_from_one_seed_are_listed():
    def run(seed):
        def batch(step):
            torch.manual_seed(seed() + 10 * step)
            return shared_batch(step)

        train(lambda: mlp(nn.Dropout()), batch)

    listed = "whether random numbers are independent"
    assert listed in rankwise.verify(partial(run, lambda: 0), 2).unchecked
    assert listed not in rankwise.verify(partial(run, rank), 2).unchecked


def test_outputs_may_be_gathered_into_a_tensor_of_the_default_dtype():
    def loss(model, batch):
        logits = model(batch[0])
        gathered = torch.empty(len(logits) * world(), 5)
        dist.all_gather_into_tensor(gathered, logits.detach())
        return F.cross_entropy(logits - gathered.mean(0), batch[1])

    assert_equal(rankwise.verify(partial(train, loss=loss), 2))


@pytest.mark.parametrize("take", ["looked up", "sliced"])
def test_the_wrong_part_of_gathered_weights(take):
    def run(part):
        x, y, priority = torch.randn(64, 12), torch.randint(5, (64,)), torch.rand(64)
        generator, count = torch.Generator().manual_seed(1), 16 // world()

        def loss(model, step):
            first = 16 * step + count * rank()
            rows = slice(first, first + count)
            rows = torch.randperm(64, generator=generator)[rows] if take == "looked up" else rows
            own = priority[rows]
            parts = [torch.empty_like(own) for _ in range(world())]
            dist.all_gather(parts, own)
            weights = (torch.cat(parts) / torch.cat(parts).max()).chunk(world())[part()]
            return (weights * F.cross_entropy(model(x[rows]), y[rows], reduction="none")).mean()

        train(batch=lambda step: step, loss=loss)

    assert_equal(rankwise.verify(partial(run, rank), 2))
    assert_inconclusive(rankwise.verify(partial(run, lambda: 0), 2), "do not belong")
