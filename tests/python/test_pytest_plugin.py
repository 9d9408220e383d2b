import pytest

from rankwise import _torch

pytest_plugins = ["pytester"]

# pytester forgets the modules that a run imported, and torch's compiler cannot be imported twice.
_torch.import_compiler()

SUITE = """
import time
import unittest

import pytest
import torch.distributed as dist

@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("word", ["a"])
def test_passes(tmp_path, word):
    (tmp_path / f"{word}{dist.get_rank()}").touch()
    dist.barrier()
    assert len(list(tmp_path.iterdir())) == dist.get_world_size()

@pytest.mark.ranks(3)
def test_fails_on_one_rank():
    assert dist.get_rank() * 10 != 20
    dist.barrier()

@pytest.mark.ranks(2)
def test_skips():
    pytest.skip("no reason")

@pytest.mark.ranks(2, timeout=0.5)
def test_hangs():
    time.sleep(600)

@pytest.mark.ranks(2)
class TestMarkedClass:
    def test_method(self):
        assert dist.get_world_size() == 2

class Case(unittest.TestCase):
    @pytest.mark.ranks(2)
    def test_unittest_fails_on_one_rank(self):
        self.assertEqual(dist.get_rank(), 0)

def test_unmarked():
    assert not dist.is_initialized()
"""


@pytest.fixture
def run(pytester):
    def run(suite):
        pytester.makepyfile(suite)
        return pytester.runpytest_inprocess("-p", "pytest_rankwise", "--strict-markers")

    return run


def test_marked_tests_run_on_ranks_and_fail_with_the_ranks_traceback(run):
    result = run(SUITE)
    result.assert_outcomes(passed=4, failed=3, skipped=1)
    result.stdout.fnmatch_lines(
        [
            "rank 2 failed:",
            "*in test_fails_on_one_rank",
            "AssertionError: assert (2 * 10) != 20",
            "timed out after 0.5 s*",
            "*rank 1 failed:",
            "AssertionError: 1 != 0",
        ]
    )


FAILING_CHECK = """
import torch, torch.distributed as dist, rankwise

def train():
    model = torch.nn.Linear(4, 4)
    model(torch.randn(4, 4).chunk(dist.get_world_size())[dist.get_rank()]).square().sum().backward()
    torch.optim.SGD(model.parameters()).step()

def test():
    assert rankwise.verify(train, 2)
"""


def test_a_failed_check_shows_its_whole_finding(run):
    lines = ["*- rankwise.verify -*", "  step 1: * a reduction is missing", "  cause: unreduced*"]
    run(FAILING_CHECK).stdout.fnmatch_lines(lines)


@pytest.mark.parametrize("arguments", ["", "'2'", "2, timeuot=3"])
def test_a_wrong_mark_is_refused(run, arguments):
    result = run(f"import pytest\n@pytest.mark.ranks({arguments})\ndef test(): pass")
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["*the mark takes counts and a timeout*"])
