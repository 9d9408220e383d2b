"""Files that torch.save wrote, held to safetensors files of the same tensors."""

import collections
import fractions
import os
import pickle
import zipfile

import pytest
import torch

WAYS = {
    "zip": {},
    "protocol 4": {"pickle_protocol": 4},
    "protocol 5": {"pickle_protocol": 5},
    "before torch 1.6": {"_use_new_zipfile_serialization": False},
}


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize("way", WAYS)
def test_reads_views_ties_and_subclasses(diff, save, way):
    base = torch.randn(6, 8)
    state = collections.OrderedDict(
        base=base,
        tied=base,
        turned=base.T,
        window=base[1:5:2, 3:],
        expanded=base[2].expand(4, 8),
        scalar=base[3, 3],
        empty=torch.empty(0, 3),
        parameter=torch.nn.Parameter(torch.randn(3).bfloat16()),
        subclass=torch.randn(2).as_subclass(Subclass),
        channels_last=torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    )
    plain = {name: value.detach().as_subclass(torch.Tensor) for name, value in state.items()}
    saved = save("é dir/a b.pt", state, **WAYS[way])
    diff(saved, save("b.safetensors", plain)).assert_equal(len(state) - 1)  # one is empty
    plain["window"] = plain["window"] + 1
    assert set(diff(saved, save("b.safetensors", plain)).causes) == {"window"}


def test_reads_every_dtype(diff, save):
    names = """float64 float32 bfloat16 float16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz
        float8_e5m2fnuz float8_e8m0fnu int64 int32 int16 int8 uint64 uint32 uint16 uint8 bool"""
    if torch.__version__ < "2.7":
        names = names.replace("float8_e8m0fnu", "")
    state = {name: (torch.rand(3, 5) * 9).to(getattr(torch, name))[1:] for name in names.split()}
    wide = {name: value.double() for name, value in state.items()}
    diff(save("a.pt", state), save("b.safetensors", wide), "--atol", 0).assert_equal(len(state))
    stored = {name: value for name, value in state.items() if "fnu" not in name}
    stored["complex"] = torch.randn(4, 3, dtype=torch.complex64).T
    diff(save("a.pt", stored), save("b.safetensors", stored), "--exact").assert_equal(len(stored))


@pytest.mark.parametrize("way", WAYS)
def test_compares_nested_optimizer_state_and_plain_values(diff, save, way):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(5, 3)).square().sum().backward()
    optimizer.step()
    state = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "schedule": torch.optim.lr_scheduler.MultiStepLR(optimizer, [5]).state_dict(),
        "extras": [b"\xff\x00", {2, 1}, 2**70, torch.Size([2]), torch.int8, torch.device("cpu")],
        "note": "first",
    }
    first = save("a.pt", state)
    diff(first, save("b.pt", state, **WAYS[way])).assert_equal(7 + 4 * 3)
    state["optimizer"]["param_groups"][0]["lr"] = 0.5
    state["optimizer"]["state"][1]["exp_avg"][0] += 1
    state["extras"][2] += 1
    state["note"] = "second"
    outcome = diff(first, save("b.pt", state, **WAYS[way]))
    rate = "optimizer.param_groups.0.lr"
    assert set(outcome.causes) == {rate, "optimizer.state.1.exp_avg", "extras.2", "note"}
    assert outcome.finding(rate)["detail"] == "is 0.5 where the reference has 0.001"
    state["optimizer"]["state"] = {}
    assert diff(first, save("b.pt", state)).causes["optimizer.state.0.exp_avg"] == "missing"


def test_runs_no_code_and_reports_what_it_does_not_know(diff, save, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    state = {"w": torch.ones(2), "payload": Payload(), "ratio": fractions.Fraction(1, 3)}
    state |= {"sparse": torch.eye(2).to_sparse(), "conjugate": torch.tensor([1j]).conj()}
    path = save("a.pt", state)
    outcome = diff(path, path)
    assert not (tmp_path / "ran").exists()
    assert (outcome.code, outcome.report["checked"]) == (3, 1)
    for name in list(state)[1:]:
        assert f"not compared: {name}" in outcome.notes
    diff(path, path, "--ignore", "[!w]*").assert_equal(1)


def test_a_tie_that_safetensors_cannot_store_is_followed(diff, save):
    w = torch.randn(4, 2)
    tied = save("a.pt", {"encoder": w, "decoder": w})
    diff(tied, save("b.safetensors", {"encoder": w})).assert_equal(2)
    assert diff(tied, save("b.pt", {"encoder": w})).causes == {"decoder": "missing"}


def test_names_that_spell_the_same_are_both_compared(diff, save):
    def state(value):
        return {"a.b": torch.ones(1), "a": {"b": torch.tensor([value])}}

    assert set(diff(save("a.pt", state(1.0)), save("b.pt", state(2.0))).causes) == {"a.b#2"}


def rezipped(path, change=lambda name, data: data, **options):
    target = path.with_name("rezipped.pt")
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(target, "w", **options) as new:
        for name in old.namelist():
            if (data := change(name, old.read(name))) is not None:
                new.writestr(name, data)
    return target


def test_reads_zip64(diff, save, monkeypatch):
    path = save("a.pt", {"w": torch.randn(9)})
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 1)
    diff(path, rezipped(path)).assert_equal(1)


def test_damage_is_named(diff, save, tmp_path):
    path = save("a.pt", {"w": torch.randn(900)})

    def storage(change):
        return rezipped(path, lambda name, data: change(data) if name.endswith("/0") else data)

    diff(path, storage(lambda data: data[:-4])).assert_refused("rezipped.pt", '"w"', "not fit")
    diff(path, storage(lambda data: None)).assert_refused("rezipped.pt", '"w"', "lacks")
    diff(path, rezipped(path, compression=zipfile.ZIP_DEFLATED)).assert_refused("compressed")
    legacy = save("old.pt", {"w": torch.randn(900)}, **WAYS["before torch 1.6"])
    for data, words in [
        (path.read_bytes()[:2000], ["truncated"]),
        (legacy.read_bytes()[:2000], ["truncated", '"w"']),
        (pickle.dumps({"w": 1}), ["plain pickle"]),
        (b"GGUF\3\0\0\0", ["GGUF"]),
        (b"<html>", ["HTML"]),
        (b"version https://git-lfs.github.com/spec/v1\n", ["Git LFS"]),
        (b"", ["empty"]),
    ]:
        (tmp_path / "bad.pt").write_bytes(data)
        diff(path, tmp_path / "bad.pt").assert_refused("bad.pt", *words)


def test_small_files_that_stand_for_huge_ones_are_refused(diff, save):
    cycle = []
    cycle.append(cycle)
    doubling = []
    for _ in range(50):
        doubling = [doubling, doubling]
    for state, words in [
        (cycle, "contains itself"),
        (doubling, "the limit"),
        (torch.ones(1).expand(2**40), "repeated elements"),
    ]:
        path = save("a.pt", state)
        diff(path, path).assert_refused("a.pt", words)
