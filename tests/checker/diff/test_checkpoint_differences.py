"""What `rankwise diff` says about two checkpoints, whatever their format."""

import subprocess

import pytest
import torch

NARROW = [torch.bfloat16, torch.float8_e5m2] + [
    pytest.param(dtype, marks=pytest.mark.slow)
    for dtype in (torch.float32, torch.float16, torch.float8_e4m3fn)
]


@pytest.fixture
def compare(diff, save):
    def run(reference, candidate, *flags):
        return diff(save("a.safetensors", reference), save("b.safetensors", candidate), *flags)

    return run


def with_element(tensor, index, value):
    changed = tensor.clone()
    changed[index] = value
    return changed


def test_reports_every_difference_with_its_cause_worst_first(compare):
    w = torch.randn(12, 12)
    candidate = {
        "same": w,
        "doubled": w * 2,
        "qkv": torch.cat([w[4:8], w[:4], w[8:]]),
        "shuffled": w.flatten()[torch.randperm(144)].view(12, 12),
        "square": w.T,
        "rounded": w.bfloat16().float(),
        "nan": with_element(w, (1, 2), torch.nan),
        "one": with_element(w, (7, 3), 0.5),
        "padded": torch.cat([w, torch.zeros(4, 12)]),
    }
    reference = dict.fromkeys(candidate, w) | {"lost": w, "oblong": w[:5]}
    outcome = compare(reference, candidate | {"extra": w, "oblong": w[:5].T})
    assert (outcome.code, outcome.report["verdict"]) == (1, "diverged")
    assert outcome.causes == {
        "doubled": "scaled",
        "qkv": "permuted",
        "shuffled": "permuted",
        "square": "transposed",
        "oblong": "transposed",
        "rounded": "precision",
        "nan": "nonfinite",
        "one": "unknown",
        "padded": "shape",
        "lost": "missing",
        "extra": "missing",
    }
    assert outcome.finding("doubled")["factor"] == 2
    assert "1 of 144 values; worst at [7, 3]: 0.5" in outcome.finding("one")["detail"]
    assert outcome.finding("one")["error"] == pytest.approx(abs(w[7, 3] - 0.5) / w.norm())
    errors = [float(finding["error"]) for finding in outcome.report["findings"]]
    assert errors == sorted(errors, reverse=True)


@pytest.mark.parametrize("dtype", NARROW)
def test_the_default_passes_rounding_and_nothing_more(compare, dtype):
    wide = torch.randn(5000, dtype=torch.float64) * torch.logspace(-9, 1, 5000)
    narrow = wide.to(dtype)
    bits = {4: torch.int32, 2: torch.int16, 1: torch.int8}[dtype.itemsize]
    off = with_element(narrow.view(bits), 4000, narrow.view(bits)[4000] + 1).view(dtype)
    passed = compare({"w": wide}, {"w": narrow})
    passed.assert_equal(1)
    assert "the dtype is" in passed.notes
    compare({"w": narrow}, {"w": wide}).assert_equal(1)
    assert "worst at [4000]" in compare({"w": wide}, {"w": off}).finding("w")["detail"]
    assert compare({"w": narrow}, {"w": off}).code == 1
    assert compare({"w": wide}, {"w": narrow}, "--exact").causes == {"w": "precision"}


def test_truncating_is_not_rounding(compare):
    w = torch.randn(100)
    truncated = (w.view(torch.int32) & -65536).view(torch.float32).bfloat16()
    assert compare({"w": w}, {"w": truncated}).code == 1


def test_exact_minds_the_dtype_too(compare):
    w = torch.randn(9).bfloat16()
    outcome = compare({"w": w}, {"w": w.float()}, "--exact")
    assert "dtype is fp32 against bf16" in outcome.finding("w")["detail"]


def test_tolerances_are_those_of_isclose(compare):
    reference, candidate = {"w": torch.tensor([8.0, 0.0])}, {"w": torch.tensor([9.0, 0.25])}
    compare(reference, candidate, "--rtol", 0.125, "--atol", 0.25).assert_equal(1)
    compare(reference, candidate, "--atol", 1).assert_equal(1)
    assert compare(reference, candidate, "--rtol", 0.125).code == 1
    assert compare(reference, candidate, "--rtol", 0.09, "--atol", 0.25).code == 1
    compare(reference, candidate, "--rtol=-1").assert_refused("--rtol is -1")
    compare(reference, candidate, "--atol", "nan").assert_refused("--atol")


def test_tolerances_do_not_cover_plain_values(diff, save):
    w = torch.ones(2)
    reference, candidate = {"w": w, "step": 1000, "lr": 1e-5}, {"w": w, "step": 1001, "lr": 1e-4}
    outcome = diff(save("a.pt", reference), save("b.pt", candidate), "--rtol", 1e-2, "--atol", 1e-3)
    assert set(outcome.causes) == {"step", "lr"}


def test_integers_and_bools_are_exact(compare):
    reference = {"ids": torch.tensor([2**62, 1]), "mask": torch.tensor([True, False])}
    candidate = {"ids": torch.tensor([2**62 + 1, 1]), "mask": torch.tensor([True, True])}
    outcome = compare(reference, candidate)
    assert set(outcome.causes) == {"ids", "mask"}
    assert f"{2**62 + 1} against {2**62}" in outcome.finding("ids")["detail"]
    compare({"ids": torch.arange(9)}, {"ids": torch.arange(9).short()}).assert_equal(1)


def test_nan_on_both_sides_is_equal_and_noted(compare):
    state = {"w": torch.tensor([torch.nan, -torch.inf, 1])}
    outcome = compare(state, state)
    outcome.assert_equal(1)
    assert "NaN or infinite" in outcome.notes


def test_comparing_nothing_is_inconclusive(compare):
    assert compare({}, {}).code == 3
    assert compare({"w": torch.ones(1)}, {"w": torch.ones(1)}, "--ignore", "*").code == 3


def test_matches_names_under_nested_prefixes_and_says_so(compare):
    w, v = torch.randn(3), torch.randn(3)
    reference = {"h.0.w": w, "h.1.w": v}
    candidate = {
        "module._orig_mod.transformer.h.0._checkpoint_wrapped_module.w": w,
        "module._orig_mod.transformer.h.1._checkpoint_wrapped_module.w": -v,
    }
    outcome = compare(reference, candidate)
    assert outcome.causes == {"h.1.w": "scaled"}
    assert "matched 2 names without their prefixes" in outcome.notes
    assert compare({"w": w}, {"module.w": w, "_orig_mod.w": w}).code == 1


def test_renames_and_ignores(compare):
    w = torch.randn(3)
    reference, candidate = {"h.10.w": w, "rope": w}, {"layer10_w": w}
    for rule in (r"layer(\d+)_=h.\1.", r"layer(\d+)_=h.$1.", r"^h\.(\d+)\.=layer\1_"):
        compare(reference, candidate, "--rename", rule, "--ignore", "ro*").assert_equal(1)
    assert "'nope' matches no name" in compare(reference, reference, "--ignore", "nope").notes
    compare(reference, candidate, "--rename", "(=x").assert_refused("regular expression")
    compare(reference, candidate, "--rename", "x").assert_refused("REGEX=TEXT")
    compare(reference, reference, "--rename", ".+=x").assert_refused("turns both")


def test_text_and_html_keep_names_as_text(save, tmp_path):
    name = "\x1b[31m<script>"
    a = save("a.safetensors", {name: torch.ones(4, 4)})
    b = save("b.safetensors", {name: torch.ones(4, 4) * 3})
    command = ["rankwise", "diff", a, b, "--html"]
    done = subprocess.run([*command, tmp_path / "r.html"], capture_output=True, text=True)
    assert done.returncode == 1
    assert "\\x1b[31m<script> is 3 times the reference" in done.stdout
    page = (tmp_path / "r.html").read_text()
    assert "3 times the reference" in page
    assert "<script>" not in page
    assert subprocess.run([*command, a], capture_output=True).returncode == 2
