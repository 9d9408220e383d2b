"""torchtitan's Trainer, against itself on one rank."""

from functools import partial

import pytest
from loops import assert_equal, root_of
from programs.with_torchtitan import train

import rankwise


@pytest.mark.parametrize("parallelism", ["data_parallel_shard", "tensor_parallel"])
def test_a_layout_is_equal_and_its_bug_is_named(parallelism):
    serial = partial(train, parallelism)
    assert_equal(rankwise.verify(serial, 2, steps=2))
    finding = root_of(rankwise.verify(partial(serial, bug=True), 2, reference=serial, steps=1))
    assert (finding.name, finding.factor) == ("layers.1.feed_forward.w2.weight", 2)


@pytest.mark.parametrize(
    ("parallelism", "factor"), [("pipeline_parallel", 64), ("data_parallel_replicate", 1 / 2)]
)
def test_its_own_faults(parallelism, factor):
    assert root_of(rankwise.verify(partial(train, parallelism), 2, steps=1)).factor == factor
