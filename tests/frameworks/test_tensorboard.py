import json
import os
import subprocess
import sys

import packages
import pytest

READ = """
import json
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
events = EventAccumulator("run/tensorboard").Reload()
tags = events.Tags()["scalars"]
print(json.dumps({tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in tags}))
"""


@pytest.mark.slow
def test_tensorboard_reads_a_run_that_was_resumed_from_an_earlier_step(tmp_path):
    def output_of(*words, **options):
        return subprocess.check_output(words, cwd=tmp_path, text=True, **options)

    train = ["rankwise", "train", "--seq-len=8", "--holdout=0.01", "--out=run"]
    output_of(*train, "--steps=4", "--save-every=2")
    earlier = min((tmp_path / "run/checkpoints").glob("*2"))
    output_of(*train, f"--resume={earlier}", "--steps=3", "--lr=0.01", "--overwrite")
    variables = os.environ | packages.environment("tensorboard")
    scalars = json.loads(output_of(sys.executable, "-c", READ, env=variables))

    lines = list(map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines()))
    for tag in ("loss", "lr", "grad_norm"):
        assert scalars[tag] == [[line["step"], pytest.approx(line[tag])] for line in lines]
    assert [step for step, _ in scalars["eval_loss"]] == [0, 3]
