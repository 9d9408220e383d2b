import pytest
import torch
from torch_releases import FSDP2_ON_CPU
from zoo.catalogue import BUGS, PROGRAMS, Zoo

QUICK = {"ddp", "tensor", "pipeline"}


def marks_of(program):
    needs = [FSDP2_ON_CPU] if program in ("fsdp", "llama_mesh_2d") else []
    return needs if program in QUICK else [*needs, pytest.mark.slow]


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    return Zoo(tmp_path_factory.mktemp("zoo"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("program", [pytest.param(name, marks=marks_of(name)) for name in PROGRAMS])
def test_an_honest_program_is_equal(zoo, program, dtype):
    report = zoo.report(program, dtype=dtype)
    assert report, report
    assert report.checked > 300
    assert report.sensitivity < (1e-5 if dtype == torch.float32 else 0.1)


@pytest.mark.parametrize(
    "bug",
    [pytest.param(b, marks=marks_of(b.program), id=f"{b.program} {b.name}") for b in BUGS],
)
def test_a_bug_is_named_in_the_step_where_it_begins(zoo, bug):
    report = zoo.report(bug.program, bug.name)
    assert report.verdict == "diverged", report
    assert bug.is_named_by(report.findings[0]), report


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_without_calibration_a_blunter_bound_still_tells_them_apart(zoo, dtype):
    honest = zoo.report("tensor", dtype=dtype, calibrate=False)
    assert honest, honest
    assert "blunter" in str(honest)
    buggy = zoo.report("tensor", "reduces both ways", dtype=dtype, calibrate=False)
    assert buggy.findings[0].factor == 2
