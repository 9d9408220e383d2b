"""rankwise.record, rankwise.run, and `rankwise diff` on what they write."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import rankwise
from rankwise._program.variants import in_float64
from rankwise._spawn import RankError, run_on_ranks

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "tensor_parallel"


def diff(*arguments):
    command = ["rankwise", "diff", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def train(steps=3, dtype=None, dropout=0.0, after=lambda step: None):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(6, 20, dtype=dtype), nn.Dropout(dropout), nn.Linear(20, 20, dtype=dtype)
    )
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(1, steps + 1):
        model(torch.randn(4, 6).to(dtype)).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        after(step)
    return model


@pytest.fixture
def serial(tmp_path):
    with rankwise.record(tmp_path / "serial"):
        train()
    return tmp_path / "serial"


def test_recording_changes_no_result_and_leaves_no_hook(tmp_path):
    call, plain = nn.Module._call_impl, train(dropout=0.5)
    with rankwise.record(tmp_path):
        recorded = train(dropout=0.5)
    assert all(map(torch.equal, plain.parameters(), recorded.parameters()))
    assert nn.Module._call_impl is call

    lines = map(json.loads, (tmp_path / "rank-0" / "manifest.jsonl").read_text().splitlines())
    last = [line for line in lines if line.get("role") == "weight"][-1]
    stored = load_file(tmp_path / "rank-0" / f"{last['file']:06}.safetensors")[last["key"]]
    assert torch.equal(stored, plain[2].bias)


def test_a_job_that_is_killed_leaves_its_finished_steps(serial, tmp_path):
    def doomed():
        with rankwise.record(tmp_path / "killed"):
            train(after=lambda step: step == 2 and os.kill(os.getpid(), signal.SIGKILL))

    with pytest.raises(RankError):
        run_on_ranks(doomed, 1)
    with (tmp_path / "killed" / "rank-0" / "manifest.jsonl").open("a") as manifest:
        manifest.write('{"role": "wei')
    result = diff(serial, tmp_path / "killed")
    assert result.returncode == 3
    assert "the candidate stops after 1 step (rank 0: it was killed" in result.stdout


def test_fewer_steps_are_equal_only_if_they_were_asked_for(serial, tmp_path):
    with rankwise.record(tmp_path / "short", steps=2):
        train()
    assert diff(serial, tmp_path / "short").returncode == 0
    for steps in (2, 0):
        with rankwise.record(tmp_path / "short"):
            train(steps)
        assert diff(serial, tmp_path / "short").returncode == 3


def test_filtered_weights_must_be_ignored_too(serial, tmp_path):
    with rankwise.record(tmp_path / "part", skip=["0.*"], activations=False):
        train()
    assert diff(serial, tmp_path / "part").returncode == 3
    assert diff(serial, tmp_path / "part", "--ignore", "0.*", "--exact").returncode == 0


def test_the_calibration_run_must_have_the_same_weights(serial, tmp_path):
    exact = tmp_path / "exact"
    with rankwise.record(exact):
        train(dtype=torch.float64)
    result = diff(serial, serial, "--calibrate", exact)
    assert result.returncode == 2
    assert "did not start from the reference's weights" in result.stderr
    assert "cannot calibrate" in diff(serial, serial, "--calibrate", serial).stderr

    with rankwise.record(exact), in_float64():
        train()
    assert diff(serial, serial, "--calibrate", exact).returncode == 0
    in_fp64 = json.loads(diff(exact, exact, "--calibrate", serial, "--json").stdout)
    assert in_fp64["verdict"] == "equal"
    assert in_fp64["sensitivity"] < 1e-13


def test_named_tensors_and_updates_by_hand(tmp_path):
    def by_hand(folder, factor=1, tells=True):
        torch.manual_seed(0)
        with rankwise.record(tmp_path / folder) as recording:
            model = nn.Linear(6, 20)
            for _ in range(2):
                output = model(torch.randn(4, 6))
                recording.add("scores", output * factor)
                output.square().mean().backward()
                if tells:
                    recording.step()
                for parameter in model.parameters():
                    parameter.data -= 0.1 * parameter.grad
                model.zero_grad()
        return diff(tmp_path / "a", tmp_path / folder)

    assert by_hand("a").returncode == 0
    assert "the output of scores is 3 times the reference" in by_hand("b", factor=3).stdout
    assert "without a torch.optim optimizer" in by_hand("c", tells=False).stdout


def test_recording_again_replaces_a_larger_job_and_keeps_other_files(serial):
    def job():
        with rankwise.record(serial):
            train()

    run_on_ranks(job, 2)
    assert "name the serial run first" in diff(serial, serial).stderr
    (serial / "rank-0" / "notes.txt").write_text("mine")
    job()
    assert sorted(path.name for path in serial.iterdir()) == ["rank-0"]
    assert (serial / "rank-0" / "notes.txt").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version":2', '"version":3', "upgrade"),
        ('"world":1', '"world":2', "has no rank-1"),
        ('"role":"loss"', '"role":7', "is damaged"),
        ('"file":0', '"file":99', "000099.safetensors"),
        ('"shape":[20,6]', '"shape":[6,20]', "as its manifest says"),
    ],
)
def test_a_damaged_recording_is_refused(serial, tmp_path, old, new, message):
    manifest = shutil.copytree(serial, tmp_path / "copy") / "rank-0" / "manifest.jsonl"
    manifest.write_text(manifest.read_text().replace(old, new))
    result = diff(serial, tmp_path / "copy")
    assert result.returncode == 2
    assert message in result.stderr


@pytest.mark.parametrize("version", [1, 2])
def test_each_version_stays_readable(version):
    fixture = ROOT / "tests" / "fixtures" / f"recording-v{version}"
    report = json.loads(diff(fixture / "serial", fixture / "parallel", "--json").stdout)
    assert (report["findings"][0]["name"], report["findings"][0]["factor"]) == ("weight", 2)


def test_zeroed_bytes_fail_their_checksum(serial, tmp_path):
    for file in shutil.copytree(serial, tmp_path / "copy").rglob("*.safetensors"):
        file.write_bytes(file.read_bytes()[:-8] + bytes(8))
    result = diff(serial, tmp_path / "copy")
    assert result.returncode == 2
    assert "checksum" in result.stderr


def test_a_recording_that_is_compared_with_itself_gets_a_warning(serial):
    assert "compared with itself" in diff(serial, serial).stdout


def test_a_wrapper_subclass_is_listed_rather_than_read(tmp_path):
    from torch.testing._internal.two_tensor import TwoTensor

    with rankwise.record(tmp_path):
        model = nn.Linear(4, 4)
        model.weight = nn.Parameter(TwoTensor(model.weight.data, model.weight.data.clone()))
        model(torch.ones(2, 4)).sum().backward()
    report = json.loads(diff(tmp_path, tmp_path, "--json").stdout)
    assert {"name": "weight", "why": "the values of a TwoTensor cannot be read"} in report[
        "unchecked"
    ]


def test_diff_holds_a_few_tensors_at_a_time(tmp_path):
    with rankwise.record(tmp_path, steps=1):
        model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(48)))
        model(torch.ones(2, 512)).sum().backward()
        torch.optim.Adam(model.parameters()).step()
    size = sum(file.stat().st_size for file in tmp_path.rglob("*.safetensors"))

    def peak_of(*folders):
        # A child's own peak starts from this process's, so an intermediate one takes the measure.
        script = (
            "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=sys.stderr);"
            "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
        )
        command = [sys.executable, "-S", "-c", script, "rankwise", "diff", *map(str, folders)]
        return 1024 * int(subprocess.check_output(command))

    small = ROOT / "tests" / "fixtures" / "recording-v1" / "serial"
    assert size > 240e6
    assert peak_of(tmp_path, tmp_path) - peak_of(small, small) < size / 2


def test_a_full_disk_is_said_in_one_line(tmp_path):
    (tmp_path / "train.py").write_text(
        "import resource, torch\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))\n"
        "torch.nn.Linear(64, 64)(torch.ones(64)).sum().backward()\n"
    )
    command = [sys.executable, "-m", "rankwise.run", "--record", "run", "train.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    [line] = result.stderr.splitlines()
    assert result.returncode == 2 and "Make room" in line


def test_run_is_like_python(tmp_path):
    (tmp_path / "beside.py").write_text("")
    script = tmp_path / "a script.py"
    script.write_text(
        "import beside, sys\nprint(__name__, __file__, sys.argv, sys.path[0])\nsys.exit(7)"
    )
    plain, run = (
        subprocess.run(
            [sys.executable, *prefix, script, "--", "--record", "-h"],
            capture_output=True,
            check=False,
        )
        for prefix in ([], ["-m", "rankwise.run", "--record", tmp_path / "out"])
    )
    assert (run.returncode, run.stdout) == (7, plain.stdout)


@pytest.mark.slow
def test_the_example_gets_its_report_under_torchrun_and_its_fix_works(tmp_path):
    def run(*arguments, launcher=()):
        command = [sys.executable, *launcher, "-m", "rankwise.run", "--record", *arguments]
        subprocess.run(command, cwd=tmp_path, check=True)

    def report_for(script):
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        run("parallel", script, launcher=[*torchrun, "--nproc-per-node=2"])
        return diff(tmp_path / "serial", tmp_path / "parallel", "--calibrate", tmp_path / "exact")

    run("serial", EXAMPLE / "train.py")
    run("exact", "--float64", EXAMPLE / "train.py")
    buggy = report_for(EXAMPLE / "train.py")
    print(buggy.stdout)
    assert buggy.returncode == 1
    assert buggy.stdout.splitlines()[2] in (EXAMPLE / "README.md").read_text()

    source = (EXAMPLE / "train.py").read_text()
    fixed = source.replace("self.norm(Replicate.apply(x))", "Replicate.apply(self.norm(x))")
    (tmp_path / "fixed.py").write_text(fixed)
    assert report_for("fixed.py").returncode == 0


def test_float64_reaches_a_recording_that_the_program_begins_itself(serial, tmp_path):
    call = nn.Module._call_impl
    with in_float64(), rankwise.record(tmp_path / "exact"):
        train()
    assert nn.Module._call_impl is call
    result = diff(serial, serial, "--calibrate", tmp_path / "exact")
    assert result.returncode == 0, result.stderr


def test_a_program_may_end_with_its_weights_freed(tmp_path):
    with rankwise.record(tmp_path):
        model = nn.Linear(64, 64)
        model(torch.ones(64)).sum().backward()
        for weight in model.parameters():
            weight.untyped_storage().resize_(0)
    assert diff(tmp_path, tmp_path).returncode == 0
