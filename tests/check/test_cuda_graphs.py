"""A graph's capture, emulated: from its start, reading a tensor or a generator fails."""

import pytest
import torch
import torch.nn.functional as F
from loops import assert_equal, mlp, train

import rankwise
from rankwise import _core
from rankwise._check import draws


def begin_capture(graph):
    _core.Tensor.__init__ = draws.state_of = torch.get_rng_state = None


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", begin_capture)
    for owner, name in ((_core.Tensor, "__init__"), (draws, "state_of"), (torch, "get_rng_state")):
        monkeypatch.setattr(owner, name, getattr(owner, name))


def captured_after(last):
    def after_step(model, optimizer, step):
        if step == last:
            torch.cuda.CUDAGraph.capture_begin(None)

    def program():
        after_step(None, None, 0)
        train(lambda: mlp(torch.nn.Dropout()), after_step=after_step)

    return program


def test_a_check_covers_the_steps_before_a_capture():
    report = rankwise.verify(captured_after(2), 2)
    assert_equal(report)
    assert "CUDA graph" in report.unchecked["the steps after step 2"]


def test_a_capture_before_the_first_step_is_refused():
    with pytest.raises(rankwise.Error, match="turn graphs off"):
        rankwise.verify(captured_after(0), 2)


def test_a_recording_ends_at_a_capture(tmp_path):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    with rankwise.record(tmp_path):
        for step in (1, 2):
            if step == 2:
                torch.cuda.CUDAGraph.capture_begin(None)
            F.mse_loss(model(torch.ones(3, 12)), torch.ones(3, 5)).backward()
            optimizer.step()
    manifest = (tmp_path / "rank-0" / "manifest.jsonl").read_text()
    assert '"finished":1' in manifest and "the steps after step 1" in manifest
