"""Builds the wheel, and uses it as somebody without the checkout or a compiler would."""

import os
import shutil
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
OLDEST = ["python=3.10", "pytorch=2.6.0=cpu_generic*", "pip"]
FOR_TESTS = ["pytest==9.1.*", "transformers==5.9.*"]
BUILT_WITH = torch.__version__.partition("+")[0]


@dataclass
class Install:
    """A Python environment, used from a folder outside the checkout."""

    prefix: Path
    folder: Path

    def run(self, program: str, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [self.prefix / "bin" / program, *arguments],
            cwd=self.folder,
            env={"PATH": f"{self.prefix}/bin:{os.defpath}", "HOME": str(self.folder)},
            capture_output=True,
            text=True,
        )

    def output_of(self, program: str, *arguments: str | Path) -> str:
        result = self.run(program, *arguments)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def pip_install(self, *arguments: str | Path) -> None:
        # With the caller's settings for pip, but without the package that ./dev has built.
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        pip = [sys.executable, "-m", "pip", "--quiet", "--python", self.prefix / "bin/python"]
        subprocess.run([*pip, "install", "--no-compile", *arguments], env=variables, check=True)


def venv_with(wheel: Path, folder: Path) -> Install:
    install = Install(folder / "a venv", folder)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", install.prefix], check=True)
    install.pip_install("--no-deps", "--no-index", wheel)
    return install


@pytest.fixture(scope="module")
def wheel(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([ROOT / "dev", "wheel", folder], check=True)
    (wheel,) = folder.iterdir()
    return wheel


@pytest.fixture(scope="module")
def without_torch(wheel: Path, tmp_path_factory: pytest.TempPathFactory) -> Install:
    return venv_with(wheel, tmp_path_factory.mktemp("without torch"))


@pytest.fixture(scope="module")
def oldest(wheel: Path, tmp_path_factory: pytest.TempPathFactory) -> Install:
    conda = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
    if conda is None:
        pytest.skip("needs micromamba, mamba or conda, to install Python 3.10 and torch 2.6")
    folder = tmp_path_factory.mktemp("oldest")
    install = Install(folder / "env", folder)
    create = [conda, "create", "--yes", "--quiet", "--override-channels", "--channel=conda-forge"]
    subprocess.run([*create, "--prefix", install.prefix, *OLDEST], check=True)
    install.pip_install(wheel, *FOR_TESTS)
    return install


def test_one_typed_wheel_serves_every_python(wheel: Path) -> None:
    assert "-py3-none-manylinux_2_" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        assert "rankwise/py.typed" in archive.namelist()


def test_diff_explain_and_help_need_no_torch(without_torch: Install) -> None:
    assert without_torch.run("python", "-c", "import torch").returncode != 0
    for name, value in {"a": 1.0, "b": 2.0}.items():
        save_file({"weight": np.full(4, value)}, without_torch.folder / name)
    assert "explain" in without_torch.output_of("rankwise", "--help")
    codes = [without_torch.run("rankwise", "diff", "a", name).returncode for name in "abc"]
    assert codes == [0, 1, 2]

    subprocess.run(
        ["rankwise", "train", "--layout=dp=2", "--steps=1", "--trace=log"],
        cwd=without_torch.folder,
        check=True,
    )
    assert without_torch.output_of("rankwise", "explain", "log").startswith("ok")


def test_the_engine_runs_under_the_torch_that_built_it(wheel: Path, tmp_path: Path) -> None:
    install = venv_with(wheel, tmp_path)
    (site,) = install.prefix.glob("lib/python3.??/site-packages")
    (site / "torch").symlink_to(Path(torch.__file__).parent)
    assert "equal" in install.output_of("rankwise", "verify", "--layout=dp=2,tp=2", "--steps=1")


@pytest.mark.parametrize(
    ("environment", "found"), [("without_torch", "no torch"), ("oldest", "torch 2.6.0")]
)
def test_elsewhere_the_engine_says_how_to_rebuild_it(
    environment: str, found: str, request: pytest.FixtureRequest
) -> None:
    result = request.getfixturevalue(environment).run("rankwise", "verify")
    assert result.returncode == 2
    for words in (f"built against torch {BUILT_WITH}", f"has {found}", "-m pip install"):
        assert words in result.stderr


def test_installing_leaves_the_users_torch_alone(oldest: Install) -> None:
    report = "import sys, torch; print(sys.version_info[:2], torch.__version__)"
    assert oldest.output_of("python", "-c", report) == "(3, 10) 2.6.0\n"
    assert list(oldest.prefix.glob("conda-meta/pytorch-2.6.0-*"))
    assert not list(oldest.prefix.glob("lib/python3.10/site-packages/nvidia*"))


@pytest.mark.parametrize(
    "selection",
    [
        pytest.param(["-m", "not slow", "tests/python", "tests/checker"], id="quick"),
        pytest.param(
            ["-m", "not slow", "tests/check", "-k", "not generated and not diff"], id="check"
        ),
        pytest.param(["-m", "slow", "tests/python/test_explain.py"], id="hangs"),
    ],
)
def test_the_checker_passes_its_tests_under_the_oldest_torch(
    oldest: Install, selection: list[str]
) -> None:
    for name in ("tests", "examples"):
        shutil.copytree(ROOT / name, oldest.folder / name, dirs_exist_ok=True)
    shutil.copy(ROOT / "pyproject.toml", oldest.folder)
    oldest.output_of("python", "-m", "pytest", *selection)
