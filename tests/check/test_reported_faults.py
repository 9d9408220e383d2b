"""Faults from public reports, for `check` and for `diff` on recordings alike."""

from functools import partial

import pytest
import reported
from free_runs import diff_runs
from loops import root_of
from torch_releases import FSDP2_ON_CPU

import rankwise

JUDGES = pytest.mark.parametrize("judge", [rankwise.verify, diff_runs], ids=["check", "diff"])


def case(program, marks=(), **root):
    return pytest.param(program, root, marks=marks, id=program.__name__)


@JUDGES
@pytest.mark.parametrize(
    ("program", "root"),
    [
        case(reported.stale_weights, step=1, name="0.bias", cause="not_updated"),
        case(reported.local_running_mean, step=1, kind="buffer", name="1.running_mean"),
        case(reported.average_of_gathered_copies, FSDP2_ON_CPU, step=1, cause="not_updated"),
        case(reported.schedule_stepped_per_rank, step=2, mistake="setting"),
        case(reported.resumed_without_moments, kind="state"),
        case(reported.packing_under_context_parallelism, kind="activation", name="attention"),
    ],
)
def test_a_fault_is_named_and_its_fix_is_equal(program, root, judge):
    fixed = judge(partial(program, False), 2)
    assert fixed, fixed
    finding = root_of(judge(partial(program, True), 2))
    assert {field: getattr(finding, field) for field in root} == root
    assert finding.kind != "activation" or "should hold the same" not in finding.detail


@JUDGES
def test_a_doubled_gradient_is_never_equal_for_its_noise(judge):
    assert judge(partial(reported.doubled_below_noise, False), 2).verdict != "diverged"
    report = judge(partial(reported.doubled_below_noise, True), 2)
    assert not report
    assert judge is diff_runs or root_of(report).factor == 2


@pytest.mark.parametrize(
    ("program", "root"),
    [
        case(reported.decay_after_flattening, FSDP2_ON_CPU, name="0.weight", mistake="setting"),
        case(reported.loss_scales_apart, step=1, mistake="loss_scale"),
    ],
)
def test_check_names_the_mistake(program, root):
    fixed = rankwise.verify(partial(program, False), 2)
    assert fixed, fixed
    finding = root_of(rankwise.verify(partial(program, True), 2))
    assert {field: getattr(finding, field) for field in root} == root
