"""Updates that search along a line, or that give a weight new memory."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from loops import assert_equal, classify, mine, mlp, own_batch, world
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
