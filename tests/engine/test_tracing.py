"""The engine's own traces, explained."""

import json
import subprocess

import pytest


@pytest.mark.parametrize(
    ("layout", "backend"),
    [
        ("dp=2,pp=2,tp=2", "gloo"),
        *[
            pytest.param(layout, "threads", marks=pytest.mark.slow)
            for layout in [
                "dp=3,zero=1,overlap=1",
                "dp=4,zero=1,zero_group=2",
                "pp=2,chunks=2,microbatches=4,overlap=1",
                "pp=3,tp=2,schedule=gpipe,scatter=1",
                "dp=2,tp=3,sp=1",
                "pp=2,tp=4,mode=2d",
                "tp=8,mode=2.5d,depth=2",
                "tp=8,mode=3d",
            ]
        ],
    ],
)
def test_the_engine_raises_no_alarm(layout, backend, tmp_path):
    run = ["--steps=2", "--seq-len=8", "--batch=12", "--save-every=1", "--out", tmp_path / "out"]
    options = ["--layout", layout, "--backend", backend, "--trace", tmp_path / "log"]
    subprocess.run(["rankwise", "train", *run, *options], check=True)
    report = json.loads(
        subprocess.check_output(["rankwise", "explain", tmp_path / "log", "--json"])
    )
    assert (report["verdict"], report["notes"]) == ("ok", [])
    assert report["checked"] > 10
