"""Holds assert_close to torch.isclose and torch.testing.assert_close."""

import dataclasses
import math
import random
import re
from collections import OrderedDict

import numpy as np
import pytest
import torch

import rankwise
from rankwise.testing import assert_close

FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
OTHERS = [torch.complex64, torch.int64, torch.int32, torch.uint8, torch.bool]
SHAPES = [(), (0,), (3, 0), (1,), (7,), (5, 13), (2, 3, 67), (1100,)]


def outcome(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except (AssertionError, TypeError, ValueError) as error:
        return type(error)
    return None


def restrided(tensor, rng):
    if tensor.ndim and rng.random() < 0.3:
        return tensor.repeat_interleave(2, -1)[..., ::2]
    if tensor.ndim > 1 and rng.random() < 0.5:
        return tensor.mT.contiguous().mT
    return tensor


def random_pair(dtype, rng):
    shape = rng.choice(SHAPES)
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    wide = torch.complex128 if dtype.is_complex else torch.float64
    expected = torch.randn(shape, dtype=wide, generator=generator) * 10 ** rng.randint(-6, 2)
    noise = torch.randn(shape, dtype=wide, generator=generator) * 10.0 ** rng.randint(-9, 0)
    pair = [(expected * (1 + noise)).to(dtype), expected.to(dtype)]
    if dtype in FLOATS and expected.numel():
        info = torch.finfo(dtype)
        special = [math.nan, math.inf, -math.inf, 0.0, -0.0, info.tiny * info.eps, info.max]
        for _ in range(rng.choice([0, 0, 1, 3])):
            at, value = rng.randrange(expected.numel()), rng.choice(special)
            for tensor in pair:
                tensor.view(-1)[at] = value if rng.random() < 0.8 else rng.choice(special)
    return [restrided(tensor, rng) for tensor in pair]


@pytest.mark.parametrize("dtype", FLOATS + OTHERS, ids=str)
def test_as_many_elements_differ_as_torch_isclose_finds_in_float64(dtype):
    rng = random.Random(0)
    wide = torch.complex128 if dtype.is_complex else torch.float64
    failed = 0
    for _ in range(300):
        a, b = random_pair(dtype, rng)
        rule = {
            "rtol": rng.choice([0, 1e-6, 1e-3, 0.1]),
            "atol": rng.choice([0, 1e-8, 1e-3]),
            "equal_nan": rng.random() < 0.5,
        }
        outside = int((~torch.isclose(a.to(wide), b.to(wide), **rule)).sum())
        if outside == 0:
            assert_close(a, b, **rule)
            continue
        failed += 1
        with pytest.raises(AssertionError, match=f"^{outside:,} of " if a.ndim else "instead of"):
            assert_close(a, b, **rule)
    assert dtype == torch.bool or 0 < failed < 300


@pytest.mark.parametrize("dtype", FLOATS + OTHERS, ids=str)
def test_default_tolerances_give_the_verdict_of_torch(dtype):
    rng = random.Random(1)
    for _ in range(300):
        a, b = random_pair(dtype, rng)
        assert outcome(assert_close, a, b) == outcome(torch.testing.assert_close, a, b)


def test_half_precision_is_judged_exactly_where_torch_rounds_the_allowance():
    a, b = torch.tensor([1.0078125, 1.0], dtype=torch.bfloat16)
    just_too_little = {"rtol": 0.0, "atol": 0.00781}
    assert torch.isclose(a, b, **just_too_little)
    assert outcome(assert_close, a, b, **just_too_little) is AssertionError


@dataclasses.dataclass
class Output:
    logits: torch.Tensor


x = torch.arange(6.0).view(2, 3)
z = torch.complex(x, x + 1)
CASES = [
    (x, x[0], {}),
    (x, x.double(), {}),
    (x, x.double(), {"check_dtype": False}),
    (x.half() + 0.001, x, {"check_dtype": False}),
    (x.long(), x + 0.5, {"check_dtype": False}),
    (x, x.mT.contiguous().mT, {"check_stride": True}),
    (x, x.to("meta"), {}),
    (x, x.to("meta"), {"check_device": False}),
    (x, x.to_sparse(), {}),
    (x, x.to_sparse(), {"check_layout": False}),
    ((x + 1).to_sparse(), x.to_sparse(), {}),
    (z.to_sparse(), z, {"check_layout": False}),
    ({"\udcff": x}, {"\udcff": -x}, {}),
    (torch.nn.Parameter(x), x, {}),
    (torch.nn.Parameter(x), x, {"allow_subclasses": False}),
    (x[0].expand(2, 3), x, {}),
    (z.conj(), z, {}),
    (z.conj().imag, -z.imag, {}),
    (x.to(torch.float8_e4m3fn), x.to(torch.float8_e4m3fn), {}),
    (x, x, {"rtol": 0.1}),
    (x, x.numpy(), {}),
    (x, 1.0, {}),
    (x, None, {}),
    (None, None, {}),
    (x.numpy(), x.numpy() + 1e-7, {}),
    (x.numpy(), x.numpy() + 1, {}),
    (1.0, 1.0 + 1e-9, {}),
    (1.0, 1.001, {}),
    (1, 1.0, {}),
    (1, 1.0, {"check_dtype": False}),
    (np.float32(2), 2.0, {}),
    (10**30, 10**30 + 1, {}),
    (2**62, 2**62 + 1, {}),
    (1j, 1.5j, {}),
    (True, False, {}),
    (math.nan, math.nan, {}),
    (math.nan, math.nan, {"equal_nan": True}),
    ([x, (x, 1)], (x, [x, 1]), {}),
    ([x], [x, x], {}),
    ([x], {0: x}, {}),
    ({"a": x, "b": [x]}, OrderedDict(b=[x], a=x), {}),
    ({"a": x}, {"a": x, "b": x}, {}),
]


@pytest.mark.parametrize(("actual", "expected", "options"), CASES, ids=range(len(CASES)))
def test_stands_in_for_torch(actual, expected, options):
    for pair in [(actual, expected), (expected, actual)]:
        theirs = outcome(torch.testing.assert_close, *pair, **options)
        assert outcome(assert_close, *pair, **options) == theirs


@pytest.mark.parametrize(
    "wrap", [Output, lambda t: t.to(torch.float8_e5m2fnuz)], ids=["class", "fp8"]
)
def test_compares_what_only_newer_releases_of_torch_do(wrap):
    assert_close(wrap(x), wrap(x.clone()))
    assert outcome(assert_close, wrap(x), wrap(x + 1)) is AssertionError
    assert outcome(assert_close, wrap(x + 1), wrap(x)) is AssertionError


def test_integers_beyond_float64_are_told_apart():
    big = torch.tensor([2**62, 2**62 + 1])
    with pytest.raises(AssertionError, match=f"{2**62 + 1} instead of {2**62}"):
        assert_close(big[1:], big[:1])


def test_every_difference_is_listed_with_its_path_and_worst_element():
    wrong = x.clone()
    wrong[1, 2] = 5.5
    with pytest.raises(AssertionError) as failure:
        assert_close({"a": [x, wrong], "b\x1b": x.half(), 3: x}, {"a": [x, x], "b\x1b": x, "c": x})
    assert str(failure.value).splitlines() == [
        "4 differences:",
        "  a[1]: 1 of 6 elements differs by more than rtol=1.3e-06, atol=1e-05; "
        "worst at [1, 2]: 5.5 instead of 5; relative L2 error 0.067",
        r"  b\x1b: dtype torch.float16 instead of torch.float32",
        "  c: missing",
        "  [3]: not expected",
    ]


@pytest.mark.parametrize(
    ("msg", "text"), [("mine", "mine"), (lambda m: f"<{m}>", "<shape [2, 3] instead of [3]>")]
)
def test_the_message_can_be_replaced_or_wrapped(msg, text):
    with pytest.raises(AssertionError, match=f"^{re.escape(text)}$"):
        assert_close(x, x[0], msg=msg)


def test_a_tensor_whose_storage_was_freed_is_refused():
    freed = x.clone()
    freed.untyped_storage().resize_(0)
    with pytest.raises(rankwise.Error, match="holds no values"):
        assert_close(freed, x)


def test_large_tensors_are_compared_without_a_copy():
    a = torch.ones(1024, 1024)
    with torch.profiler.profile(profile_memory=True) as profile:
        assert_close(a.t(), a)
    assert sum(max(event.cpu_memory_usage, 0) for event in profile.events()) == 0
