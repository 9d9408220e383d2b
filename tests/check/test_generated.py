"""A slice of what `./dev bench detection` tries by the thousand."""

import pytest
from generated import trials
from torch_releases import FSDP2_ON_CPU

pytestmark = FSDP2_ON_CPU


@pytest.mark.parametrize("seed", range(8))
def test_no_honest_run_is_diverged(seed):
    trial = trials.honest(seed)
    assert trial.report, str(trial)


@pytest.mark.parametrize("seed", range(100, 112))
def test_no_fault_above_the_sensitivity_is_equal(seed):
    trial = trials.faulty(seed)
    assert not trial.is_false, str(trial)
