"""A batch's way to the model or the loss may be long, and is followed from where it begins."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from loops import assert_equal, assert_inconclusive, loaded, mine, root_of, train, world
from torch import nn

import rankwise

pytestmark = pytest.mark.slow


def scaled(x, averages):
    power = x.square().mean()
    dist.all_reduce(power)
    return x / (power / (world() if averages else 1)).sqrt()


@pytest.mark.parametrize("averages", [True, False])
def test_columns_that_are_stacked_are_no_new_batch(averages):
    def program():
        xs, ys = torch.randn(3 * 16, 12), torch.randint(5, (3 * 16,))

        def batch(step):
            x, y = (mine(table[16 * step - 16 : 16 * step]) for table in (xs, ys))
            return torch.stack(list(scaled(x, averages).unbind(1)), 1), y

        train(batch=batch)

    report = rankwise.verify(program, 2)
    assert report.verdict == ("equal" if averages else "diverged"), str(report)


def to_a_solution(model, batch, averages=True, drift=lambda x: 0):
    state = scaled(batch[0][:, :5], averages)
    for step in range(80):
        state = state + (drift(state) if step == 3 else 0.01 * state.sin())
    return F.mse_loss(model(batch[0]), state)


def test_a_target_that_a_solver_takes_many_steps_to():
    def program(averages):
        train(batch=loaded(8 * world()), loss=partial(to_a_solution, averages=averages))

    assert_equal(rankwise.verify(partial(program, True), 2))
    assert root_of(rankwise.verify(partial(program, False), 2)).kind == "gradient"


def test_a_loop_is_followed_at_the_turn_that_takes_in_a_list():
    def program():
        loss = partial(to_a_solution, drift=lambda x: torch.tensor([0.1, 0.2, 0.3, 0.4, 0.5]))
        train(batch=loaded(8 * world()), loss=loss)

    assert_equal(rankwise.verify(program, 2))


class Sorting(nn.Module):
    def __init__(self, is_sorted_at_dropout):
        super().__init__()
        self.first, self.last = nn.Linear(12, 24), nn.Linear(24, 5)
        self.is_sorted_at_dropout = is_sorted_at_dropout

    def forward(self, x):
        order = x[:, 0].argsort()
        hidden = self.first(x[order])
        if self.is_sorted_at_dropout:
            return self.last(F.dropout(hidden))[order.argsort()]
        return self.last(F.dropout(hidden[order.argsort()]))


def test_dropout_on_rows_that_the_model_has_sorted():
    def program(is_sorted_at_dropout):
        train(partial(Sorting, is_sorted_at_dropout), loaded())

    assert_inconclusive(rankwise.verify(partial(program, True), 2), "come after a sort")
    assert_equal(rankwise.verify(partial(program, False), 2))
