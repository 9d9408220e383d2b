"""What programs put into torch.save beside tensors."""

import argparse
import http
import io
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from diff_command import assert_holds
from torch import nn

protocols = pytest.mark.parametrize("protocol", [2, 4, 5])


@protocols
def test_numpy_arrays_are_tensors(save, protocol):
    values = np.random.default_rng(0).normal(size=(3, 4, 5)) * 50
    codes = ["f8", "f4", "f2", "i8", "i4", "i2", "i1", "u1", "b1", "c8"]
    arrays = {code: values.astype(code) for code in codes}
    arrays |= {"column_major": np.asfortranarray(values), "strided": values[::2, :, 1]}
    arrays |= {"turned": np.asfortranarray(values + 1j), "no_dimensions": np.array(2.5)}
    state = {name: torch.from_numpy(array.copy()) for name, array in arrays.items()}
    assert_holds(save("a.pt", arrays, pickle_protocol=protocol), state, "column_major", "--exact")


@protocols
def test_numpy_scalars_and_generators_are_compared(diff, save, protocol):
    def state(seed, loss):
        return {"rng": np.random.RandomState(seed).get_state(), "loss": loss}

    first = save("a.pt", state(0, np.float32(0.5)), pickle_protocol=protocol)
    diff(first, save("b.pt", state(0, 0.5))).assert_equal(1)
    outcome = diff(first, save("b.pt", state(1, np.float64(0.75))), "--rtol", 0.9)
    assert set(outcome.causes) == {"rng.1", "loss"}
    assert outcome.finding("loss")["detail"] == "is 0.75 where the reference has 0.5"


def test_arrays_of_other_things_are_not_compared(diff, save):
    arrays = {"text": np.array(["a"]), "objects": np.array([{}]), "big": np.ones(2, ">f4")}
    outcome = diff(*[save("a.pt", arrays | {"w": torch.ones(1)})] * 2)
    assert (outcome.code, set(outcome.unchecked)) == (3, set(arrays))


def test_an_array_that_lacks_bytes_is_named(diff, save):
    class Short:
        def __reduce__(self):
            function, arguments, (version, _, *rest) = np.ones(2).__reduce__()
            return function, arguments, (version, (3,), *rest)

    diff(*[save("a.pt", {"w": Short()})] * 2).assert_refused('"w" has 16 bytes', "needs 24")


@protocols
def test_a_namespace_is_its_attributes(diff, save, protocol):
    def state(**changes):
        fields = {"lr": 0.1, "out": Path("/runs/é"), "kind": http.HTTPStatus.OK, "empty": b""}
        return {"w": torch.ones(2), "args": argparse.Namespace(**fields | changes)}

    first = save("a.pt", state(), pickle_protocol=protocol)
    diff(first, save("b.pt", state())).assert_equal(1)
    changes = {"lr": 0.2, "out": Path("/runs/b"), "kind": http.HTTPStatus.GONE, "new": None}
    outcome = diff(first, save("b.pt", state(**changes)))
    assert set(outcome.causes) == {f"args.{name}" for name in changes}
    assert "is Path('/runs/b') where" in outcome.finding("args.out")["detail"]


def test_a_namespace_within_itself_is_not_followed(diff, save):
    arguments = argparse.Namespace(w=torch.ones(1))
    arguments.itself = arguments
    outcome = diff(*[save("a.pt", arguments)] * 2)
    assert (outcome.code, list(outcome.unchecked)) == (3, ["itself"])


@protocols
def test_a_stream_is_the_file_within_it_or_else_its_bytes(diff, save, protocol):
    def state(scale, raw):
        torch.save({"scale": torch.tensor([1.0, scale])}, inner := io.BytesIO())
        return {"saved": inner, "raw": io.BytesIO(raw)}

    first = save("a.pt", state(2.0, b"\x00\xfe"), pickle_protocol=protocol)
    diff(first, save("b.pt", state(2.0, b"\x00\xfe"))).assert_equal(2)
    outcome = diff(first, save("b.pt", state(3.0, b"\x00\xff")), "--rtol", 0.1)
    assert set(outcome.causes) == {"saved.scale", "raw"}


def test_a_module_is_its_state_dict(diff, save):
    model = nn.Sequential(nn.Linear(3, 4, bias=False), nn.Sequential(nn.BatchNorm1d(4)))
    model.register_buffer("cache", torch.ones(2), persistent=False)
    model[0].mask = torch.ones(3)
    pickled = save("a.pt", model)
    same = assert_holds(pickled, dict(model.state_dict()), "1.0.running_var")
    assert set(same.unchecked) == {"cache", "0.mask", "__dict__"}
    model.cache[0] = model[0].mask[0] = 0
    assert set(diff(pickled, save("b.pt", model)).causes) == {"cache", "0.mask"}


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="torch lacks the dtype")
def test_packed_tensors_must_have_the_same_bytes(diff, save, tmp_path):
    raw = torch.arange(200, 212, dtype=torch.uint8).view(3, 4)
    state = {"w": raw.view(torch.float4_e2m1fn_x2)}
    dcp.save(state, checkpoint_id=tmp_path / "distributed", no_dist=True)
    others = [save("a.pt", state), save("a.safetensors", state), tmp_path / "distributed"]
    for other in others:
        diff(others[0], other).assert_equal(1)
    raw[2, 1] += 1
    for other in others:
        outcome = diff(save("b.pt", state), other, "--rtol", 0.5)
        assert "worst at [2, 1]" in outcome.finding("w")["detail"]
    outcome = diff(save("b.pt", state), save("c.pt", {"w": raw}))
    assert (outcome.code, list(outcome.unchecked)) == (3, ["w"])
