"""Builds the wheel, installs it elsewhere, and uses it as somebody without the checkout would."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("an install")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    # With the depth and the flags of build/dev, ccache already holds every object.
    settings = ["-Cbuild-dir=build/wheel", "-Ccmake.define.CMAKE_COMPILE_WARNING_AS_ERROR=ON"]
    subprocess.run([*pip, "wheel", *offline, *settings, "--wheel-dir", folder, ROOT], check=True)
    (wheel,) = folder.glob("*.whl")
    subprocess.run([*pip, "install", *offline, "--target", folder / "site", wheel], check=True)
    return folder / "site"


@pytest.fixture
def run(site, tmp_path):
    def run(*command):
        environment = {"PYTHONPATH": str(site), "PATH": os.defpath, "HOME": str(tmp_path)}
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
        )

    return run


def test_the_package_is_typed_and_its_plugin_is_found(site, run, tmp_path):
    assert (site / "rankwise/py.typed").exists()
    assert (site / "rankwise/_core.pyi").exists()
    (tmp_path / "test_it.py").write_text(
        "import pytest, torch, rankwise.testing\n"
        "@pytest.mark.ranks(2)\n"
        "def test_it():\n"
        f"    assert rankwise.__file__.startswith({str(site)!r})\n"
        "    rankwise.testing.assert_equal_in_group(torch.ones(3))\n"
    )
    result = run(sys.executable, "-m", "pytest", "--strict-markers")
    assert "1 passed" in result.stdout, result.stdout + result.stderr


def test_the_command_runs_and_keeps_its_exit_code(site, run):
    assert "diff" in run(site / "bin/rankwise", "--help").stdout
    assert run(site / "bin/rankwise", "diff", "absent", "too").returncode == 2


def test_another_torch_gets_a_message(site, run, tmp_path):
    stamp = site / "rankwise/torch_version.txt"
    version = stamp.read_text()
    stamp.write_text("2.0.0")
    try:
        command = run(site / "bin/rankwise", "--help")
        module = run(sys.executable, "-c", "import rankwise")
    finally:
        stamp.write_text(version)
    assert (command.returncode, module.returncode) == (2, 1)
    for result in (command, module):
        assert f"built against torch 2.0.0, but torch {version}" in result.stderr
