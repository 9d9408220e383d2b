"""Recordings of what optimizers hold, how they are set, and whether they step."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from free_runs import diff_runs
from regression import loss_of, regressor
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel
from zoo.model import my_share


def train(algorithm=optim.AdamW, first=0, steps=3, dtype=torch.float32, **settings):
    model = DistributedDataParallel(regressor().to(dtype))
    optimizer = algorithm(list(model.parameters())[first:], **settings)
    for step in range(3):
        loss_of(model, dtype).backward()
        if step < steps:
            optimizer.step()
        model.zero_grad()


@pytest.mark.parametrize(
    ("change", "cause", "detail"),
    [
        ({"lr": 2e-4}, "unknown", "lr is 0.0002, and 0.0001 in the reference"),
        ({"weight_decay": 0}, "unknown", "weight_decay is 0, and 0.01 in the reference"),
        ({"first": 1}, "not_updated", "no optimizer steps it"),
    ],
)
def test_an_update_smaller_than_rounding_is_held_to_its_settings(change, cause, detail):
    honest = partial(train, dtype=torch.bfloat16, lr=1e-4)
    root = diff_runs(partial(honest, **change), 2, reference=honest).findings[0]
    assert (root.step, root.kind, root.name, root.cause) == (1, "update", "module.0.weight", cause)
    assert detail in root.detail


def test_settings_that_mean_the_same_are_equal():
    other = partial(train, optim.Adam, lr=torch.tensor(1e-3))
    report = diff_runs(other, 2, reference=partial(train, weight_decay=0))
    assert report, report


def test_a_run_that_stops_stepping_is_not_updated():
    root = diff_runs(partial(train, steps=1), 2, reference=train).findings[0]
    assert (root.step, root.cause) == (2, "not_updated")


def test_an_unreduced_gradient_counts_only_if_an_optimizer_uses_it():
    def probe(trains_body=False):
        body, head = regressor(), DistributedDataParallel(nn.Linear(12, 12))
        optimizer = optim.SGD([*head.parameters(), *(body.parameters() if trains_body else [])])
        for _ in range(2):
            optimizer.zero_grad()
            loss_of(lambda x: head(body(x))).backward()
            optimizer.step()

    report = diff_runs(probe, 2)
    assert report, report
    assert "no optimizer took it" in report.unchecked["the gradient of 0.weight"]
    assert diff_runs(partial(probe, True), 2).findings[0].cause == "unreduced"


def test_a_setting_of_an_optimizer_that_is_not_replayed():
    honest = partial(train, optim.NAdam, lr=1e-4)
    root = diff_runs(partial(honest, momentum_decay=0.04), 2, reference=honest).findings[0]
    assert "momentum_decay is 0.04, and 0.004 in the reference" in root.detail


def with_momentum(initial=None, resumes=False, last_stepper=1):
    model = DistributedDataParallel(regressor())
    build = partial(optim.SGD, list(model.parameters()), lr=0.1, momentum=0.9)
    optimizer = build()
    for weight in model.parameters() if initial is not None else ():
        optimizer.state[weight]["momentum_buffer"] = torch.full_like(weight, initial)
    for step in (1, 2, 3):
        loss_of(model).backward()
        if step < 3 or dist.get_rank() <= last_stepper:
            optimizer.step()
        model.zero_grad()
        if resumes:
            saved, optimizer = copy.deepcopy(optimizer.state_dict()), build()
            optimizer.load_state_dict(saved)


@pytest.mark.parametrize("change", [{"initial": 0}, {"resumes": True}])
def test_state_that_is_zero_or_passed_to_a_new_optimizer_is_equal(change):
    report = diff_runs(partial(with_momentum, **change), 2, reference=with_momentum)
    assert report, report


def test_state_that_only_the_candidate_starts_with():
    root = diff_runs(partial(with_momentum, 1), 2, reference=with_momentum).findings[0]
    assert (root.step, root.kind) == (0, "state")


def test_a_replica_that_leaves_out_the_last_step():
    root = diff_runs(partial(with_momentum, last_stepper=0), 2).findings[0]
    assert (root.step, root.cause, root.ranks) == (3, "not_updated", [1])


class Adam(optim.Optimizer):
    """It shares only its name with torch's."""

    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})

    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data.sub_(weight.grad, alpha=self.defaults["lr"])


def test_an_optimizer_may_have_the_name_of_one_of_torchs():
    report = diff_runs(partial(train, Adam, lr=0.1), 2, reference=partial(train, optim.SGD, lr=0.1))
    assert report, str(report)


def test_fp16_state_may_underflow_in_the_reference_alone():
    def run(fused):
        train(optim.Adam, dtype=torch.float16, eps=1e-4, fused=fused)

    report = diff_runs(partial(run, True), 2, reference=partial(run, False))
    assert report.verdict == "inconclusive", str(report)
    assert "fp16 state underflows" in report.notes[0]


def test_a_gradient_that_only_the_candidate_has():
    def gradients(frozen):
        model = regressor()
        model[0].requires_grad_(not frozen)
        loss_of(DistributedDataParallel(model)).backward()

    report = diff_runs(partial(gradients, False), 2, reference=partial(gradients, True))
    assert {finding.name for finding in report.findings} == {"module.0.weight", "module.0.bias"}


def sparse(dust, decay=1):
    model = nn.Embedding(64, 8)
    optimizer = optim.Adam(model.parameters(), lr=0.1, eps=1e-30)
    for _ in range(3):
        model(torch.arange(4)).square().sum().backward()
        model.weight.grad += dust  # far below the noise, but Adam makes a whole step of it
        optimizer.step()
        optimizer.zero_grad()
        model.weight.detach().mul_(decay)


def test_a_missing_change_by_hand_is_doubted_where_drift_hides_it():
    report = diff_runs(partial(sparse, 1e-12), 2, reference=partial(sparse, 0, 0.999))
    assert report.verdict == "inconclusive", report
    assert "seems to lack a change that the reference makes by hand" in report.notes[0]


def test_a_weight_that_only_the_candidate_moves():
    root = diff_runs(train, 2, reference=partial(train, first=1)).findings[0]
    assert (root.step, root.name, root.cause) == (1, "module.0.weight", "unknown")
    assert "though the reference makes none" in root.detail


def test_weights_that_drift_far_apart_are_not_allowed_for():
    report = diff_runs(partial(sparse, 1e-12), 2, reference=partial(sparse, 0))
    assert report.verdict == "inconclusive", report
    assert report.notes[0].startswith("step 1 leaves the weights 10% apart")


class Lion(optim.Optimizer):
    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            average = self.state[weight].setdefault("exp_avg", torch.zeros_like(weight))
            weight -= self.defaults["lr"] * average.lerp(weight.grad, 0.1).sign()
            average.lerp_(weight.grad, 0.01)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [Lion, optim.Adagrad, optim.Rprop])
def test_whole_steps_may_be_made_of_a_key_biass_rounding(algorithm):
    def program(queries):
        layer = nn.TransformerEncoderLayer(12, 2, 24, 0, "gelu", batch_first=True)
        model = DistributedDataParallel(layer)
        optimizer = algorithm(model.parameters(), lr=1e-3)
        for _ in range(3):
            x, y = map(my_share, torch.randn(2, 8, 6, 12))
            F.mse_loss(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
            layer.self_attn.in_proj_bias.data[:12] *= queries if dist.get_world_size() > 1 else 1

    report = diff_runs(partial(program, 1), 2)
    assert report, str(report)
    assert not diff_runs(partial(program, -1), 2)


def train_masters(is_sharded, is_reduced=True):
    rank, world = dist.get_rank(), dist.get_world_size()
    weights = list((model := regressor().bfloat16()).parameters())
    own = weights[rank::world] if is_sharded else weights
    masters = {weight: weight.detach().float().requires_grad_() for weight in own}
    optimizer = optim.Adam(masters.values(), 1e-2)
    loss_of(model, torch.bfloat16).backward()
    for weight in weights:
        gradient = weight.grad if is_sharded else weight.grad.float()
        if is_reduced:
            dist.all_reduce(gradient.div_(world))
        if weight in masters:
            masters[weight].grad = gradient.to(masters[weight])
    optimizer.step()
    for index, weight in enumerate(weights):
        weight.data.copy_(masters.get(weight, weight))
        if is_sharded:
            dist.broadcast(weight.data, index % world)


@pytest.mark.slow
@pytest.mark.parametrize("is_sharded", [False, True])
def test_master_weights_by_hand(is_sharded):
    report = diff_runs(partial(train_masters, is_sharded), 2)
    assert report, str(report)
    assert not diff_runs(partial(train_masters, is_sharded, is_reduced=False), 2)


@pytest.mark.slow
def test_a_setting_that_is_a_pair():
    honest = partial(train, optim.Rprop, lr=1e-6)
    root = diff_runs(partial(honest, step_sizes=(1e-6, 25)), 2, reference=honest).findings[0]
    assert "step_sizes[1] is 25, and 50 in the reference" in root.detail


@pytest.mark.slow
def test_a_setting_of_the_programs_own_is_listed_if_it_differs():
    def algorithm(weights, floor):
        optimizer = optim.RMSprop(weights)
        optimizer.defaults["floor"] = optimizer.param_groups[0]["floor"] = floor
        return optimizer

    honest = partial(train, algorithm, floor=1)
    assert not diff_runs(honest, 2).unchecked
    report = diff_runs(partial(honest, floor=2), 2, reference=honest)
    assert list(report.unchecked) == ["the setting floor of RMSprop"]


def offload(dtype, in_the_reference=False):
    model = DistributedDataParallel(regressor())
    optimizer = optim.AdamW(model.parameters())

    def move_state(dtype):
        for state in optimizer.state.values():
            state["exp_avg"] = state["exp_avg"].to(dtype)

    for _ in range(3):
        loss_of(model).backward()
        move_state(model.module[0].weight.dtype)
        optimizer.step()
        optimizer.zero_grad()
        if in_the_reference or dist.get_world_size() > 1:
            move_state(dtype)


def test_state_that_only_the_ranks_keep_in_16_bits():
    root = diff_runs(partial(offload, torch.bfloat16), 2).findings[0]
    assert (root.step, root.kind, root.cause) == (1, "state", "precision")
    report = diff_runs(partial(offload, torch.bfloat16, in_the_reference=True), 2)
    assert report, report


def on_balanced_classes(averages=True):
    net = nn.Sequential(nn.Linear(12, 24), nn.Tanh(), nn.Linear(24, 1))
    for weight in net[2].parameters():
        nn.init.zeros_(weight)
    optimizer = optim.Adam(net.parameters())
    for step in range(3):
        x, y = torch.randn(24, 12), (torch.arange(24) % 2).float()[:, None]
        F.binary_cross_entropy_with_logits(net(my_share(x)), my_share(y)).backward()
        for weight in net.parameters() if averages or step == 0 else ():
            dist.all_reduce(weight.grad)
            weight.grad /= dist.get_world_size()
        if step == 0:
            # It is zero on paper. This is what another order of summing leaves of it.
            net[2].bias.grad.fill_(2**-28 * (dist.get_world_size() - 1))
        optimizer.step()
        optimizer.zero_grad()


def test_a_step_on_a_gradient_that_is_all_rounding_only_at_first():
    report = diff_runs(on_balanced_classes, 2)
    assert report.verdict == "inconclusive", report
    assert "moved 2.bias apart" in report.notes[0]
    assert diff_runs(partial(on_balanced_classes, averages=False), 2).verdict == "diverged"


class WithRateInMomentum(optim.Optimizer):
    def __init__(self, weights, lr, momentum):
        super().__init__(weights, {})
        self.lr, self.momentum = lr, momentum

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            buffer = self.state[weight].setdefault("momentum_buffer", torch.zeros_like(weight))
            weight.sub_(buffer.mul_(self.momentum).add_(weight.grad, alpha=self.lr))


def test_another_class_may_keep_a_multiple_under_the_same_name():
    reference = partial(train, optim.SGD, lr=0.1, momentum=0.9)
    report = diff_runs(partial(train, WithRateInMomentum, lr=0.1, momentum=0.9), 2, reference)
    assert report.verdict == "inconclusive", report
    assert "may mean another thing by that name" in report.notes[0]
    wrong = diff_runs(partial(train, WithRateInMomentum, lr=0.2, momentum=0.9), 2, reference)
    assert (wrong.findings[0].kind, wrong.findings[0].cause) == ("update", "scaled")


@pytest.mark.parametrize(("lr_decay", "verdict"), [(0, "equal"), (0.1, "diverged")])
def test_a_zero_gradient_counts_as_a_step_of_adagrad_only_if_its_rate_decays(lr_decay, verdict):
    def program():
        heads = nn.ModuleList(DistributedDataParallel(regressor()) for _ in range(2))
        optimizer = optim.Adagrad(heads.parameters(), lr_decay=lr_decay)
        for step in range(3):
            optimizer.zero_grad()
            loss_of(heads[step % 2]).backward()
            for weight in heads[1 - step % 2].parameters() if dist.get_world_size() > 1 else ():
                weight.grad = torch.zeros_like(weight)
            optimizer.step()

    assert diff_runs(program, 2).verdict == verdict


@pytest.mark.parametrize("has_gradient", [False, True])
def test_a_weight_that_only_the_ranks_train_by_too_little_to_show(has_gradient):
    def program(first):
        model = regressor()
        model[0].weight.requires_grad_(has_gradient or first == 0)
        optimizer = optim.SGD(list(model.parameters())[first:], 1e-12)
        loss_of(DistributedDataParallel(model)).backward()
        optimizer.step()

    root = diff_runs(partial(program, 0), 2, reference=partial(program, 1)).findings[0]
    assert root.name == "module.0.weight" and "too small to show" in root.detail
