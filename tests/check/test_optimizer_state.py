"""Optimizer state that no later step reads is compared all the same."""

from functools import partial

import pytest
import torch
from loops import assert_equal, is_parallel, root_of, train
from torch.distributed.optim import ZeroRedundancyOptimizer

import rankwise


def sharded_adam(weights):
    if not is_parallel():
        return torch.optim.Adam(weights)
    return ZeroRedundancyOptimizer(list(weights), torch.optim.Adam)


@pytest.mark.parametrize(
    ("optimizer", "slot"),
    [
        (sharded_adam, "exp_avg"),
        (torch.optim.Adafactor, "row_var"),
        (partial(torch.optim.Adam, fused=True), "exp_avg_sq"),
    ],
)
def test_state_that_is_spoiled_after_the_last_step(optimizer, slot):
    def spoil(model, optimizer, step):
        state = getattr(optimizer, "optim", optimizer).state.get(model[0].weight)
        if state and step == 3 and is_parallel():
            state[slot] *= 1 + 2e-5

    assert_equal(rankwise.verify(partial(train, optimizer=optimizer), 2))
    finding = root_of(rankwise.verify(partial(train, optimizer=optimizer, after_step=spoil), 2))
    assert (finding.step, finding.kind, finding.name) == (3, "state", f"0.weight.{slot}")
