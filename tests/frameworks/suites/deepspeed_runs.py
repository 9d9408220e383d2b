"""DeepSpeed's runs, against plain PyTorch and against each other."""

import subprocess
from functools import partial

import pytest
from loops import assert_equal, root_of
from programs import plain, with_deepspeed
from programs.with_deepspeed import train, train_pipeline

import rankwise

ZERO = [(stage, precision) for stage in (1, 2, 3) for precision in ("fp32", "bf16")]


def against_plain(run, precision="fp32", steps=1, clip=plain.CLIP):
    reference = partial(plain.train, precision != "fp32", clip)
    return rankwise.verify(run, 2, reference=reference, steps=steps)


def assert_doubled(report):
    finding = root_of(report)
    assert (finding.step, finding.name, finding.factor) == (1, plain.DOUBLED, 2)
    assert [f.name for f in report.findings if f.kind == "gradient"] == [plain.DOUBLED]


@pytest.mark.parametrize(("stage", "precision"), [(0, "fp32"), *ZERO, (1, "bf16acc")])
def test_each_stage_is_plain_pytorch(stage, precision):
    run = partial(train, stage, precision)
    assert_equal(against_plain(run, precision, steps=2))
    assert_doubled(against_plain(partial(run, "gradient"), precision))


def test_the_reference_may_be_deepspeed_on_one_rank():
    assert_equal(rankwise.verify(partial(train, 3, "bf16", accumulate=2), 2, steps=2))


def test_weights_in_round_robin_order():
    assert_equal(against_plain(partial(train, 2, round_robin_gradients=True), steps=2))


def test_stage_1_is_stage_3():
    stage_1 = {"reference": partial(train, 1), "reference_ranks": 2, "steps": 2}
    assert_equal(rankwise.verify(partial(train, 3), 2, **stage_1))
    assert root_of(rankwise.verify(partial(train, 3, bug="gradient"), 2, **stage_1)).factor == 2


def test_a_factor_that_clipping_removes_is_still_found():
    assert root_of(against_plain(partial(train, 2, bug="loss"))).factor == 2


def test_its_own_clipping_is_judged():
    assert root_of(against_plain(partial(train, 3, bug="clipping"))).mistake == "clipping"


def test_a_setting_of_one_group_is_named():
    finding = root_of(against_plain(partial(train, 1, bug="decay")))
    assert (finding.mistake, finding.name) == ("setting", "1.norm.weight")


def test_the_pipeline_engine():
    unclipped = partial(train_pipeline, clip=100)
    assert_equal(against_plain(unclipped, steps=2, clip=100))
    assert_doubled(against_plain(partial(unclipped, "gradient"), clip=100))


def test_dropout_in_a_later_stage():
    assert_equal(rankwise.verify(partial(train_pipeline, clip=100, dropout=0.3), 2, steps=1))


def test_ranks_of_stage_3_that_have_the_same_rows():
    assert root_of(against_plain(partial(train, 3, bug="same rows"))).mistake == "duplicated_data"


def test_its_own_fault_in_a_pipelines_gradient_norm():
    assert root_of(against_plain(train_pipeline)).mistake == "clipping"


def test_its_own_fault_of_an_idle_step_without_zero():
    assert root_of(against_plain(partial(train, 0, "bf16"), "bf16")).mistake == "optimizer_state"


def test_its_launcher(tmp_path):
    with rankwise._spawn.reserved_port() as port:
        launcher = ["deepspeed", "--num_gpus=2", "--master_addr=127.0.0.1", f"--master_port={port}"]
        command = ["rankwise", "check", "--map", "--", *launcher, with_deepspeed.__file__]
        output = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert "0.weight [41, 15]\n  rank 0: [0:41, 0:15]; stores elements 0:615, steps" in output
