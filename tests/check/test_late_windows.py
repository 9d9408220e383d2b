"""Checks that begin after step 1, by when each run has trained on its own."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from loops import assert_equal, assert_inconclusive, is_parallel, mlp, root_of, train, world
from torch import nn

import rankwise

pytestmark = pytest.mark.slow

in_late_window = partial(rankwise.verify, steps=(3, 4))


def pretrained(width, is_loaded):
    layer = nn.Linear(12, width, bias=False).requires_grad_(False)
    if is_loaded:
        layer.weight.copy_(torch.linspace(-1, 1, 12 * width).view(width, 12))
    return layer


class OnBackbone(nn.Module):
    def __init__(self, fault):
        super().__init__()
        width = 12 // world() if fault == "rates" else 12
        self.register_buffer("rates", 100 ** -(torch.arange(12) / width))
        self.backbone = pretrained(12, not (fault == "backbone.weight" and is_parallel()))
        self.head = mlp()

    def forward(self, x):
        return self.head(self.backbone((x * self.rates).sin()))


def distil(fault):
    teacher = pretrained(5, not (fault == "Linear#2.weight" and is_parallel()))

    def loss(model, batch):
        with torch.no_grad():
            target = teacher(batch[0])
        return F.mse_loss(model(batch[0]), target)

    train(partial(OnBackbone, fault), loss=loss, steps=5)


@pytest.mark.parametrize("fault", ["rates", "backbone.weight", "Linear#2.weight"])
def test_what_is_loaded_or_computed_and_never_trained_must_match(fault):
    finding = root_of(in_late_window(partial(distil, fault), 2))
    assert (finding.step, finding.name) == (2, fault)


def test_the_steps_before_are_unchecked():
    assert_equal(report := in_late_window(partial(distil, None), 2))
    assert "what was trained or drawn before step 3" in report.unchecked


def centred(is_buffer):
    model, centre = mlp(), torch.zeros(5)
    if is_buffer:
        model.register_buffer("centre", centre)
    means = []

    def loss(model, batch):
        logits = model(batch[0])
        means.append(logits.detach().mean(0))
        return F.cross_entropy(logits - centre.clone(), batch[1])

    def update_centre(model, optimizer, step):
        dist.all_reduce(mean := means.pop() / world())
        centre.lerp_(mean, 0.1)

    train(lambda: model, loss=loss, after_step=update_centre, steps=5)


def test_a_plain_tensor_that_carries_the_past_is_a_doubt_and_its_remedies_work():
    report = in_late_window(partial(centred, False), 2)
    assert_inconclusive(report, "own earlier steps", "--steps 4")
    assert_equal(rankwise.verify(partial(centred, False), 2, steps=4))
    assert_equal(in_late_window(partial(centred, True), 2))
