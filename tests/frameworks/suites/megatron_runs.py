"""Megatron-Core's layouts, against the same program on one rank."""

from dataclasses import replace

import pytest
from loops import assert_equal, root_of
from programs.with_megatron import Job

import rankwise

LAST = "decoder.layers.1"
DOUBLED = f"{LAST}.mlp.linear_fc2.weight"


def checked(job, steps):
    serial = replace(job, tp=1, pp=1, ep=1, sp=False, bug="")
    ranks = max(2, job.tp * job.pp)
    return rankwise.verify(job.train, ranks, reference=serial.train, steps=steps)


CASES = {
    "data": (Job(), "gradient", DOUBLED),
    "tensor": (Job(tp=2), "gradient", DOUBLED),
    "sequence": (Job(tp=2, sp=True), "unsummed norm", f"{LAST}.pre_mlp_layernorm.weight"),
    "pipeline": (Job(pp=2, deallocate=True), "gradient", DOUBLED),
    "tied": (Job(pp=2, tied=True), "unsummed embedding", "embedding.word_embeddings.weight"),
    "experts": (
        Job(ep=2, experts=4),
        "gradient",
        f"{LAST}.mlp.experts.local_experts.3.linear_fc2.weight",
    ),
    "distributed optimizer": (Job(distributed_optimizer=True), "gradient", DOUBLED),
    "master weights": (Job(bf16=True), "stale", DOUBLED),
    "sharded masters": (Job(bf16=True, distributed_optimizer=True), "stale", DOUBLED),
    "all at once": (Job(tp=2, pp=2, sp=True, distributed_optimizer=True), "gradient", DOUBLED),
}


@pytest.mark.parametrize(("job", "bug", "name"), CASES.values(), ids=CASES)
def test_a_layout_is_equal_and_its_bug_is_named(job, bug, name):
    assert_equal(checked(job, 2))
    finding = root_of(checked(replace(job, bug=bug), 1))
    assert (finding.step, finding.name) == (1, name)
    assert finding.factor == 2 or bug != "gradient"


def test_experts_that_are_drawn_on_the_cpu_from_one_seed():
    finding = root_of(checked(Job(ep=2, experts=4, bug="one seed"), 1))
    assert finding.step == 0 and "one seed" in finding.detail
