"""A 16-bit program is checked widened, for its logic, and as it is, for its precision."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from loops import assert_equal, classify, is_parallel, mlp, own_batch, rank, root_of, train, world
from torch import nn

import rankwise


def under_autocast(model, batch):
    with torch.autocast("cpu", torch.bfloat16):
        return classify(model, batch)


def in_bf16(step):
    x, y = own_batch(step)
    return x.to(torch.bfloat16), y


AUTOCAST = partial(train, loss=under_autocast)
PURE = partial(train, lambda: mlp().bfloat16(), in_bf16)


@pytest.mark.parametrize("program", [AUTOCAST, PURE], ids=["autocast", "pure"])
def test_a_fault_far_below_the_rounding_of_bf16_is_found(program):
    def before_step(model, optimizer, step):
        model[0].bias.grad *= 1 + 1e-3 * is_parallel()

    report = rankwise.verify(program, 2)
    assert_equal(report)
    assert "as it is, the run is equal" in report.notes[-1]
    finding = root_of(rankwise.verify(partial(program, before_step=before_step), 2))
    assert (finding.name, finding.cause) == ("0.bias", "scaled")


def test_a_fault_of_precision_alone_is_found_in_the_own_dtype():
    def reduce_in_fp16(model, optimizer, step):
        for weight in model.parameters() if is_parallel() else ():
            tiny = (weight.grad.float() * 1e-6).half()
            dist.all_reduce(tiny)
            weight.grad.copy_(tiny.float() * 1e6 / world())

    report = rankwise.verify(partial(AUTOCAST, wrap=lambda m: m, before_step=reduce_in_fp16), 2)
    assert root_of(report).kind == "gradient"
    assert "its use of 16 bits" in report.notes[0]


def test_a_near_miss_in_16_bits_is_not_equal():
    def before_step(model, optimizer, step):
        gradient = model[0].weight.grad
        gradient[::2] *= 1 + 2000 * torch.finfo(gradient.dtype).eps ** 2 * is_parallel()

    report = rankwise.verify(partial(PURE, before_step=before_step), 2)
    assert report.verdict == "inconclusive"
    assert "its use of 16 bits" in report.notes[-1]


def test_an_assertion_about_a_dtype_leaves_the_check_in_16_bits():
    def after_step(model, optimizer, step):
        assert not is_parallel() or model[0].weight.dtype == torch.bfloat16

    report = rankwise.verify(partial(PURE, after_step=after_step), 2)
    assert_equal(report, 0.2)
    assert "in 16 bits alone" in report.notes[-1]


@torch.library.custom_op("tests::narrow_sine", mutates_args=())
def narrow_sine(x: torch.Tensor) -> torch.Tensor:
    if x.dtype == torch.float64:
        raise RuntimeError("not implemented for 'Double'")
    return x.sin()


narrow_sine.register_autograd(
    lambda context, gradient: gradient * context.saved_tensors[0].cos(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def test_a_kernel_without_a_wide_form_runs_narrower():
    class Sine(nn.Module):
        def forward(self, x):
            return narrow_sine(x)

    assert_equal(rankwise.verify(partial(train, lambda: mlp(Sine())), 2))


def test_gradients_that_cancel_between_ranks_raise_no_alarm():
    def one_class_each(step):
        return torch.randn(1024, 12), torch.full((1024,), float(rank())) + 0 * torch.rand(1024)

    def loss(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return F.binary_cross_entropy_with_logits(model(batch[0])[:, 0], batch[1])

    def build():
        model = nn.Sequential(nn.Linear(12, 24), nn.Tanh(), nn.Linear(24, 1))
        nn.init.zeros_(model[2].bias)
        return model

    assert_equal(rankwise.verify(partial(train, build, one_class_each, loss), 2), 1e-2)


@pytest.mark.slow
def test_an_update_that_is_halved_in_16_bits_alone_is_named():
    def run():
        model = mlp().bfloat16()
        weight, before = model[0].weight, model[0].weight.detach().clone()

        def halve(*_):
            if is_parallel() and weight.dtype.itemsize == 2:
                weight.data.copy_((weight.data + before) / 2)
            before.copy_(weight.data)

        train(
            lambda: model, in_bf16, optimizer=partial(torch.optim.AdamW, lr=3e-4), after_step=halve
        )

    assert "as far as 16 bits show" in str(rankwise.verify(run, 2))


def test_a_branch_that_only_autocast_takes_is_widened_too():
    def program(fault):
        def loss(model, batch):
            with torch.autocast("cpu", torch.bfloat16):
                logits = model(batch[0])
                weight = 3e-3 * torch.is_autocast_enabled("cpu") / (fault if is_parallel() else 1)
                return F.cross_entropy(logits, batch[1]) + weight * logits.square().mean()

        train(loss=loss)

    assert_equal(rankwise.verify(partial(program, 1), 2))
    assert root_of(rankwise.verify(partial(program, 2), 2)).kind == "gradient"
