import contextlib
import io
import sys

import pytest
import torch
import torch.distributed as dist

import rankwise
from rankwise.testing import distributed_debug_mode


def is_tapped():
    return torch._C._dispatch_has_kernel_for_dispatch_key("c10d::allreduce_", "BackendSelect")


@contextlib.contextmanager
def printed(**options):
    with contextlib.redirect_stdout(io.StringIO()) as output, distributed_debug_mode(**options):
        yield output


@pytest.mark.ranks(3)
def test_only_a_subgroup_calls_and_its_group_is_passed_by_position():
    group = dist.new_group([1, 2])
    if (rank := dist.get_rank()) > 0:
        with printed() as output:
            line = sys._getframe().f_lineno + 1
            dist.all_reduce(torch.ones(2, 3), dist.ReduceOp.MAX, group)
        summary, frame = output.getvalue().splitlines()
        assert summary == f"[rank {rank}] all_reduce(float32 [2, 3], max) on pg#1 of ranks [1, 2]"
        assert f"{__file__}:{line} in test_only" in frame


@pytest.mark.ranks(2)
def test_calls_from_cpp_are_seen_and_can_be_chosen():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    with printed(num_stacks=0, funcs_to_patch=[dist.all_reduce, "isend"]) as output:
        model(torch.ones(4)).sum().backward()
        dist.barrier()
    assert (
        output.getvalue().partition("] ")[2]
        == "all_reduce(float32 [20], sum) on world of ranks [0, 1]\n"
    )


@pytest.mark.ranks(2)
def test_everything_is_restored_after_an_exception():
    with pytest.raises(KeyError), printed() as output:
        assert is_tapped()
        raise KeyError
    assert not is_tapped()
    with printed(enable=False) as output:
        dist.barrier()
    assert output.getvalue() == ""


def test_bad_arguments_are_refused(tmp_path):
    with (
        pytest.raises(rankwise.Error, match="print is not a collective"),
        printed(funcs_to_patch=[print]),
    ):
        pass
    (tmp_path / "file").touch()
    with (
        pytest.raises(rankwise.Error, match="cannot write a trace"),
        rankwise.trace(tmp_path / "file"),
    ):
        pass
    assert not is_tapped()
