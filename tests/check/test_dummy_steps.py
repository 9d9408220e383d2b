"""torch's checkpoint helpers step an optimizer that has no state, as plain SGD never has."""

import copy
from functools import partial

import pytest
from free_runs import diff_runs
from loops import assert_equal, classify, is_parallel, mlp, root_of, shared_batch, train
from torch import optim
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

import rankwise

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("compare", [rankwise.verify, diff_runs], ids=["check", "diff"]),
]


def saving(who_saves, factor=1):
    def spoil(model, optimizer, step):
        model[2].bias.grad *= factor if step == 3 and is_parallel() else 1

    def save(model, optimizer, step):
        if who_saves():
            get_state_dict(model, optimizer)

    sgd = partial(optim.SGD, lr=0.05)
    train(batch=shared_batch, optimizer=sgd, before_step=spoil, after_step=save, steps=4)


def test_the_ranks_alone_may_save_after_each_step(compare):
    assert_equal(compare(partial(saving, is_parallel), 2))


def test_saving_takes_none_of_the_checked_steps(compare):
    finding = root_of(compare(partial(saving, lambda: True, factor=2), 2))
    assert (finding.step, finding.name) == (3, "2.bias")


def test_the_ranks_may_load_their_state_into_a_new_optimizer(compare):
    def run():
        model = DistributedDataParallel(mlp())
        optimizer = optim.AdamW(model.parameters())
        for step in range(4):
            classify(model, shared_batch(step)).backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == 0 and is_parallel():
                weights, state = copy.deepcopy(get_state_dict(model, optimizer))
                optimizer = optim.AdamW(model.parameters())
                set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)

    assert_equal(compare(run, 2))
