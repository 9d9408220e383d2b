"""Recordings of gradients that are clipped."""

from functools import partial

import pytest
import torch.distributed as dist
from free_runs import diff_runs
from regression import loss_of, regressor
from torch import nn, optim


def clip_by_layer(order, limits=(0.05, 0.1), is_reduced_first=True):
    model = regressor()
    optimizer = optim.AdamW(model.parameters())
    for _ in range(3):
        loss_of(model).backward()
        for layer, limit in order(list(zip(model[::2], limits, strict=True))):
            if not is_reduced_first:
                nn.utils.clip_grad_norm_(layer.parameters(), limit)
            for weight in layer.parameters():
                dist.all_reduce(weight.grad.div_(dist.get_world_size()))
            if is_reduced_first:
                nn.utils.clip_grad_norm_(layer.parameters(), limit)
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("limits", [(0.05, 0.1), (0.05, 0.05)])
def test_layers_may_be_clipped_in_another_order(limits):
    run, reference = (partial(clip_by_layer, order, limits) for order in (reversed, list))
    report = diff_runs(run, 2, reference=reference)
    assert report and not report.unchecked, str(report)


def test_a_clip_before_the_reduction_is_named_though_it_does_not_bite():
    report = diff_runs(partial(clip_by_layer, reversed, (5, 5), is_reduced_first=False), 2)
    assert "a reduction is missing before the clip" in report.findings[0].detail
