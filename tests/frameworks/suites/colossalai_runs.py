"""ColossalAI's plugins, against plain PyTorch or the same plugin on one rank."""

from functools import partial

import pytest
from loops import assert_equal, root_of
from programs.with_colossalai import DOUBLED, train, train_plainly

import rankwise

CASES = {
    "zero 1": {"zero": 1},
    "zero 2": {"zero": 2},
    "zero in bf16": {"zero": 1, "precision": "bf16"},
    "tensor": {"tp": 2, "vocabulary": 101},
    "sequence": {"tp": 2, "sp": "split_gather"},
    "pipeline": {"pp": 2},
    "tensor in bf16": {"tp": 2, "precision": "bf16"},
}


@pytest.mark.parametrize("options", CASES.values(), ids=CASES)
def test_a_plugin_is_equal_and_its_bug_is_named(options):
    reference = partial(train_plainly, options.get("vocabulary", 128))
    if "precision" in options:
        reference = partial(train, **options | {"tp": 1})
    assert_equal(rankwise.verify(partial(train, **options), 2, reference=reference, steps=2))
    faulty = partial(train, bug=True, **options)
    finding = root_of(rankwise.verify(faulty, 2, reference=reference, steps=1))
    assert (finding.step, finding.name, finding.factor) == (1, DOUBLED, 2)


def test_its_own_fault_in_the_ring():
    report = rankwise.verify(partial(train, tp=2, sp="ring"), 2, reference=train_plainly, steps=1)
    assert root_of(report).name == "model.layers.1.mlp.up_proj.weight"
