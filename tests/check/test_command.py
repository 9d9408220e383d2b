"""`rankwise check` on commands: launchers, manners and errors."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from rankwise._spawn import reserved_port

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
EXAMPLE = Path(__file__).parents[2] / "examples" / "data_parallel" / "train.py"

SCRIPT = """
import os, sys, time, torch, torch.distributed as dist
from torch import nn

def train(rank, world):
    dist.init_process_group("gloo", rank=rank, world_size=world)
    torch.manual_seed(rank)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 8), nn.Dropout()))
    optimizer = torch.optim.AdamW(model.parameters())
    print("the program's own output")
    for step in range(1000):
        net = model.module if "bug" in sys.argv else model
        net(torch.randn(6, 4)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if "raises" in sys.argv and rank == 1:
            raise ValueError("the program's own error")
        if "extra" in sys.argv:
            for _ in range(1 + ((rank, step) == (1, 2))):
                dist.all_reduce(torch.ones(1))
        if "stalls" in sys.argv and rank == 1:
            time.sleep(600)
        if "waits" in sys.argv:
            open(f"{os.getpid()}.pid", "w").close()
            time.sleep(600)
        if rank == 0:
            torch.save(model.state_dict(), "model.tmp")
            os.replace("model.tmp", "model.pt")
            torch.load("model.pt")

if __name__ == "__main__":
    if "spawn" in sys.argv:
        world = int(sys.argv[-1])
        torch.multiprocessing.spawn(train, (world,), world)
    else:
        rank = os.environ.get("RANK") or os.environ["OMPI_COMM_WORLD_RANK"]
        world = os.environ.get("WORLD_SIZE") or os.environ["OMPI_COMM_WORLD_SIZE"]
        train(int(rank), 2 if "two" in sys.argv else int(world))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "temporary").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "compiled"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with reserved_port() as port:
        monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
        monkeypatch.setenv("MASTER_PORT", str(port))
        yield tmp_path
    assert not list((tmp_path / "temporary").iterdir())


def check(*arguments):
    command = ["rankwise", "check", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)


def test_an_honest_run_is_equal_and_saves_no_model(folder):
    (folder / "model.pt").write_text("a real checkpoint")
    result = check("--json", "--html", "page.html", "--", *TORCHRUN, "train.py")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["verdict"] == "equal"
    assert [item["name"] for item in report["unchecked"]] == ["how the data was read and prepared"]
    assert "three times" in result.stderr.splitlines()[0]
    assert (folder / "model.pt").read_text() == "a real checkpoint"
    assert "equal" in (folder / "page.html").read_text()


@pytest.mark.slow
def test_the_references_runs_share_the_order_of_a_set(folder, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    noted = 'print(hash("word"), file=open("hashes", "a"), flush=True)\n'
    (folder / "train.py").write_text(noted + SCRIPT)
    assert check("--", *TORCHRUN, "train.py").returncode == 0
    first, second, *of_the_reference = (folder / "hashes").read_text().split()
    assert first != second
    assert len(of_the_reference) == 3 and len(set(of_the_reference)) == 1


def test_the_example_shows_its_bug():
    result = check("--", *TORCHRUN, EXAMPLE)
    assert result.returncode == 1, result.stderr
    assert "a reduction is missing" in result.stdout


def test_the_programs_own_error_is_shown():
    result = check("--", *TORCHRUN, "train.py", "raises")
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.rstrip().endswith("ValueError: the program's own error")


@pytest.mark.slow
def test_ranks_that_disagree_on_a_collective_are_explained():
    result = check("--json", "--", *TORCHRUN, "train.py", "extra")
    assert result.returncode == 1, result.stderr
    [finding] = json.loads(result.stdout)["findings"]
    assert (finding["kind"], finding["cause"], finding["ranks"]) == ("collective", "extra", [1])
    assert "all_reduce" in SCRIPT.splitlines()[int(finding["where"].split(":")[1]) - 1]


def test_a_run_that_hangs_is_ended_and_explained():
    result = check("--timeout", 1, "--", *TORCHRUN, "train.py", "stalls")
    assert result.returncode == 1, result.stderr
    assert result.stdout.startswith("fault: absent (rank 1)")
    assert "raise --timeout" in result.stdout


def test_an_interrupt_leaves_no_process(folder):
    command = ["rankwise", "check", "--", *TORCHRUN, "train.py", "waits"]
    # A shell's background job begins with the signal ignored.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, preexec_fn=heed) as process:
        while len(list(folder.glob("*.pid"))) < 2 and process.poll() is None:
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
    assert process.returncode == -signal.SIGINT
    for file in folder.glob("*.pid"):
        with pytest.raises(ProcessLookupError):
            os.kill(int(file.stem), 0)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "after two dashes"),
        (["--steps", "5:2", "--", "true"], "such as 50:52"),
        (["--accept", "all", "--", "true"], "batch_statistics"),
        (["--reference", "'open", "--", "true"], "not closed"),
        (["--keep", ".", "--", "true"], "not empty"),
        (["--", "no-such-launcher"], "No such file"),
        (["--", "true"], "ended before step 1"),
    ],
)
def test_bad_input_is_refused_with_its_remedy(arguments, words):
    result = check(*arguments)
    assert result.returncode == 2
    assert words in result.stderr


@pytest.mark.slow
def test_a_program_that_starts_its_own_ranks_needs_a_reference():
    spawn = [sys.executable, "train.py", "spawn"]
    result = check("--", *spawn, 2)
    assert result.returncode == 2
    assert "rankwise check --reference" in result.stderr
    reference = ["--reference", shlex.join([*spawn, "1"]), "--"]
    assert check(*reference, *spawn, 2).returncode == 0
    assert check(*reference, *spawn, "bug", 2).returncode == 1


@pytest.mark.slow
def test_a_world_size_in_the_code_is_refused_rather_than_waited_for():
    result = check("--", *TORCHRUN, "train.py", "two")
    assert result.returncode == 2
    assert "still asks for 2 ranks" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["mpirun", "module", "shell"])
def test_any_launcher(launcher, folder):
    if launcher == "mpirun" and not shutil.which("mpirun"):
        pytest.skip("needs mpirun")
    (folder / "run.sh").write_text(f"cd temporary/..\n{shlex.join(TORCHRUN)} train.py $1 | cat\n")
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2"]
    command = {
        "mpirun": [*mpirun, sys.executable, "train.py"],
        "module": [*TORCHRUN, "-m", "train"],
        "shell": ["sh", "run.sh"],
    }[launcher]
    result = check("--", *command, "bug")
    assert result.returncode == 1, result.stderr
    assert "unreduced, on ranks 0 and 1" in result.stdout


ADAPTOR = """
import rankwise

@rankwise.adaptor("torch.nn.modules.linear.Linear")
def rename(layer, state):
    state.name(layer, "renamed")
"""


@pytest.mark.slow
def test_an_adaptor_comes_from_a_file_and_shows_in_the_map(folder):
    (folder / "adaptor.py").write_text(ADAPTOR)
    result = check("--adaptor=adaptor.py", "--map", "--json", "--", *TORCHRUN, "train.py")
    first = json.loads(result.stdout)["map"][0]
    assert (first["name"], first["shape"]) == ("renamed.weight", [8, 4])
    assert [(part["rank"], part["stepped"]) for part in first["parts"]] == [
        (0, [0, 32]),
        (1, [0, 32]),
    ]


@pytest.mark.slow
def test_a_late_window_stores_nothing_before_it(folder):
    result = check("--steps", "50:51", "--keep", "kept", "--", *TORCHRUN, "train.py")
    assert "in steps 50 to 51" in result.stdout, result.stderr
    lines = map(json.loads, (folder / "kept/candidate/rank-1.jsonl").read_text().splitlines())
    assert {line["step"] for line in lines if "step" in line} == {49, 50, 51}


@pytest.mark.slow
def test_a_check_that_the_disk_cannot_hold_is_refused_before_it_trains():
    result = check("--steps", "999999999", "--", *TORCHRUN, EXAMPLE)
    assert result.returncode == 2
    assert "GB free" in result.stderr


@pytest.mark.slow
def test_recording_follows_the_ranks_that_a_program_spawns(folder):
    (folder / "train.py").write_text(SCRIPT.replace("range(1000)", "range(2)"))
    run = [sys.executable, "-m", "rankwise.run", "--record", "run", "--float64", "-m", "train"]
    subprocess.run([*run, "spawn", "2"], check=True, timeout=120)
    for rank in (0, 1):
        manifest = (folder / f"run/rank-{rank}/manifest.jsonl").read_text()
        assert '"finished":2' in manifest
        assert "F64" in manifest
