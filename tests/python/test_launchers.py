"""Python finds its rank in a launcher's variables, as the engine does."""

import os
import subprocess
import sys

import pytest

from rankwise._rank import rank_and_world

SRUN = {"SLURM_PROCID": "2", "SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "4"}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "3"}


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch: pytest.MonkeyPatch) -> None:
    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_", "PMI_", "MPI_", "RANK", "WORLD_SIZE", "LOCAL_")):
            monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        pytest.param({}, None, id="alone"),
        pytest.param({"RANK": "5", "WORLD_SIZE": "8"}, (5, 8), id="torchrun"),
        pytest.param(OPEN_MPI, (1, 3), id="Open MPI"),
        pytest.param(
            {"PMI_RANK": "3", "PMI_SIZE": "6", "MPI_LOCALNRANKS": "2"}, (3, 6), id="MPICH"
        ),
        pytest.param(SRUN, (2, 4), id="srun"),
        pytest.param({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, None, id="batch script"),
        pytest.param(SRUN | OPEN_MPI, (1, 3), id="mpirun under srun"),
        pytest.param(SRUN | {"RANK": "5", "WORLD_SIZE": "8"}, (5, 8), id="torchrun under srun"),
    ],
)
def test_the_rank_is_the_innermost_launchers(
    variables: dict[str, str], expected: tuple[int, int] | None, monkeypatch: pytest.MonkeyPatch
) -> None:
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert rank_and_world() == expected


def test_an_interactive_shell_is_no_rank_but_the_tasks_that_it_starts_are() -> None:
    program = (
        "import os; from rankwise._core import launched_rank\n"
        "print(launched_rank())\n"
        "os.open(os.ttyname(os.openpty()[1]), os.O_RDWR)  # becomes this session's terminal\n"
        "print(launched_rank(), flush=True)\n"
        "os._exit(0)"
    )
    result = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | SRUN | {"SLURM_PTY_PORT": "40123"},
        start_new_session=True,
        stdout=subprocess.PIPE,
        text=True,
    )
    assert result.stdout.splitlines() == ["(2, 4)", "None"]
