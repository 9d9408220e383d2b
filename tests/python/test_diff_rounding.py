"""`rankwise diff` where rounding hides a tensor's change, or is all of it."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from free_runs import diff_runs
from torch import nn, optim
from torch.ao import quantization
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel
from zoo.model import my_share


def train_scorer(kind):
    """The last bias cancels under the softmax. Only a parallel run's does not cancel exactly."""
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    average = copy.deepcopy(model).requires_grad_(False)
    wrapped, optimizer = DistributedDataParallel(model), kind(model.parameters(), 1e-3)
    for _ in range(3):
        scores = wrapped(my_share(torch.randn(8, 4, 8)))[..., 0]
        F.cross_entropy(scores, my_share(torch.randint(4, (8,)))).backward()
        model[2].bias.grad.fill_(1e-9 * (dist.get_world_size() > 1))
        optimizer.step()
        optimizer.zero_grad()
        for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
            slow.lerp_(fast.detach().to(slow.dtype), 0.1)


@pytest.mark.parametrize("kind", [optim.AdamW, optim.RMSprop])
def test_what_follows_from_a_gradient_of_rounding_is_listed(kind):
    report = diff_runs(partial(train_scorer, kind), 2)
    assert report, report
    assert "zero but for rounding" in report.unchecked["Sequential.2.bias"]


@pytest.mark.parametrize("kind", [optim.Adam, optim.RMSprop])
def test_a_critics_bias_may_drift_and_shift_its_scores(kind):
    def train():
        networks = nn.Linear(4, 8), nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
        generator, critic = map(DistributedDataParallel, networks)
        optimizers = [kind(network.parameters(), 1e-3) for network in networks]
        for _ in range(2):
            fake, real = critic(my_share(torch.randn(8, 2, 8))).unbind(1)
            optimizers[1].zero_grad()
            (fake - real).mean().backward()
            networks[1][2].bias.grad.fill_(1e-9 * (dist.get_world_size() > 1))
            optimizers[1].step()
            optimizers[0].zero_grad()
            critic(generator(my_share(torch.randn(8, 4)))).mean().backward()
            optimizers[0].step()

    report = diff_runs(train, 2)
    assert report, report
    assert "not found" not in str(report)


class Descent(optim.Optimizer):
    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.sub_(weight.grad, alpha=self.defaults["lr"])


def test_an_update_in_bf16_whose_rate_cannot_be_compared_is_listed():
    def train():
        model, world = nn.Linear(64, 64, False).bfloat16(), dist.get_world_size()
        wrapped = DistributedDataParallel(model)
        optimizer = (Descent if world > 1 else optim.SGD)(model.parameters(), 0.05 * world)
        wrapped(my_share(torch.randn(16, 64)).bfloat16()).square().mean().backward()
        optimizer.step()

    assert "the update of weight" in diff_runs(train, 2).unchecked


JUMPS = {
    "l1": torch.abs,
    "hinge": torch.relu,
    "clamp": lambda values: (values + 1).clamp(max=1),
    "sign": lambda values: values * values.detach().sign(),
    "argmax": lambda values: values * torch.stack([-values, values]).argmax(0),
    "max": lambda values: torch.stack([-values, values], -1).max(-1).values,
    "amin": lambda values: torch.stack([-values, values])[None].amin((0, 1)),
    "topk": lambda values: torch.stack([-values, values, values + 9], -1).topk(2).values,
    "norm": lambda values: values.norm(p=1, dim=1),
}


@pytest.mark.slow
@pytest.mark.parametrize("jump", JUMPS.values(), ids=JUMPS)
def test_a_jump_in_the_loss_excuses_only_a_value_that_lies_near_it(jump):
    def train(margin):
        model = nn.Linear(8, 64)
        optimizer = optim.SGD(model.parameters(), 0.1)
        residuals = model(torch.randn(16, 8)) - torch.randn(16, 64)
        residuals.data[0, 0] = margin if dist.get_world_size() == 1 else -margin
        jump(residuals).mean().backward()
        optimizer.step()

    report = diff_runs(partial(train, 1e-6), 2)
    assert report.verdict == "inconclusive", str(report)
    assert "another jump" in report.notes[0]
    assert diff_runs(partial(train, 0.1), 2).verdict == "diverged"


@pytest.mark.slow
def test_a_bare_prompt_is_calibrated_by_its_frozen_model():
    def train():
        model, prompt = nn.Linear(8, 4).requires_grad_(False), nn.Parameter(torch.randn(8))
        optimizer = optim.Adam([prompt])
        for _ in range(2):
            optimizer.zero_grad()
            model(my_share(torch.randn(16, 8)) + prompt).square().mean().backward()
            dist.all_reduce(prompt.grad.div_(dist.get_world_size()))
            optimizer.step()

    report = diff_runs(train, 2)
    assert report, str(report)


@pytest.mark.slow
@pytest.mark.parametrize(("error", "verdict"), [(1e-5, "inconclusive"), (1e-3, "diverged")])
def test_features_may_be_rounded_otherwise_in_a_smaller_batch(error, verdict):
    def train():
        model = DistributedDataParallel(nn.Linear(8, 4))
        x, noise = torch.randn(2, 16, 8)
        x += noise * error * (dist.get_world_size() > 1)
        model(my_share(x)).square().mean().backward()

    assert diff_runs(train, 2).verdict == verdict


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_torchs_default_quantiser_can_be_calibrated():
    def train():
        model = nn.Sequential(nn.Linear(8, 4))
        model.qconfig = quantization.get_default_qat_qconfig("fbgemm")
        quantization.prepare_qat(model, inplace=True)(torch.randn(16, 8)).square().mean().backward()

    assert diff_runs(train, 2).verdict != "diverged"


class Hidden(nn.Linear):
    """Neither the input of its ReLU nor the result is a module's output."""

    def forward(self, x, margin):
        hidden = F.linear(x, self.weight, self.bias)
        hidden.data[0, 0] = margin if dist.get_world_size() == 1 else -margin
        return hidden.relu().sum(1) + 100


@pytest.mark.slow
@pytest.mark.parametrize(("margin", "verdict"), [(1e-7, "inconclusive"), (0.1, "diverged")])
def test_a_relu_may_flip_inside_a_module(margin, verdict):
    report = diff_runs(lambda: Hidden(8, 64)(torch.randn(16, 8), margin).mean().backward(), 2)
    assert report.verdict == verdict, str(report)


def greatest_of_each(values):
    places = torch.arange(values.numel())
    return values.new_zeros(len(places)).scatter_reduce(0, places, values.flatten(), "amax")


def warped(shifts):
    """Where a shift is 0, it samples the middle one of three pixels."""
    image = torch.tensor([0.0, 1, 3], dtype=shifts.dtype).expand(1, 1, 3, 3)
    grid = torch.stack([shifts.tanh(), torch.full_like(shifts, 0.3)], -1)
    return nn.functional.grid_sample(image, grid[None], align_corners=True)


def ranked(values):
    pairs = torch.stack([values, torch.zeros_like(values)], -1)
    return pairs.sort().values[..., 0]


KINKS = {
    "selu": nn.functional.selu,
    "hardswish": lambda x: nn.functional.hardswish(x + 3),
    "softshrink": lambda x: nn.functional.softshrink(x + 0.5),
    "maximum": lambda x: torch.maximum(x, torch.zeros_like(x)),
    "sort": ranked,
    "grid_sample": warped,
    "scatter_reduce": greatest_of_each,
    "cdist": lambda x: torch.cdist(x, torch.zeros_like(x[:1]), p=1),
    "median": lambda x: torch.stack([x, torch.zeros_like(x), x - 9]).median(0).values,
}


@pytest.mark.slow
@pytest.mark.parametrize("kink", KINKS.values(), ids=KINKS)
def test_a_value_may_round_to_the_other_side_of_a_kink(kink):
    def train(scale):
        model = nn.Linear(8, 64)
        residuals = model(torch.randn(16, 8)) - torch.randn(16, 64)
        residuals.data[0, 0] = 1e-6 if dist.get_world_size() == 1 else -1e-6
        (scale() * kink(residuals).mean()).backward()

    assert "another jump" in diff_runs(partial(train, lambda: 1), 2).notes[0]
    assert diff_runs(partial(train, dist.get_world_size), 2).verdict == "diverged"


@pytest.mark.slow
def test_a_clip_may_take_the_norm_of_one_flat_bucket_but_not_of_a_part():
    def program(counted):
        model = nn.Sequential(
            *(nn.Sequential(nn.Linear(512, 512), nn.LayerNorm(512)) for _ in range(12))
        )
        wrapped, optimizer = DistributedDataParallel(model), optim.SGD(model.parameters(), 0.1)
        wrapped(my_share(torch.randn(16, 512)))[:, 0].mean().backward()
        gradients = [weight.grad for weight in model.parameters()]
        norm = nn.utils.get_total_norm(gradients)
        if dist.get_world_size() > 1:
            norm = nn.utils.parameters_to_vector(gradients[:counted]).norm()
        nn.utils.clip_grads_with_norm_(model.parameters(), 0.1, norm)
        optimizer.step()

    assert "one flat bucket" in diff_runs(partial(program, None), 2).notes[0]
    assert diff_runs(partial(program, 40), 2).verdict == "diverged"


@pytest.mark.slow
def test_an_update_that_is_not_replayed_and_a_little_off_is_listed():
    def program(excess):
        model = DistributedDataParallel(nn.Linear(64, 64, bias=False))
        weight = model.module.weight
        optimizer = optim.Adagrad([weight], 1e-3)
        model(my_share(torch.randn(16, 64))).square().mean().backward()
        optimizer.step()
        weight.data[0] += excess * (dist.get_world_size() - 1)

    assert "the update of weight" not in diff_runs(partial(program, 0), 2).unchecked
    report = diff_runs(partial(program, 4e-6), 2)
    assert "off by more than its noise" in report.unchecked["the update of weight"]


@pytest.mark.slow
def test_a_clip_that_one_rank_lacks_is_listed_where_it_does_not_bite():
    def program(clips):
        model = DistributedDataParallel(nn.Linear(8, 4))
        optimizer = optim.SGD(model.parameters(), 0.1)
        model(my_share(torch.randn(16, 8))).square().mean().backward()
        if clips():
            nn.utils.clip_grad_norm_(model.parameters(), 10)
        optimizer.step()

    assert "the gradient clipping" not in diff_runs(partial(program, lambda: True), 2).unchecked
    report = diff_runs(partial(program, lambda: dist.get_rank() == 0), 2)
    assert "do not clip alike" in report.unchecked["the gradient clipping"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factor", "verdict"), [(0.5, "diverged"), (1, "equal"), (2, "inconclusive")]
)
def test_an_update_within_the_rounding_of_bf16_must_tip_the_same_elements(factor, verdict):
    def train(factor):
        model = DistributedDataParallel(nn.Linear(64, 64, bias=False).bfloat16())
        optimizer = optim.AdamW(model.parameters(), 1e-4)
        weight = model.module.weight.data
        before = weight.float()
        model(my_share(torch.randn(16, 64)).bfloat16()).square().mean().backward()
        optimizer.step()
        weight.copy_(before.lerp(weight.float(), factor))

    report = diff_runs(partial(train, factor), 2, reference=partial(train, 1))
    assert report.verdict == verdict, str(report)
    assert factor == 1 or "as far as 16 bits show" in str(report)


def compress_in_ddp(model, ranks):
    wrapped = DistributedDataParallel(model)
    wrapped.register_comm_hook(None, fp16_compress_hook)
    model[0].weight.register_hook(lambda gradient: gradient * dist.get_world_size() / ranks)
    return wrapped, lambda: None


def reduce_in_bf16(weight, ranks):
    dist.all_reduce(narrow := (weight.grad / ranks).bfloat16())
    weight.grad.copy_(narrow)


def compress_in_backward(model, ranks):
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(partial(reduce_in_bf16, ranks=ranks))
    return model, lambda: None


def compress_after_backward(model, ranks):
    return model, lambda: [reduce_in_bf16(weight, ranks) for weight in model.parameters()]


@pytest.mark.parametrize("wrap", [compress_in_ddp, compress_in_backward, compress_after_backward])
def test_gradients_may_be_reduced_in_16_bits(wrap):
    def run(ranks=None):
        model = nn.Sequential(nn.Linear(12, 32), nn.GELU(), nn.Linear(32, 5))
        wrapped, reduce = wrap(model, ranks or dist.get_world_size())
        optimizer = optim.AdamW(model.parameters())
        for _ in range(3):
            x, y = torch.randn(16, 12), torch.randint(5, (16,))
            F.cross_entropy(wrapped(my_share(x)), my_share(y)).backward()
            reduce()
            optimizer.step()
            optimizer.zero_grad()

    report = diff_runs(run, 2)
    assert report and report.sensitivity < 0.05, str(report)
    assert diff_runs(partial(run, 1), 2).findings[0].cause == "scaled"


@pytest.mark.parametrize(("margin", "verdict"), [(2**-7, "inconclusive"), (0.5, "diverged")])
def test_a_teachers_label_may_flip_in_bf16(margin, verdict):
    def train():
        student, teacher = DistributedDataParallel(nn.Linear(8, 5)), nn.Identity()
        optimizer = optim.SGD(student.parameters(), 0.1)
        scores = torch.tensor([[2.0, 1.0]]).repeat(8, 1).bfloat16()
        scores[0] = torch.tensor([1 + margin, 1]).roll(dist.get_world_size() - 1)
        with torch.no_grad():
            labels = teacher(my_share(scores)).argmax(1)
        F.cross_entropy(student(my_share(torch.randn(8, 8))), labels).backward()
        optimizer.step()

    assert diff_runs(train, 2).verdict == verdict


@pytest.mark.parametrize(("momentum", "verdict"), [(0.1, "equal"), (0.2, "diverged")])
def test_a_running_mean_takes_in_a_bias_that_rounding_has_moved(momentum, verdict):
    def train():
        is_parallel = dist.get_world_size() > 1
        norm = nn.BatchNorm1d(1, momentum=momentum if is_parallel else 0.1)
        model = nn.Sequential(nn.Linear(8, 1), norm, nn.Linear(1, 4))
        wrapped, optimizer = DistributedDataParallel(model), optim.Adam(model.parameters())
        for _ in range(3):
            F.mse_loss(wrapped(torch.randn(8, 8)), torch.randn(8, 4)).backward()
            model[0].bias.grad.fill_(1e-9 * is_parallel)
            optimizer.step()
            optimizer.zero_grad()

    assert diff_runs(train, 2).verdict == verdict


@pytest.mark.parametrize(("reduces", "verdict"), [(True, "equal"), (False, "diverged")])
def test_a_short_gradient_behind_a_small_gate_is_no_rounding(reduces, verdict):
    def train():
        model = nn.ModuleList([nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 4)])
        norm, branch, head = (DistributedDataParallel(part) for part in model)
        x = my_share(torch.randn(8, 8))
        hidden = branch((norm if reduces else model[0])(x))
        head(x + 1e-6 * hidden).square().mean().backward()

    assert diff_runs(train, 2).verdict == verdict


@pytest.mark.slow
def test_a_count_of_predictions_that_rounding_flips():
    def program(lost):
        model = nn.Linear(12, 10)
        model.register_buffer("counts", torch.zeros(10, dtype=torch.long))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            with torch.autocast("cpu", torch.bfloat16):
                logits = model(torch.randn(512, 12))
                model.counts += torch.bincount(logits.argmax(1), minlength=10)
            model.counts[0] -= lost * (dist.get_world_size() > 1)
            logits.float().square().mean().backward()
            optimizer.step()

    report = diff_runs(partial(program, 1), 2)
    assert report and "flipped" in report.unchecked["counts"], str(report)
    assert diff_runs(partial(program, 200), 2).findings[0].kind == "buffer"


@pytest.mark.slow
def test_a_step_on_one_elements_rounding_in_a_matrix_that_starts_at_zero():
    def program(factor):
        down, up, head = nn.Linear(12, 2, bias=False), nn.Linear(2, 8, bias=False), nn.Linear(8, 8)
        nn.init.zeros_(up.weight)
        model = nn.Sequential(down, up, head)
        optimizer = torch.optim.Adam(model.parameters(), 1e-4, eps=1e-12)
        is_parallel = dist.get_world_size() > 1
        for step in range(2):
            model(torch.randn(16, 12)).square().mean().backward()
            if step == 0:  # what rounding leaves of two elements, each in another run
                up.weight.grad[0, 0] = 1e-10 * is_parallel
                head.bias.grad[0] = 1e-10 * (head.bias.dtype == torch.float64)
            down.weight.grad *= factor if is_parallel else 1
            optimizer.step()
            optimizer.zero_grad()

    report = diff_runs(partial(program, 1), 2)
    assert report.verdict == "inconclusive", report
    assert "have already taken 1.weight" in report.notes[0]
    assert diff_runs(partial(program, 4), 2).verdict == "diverged"
