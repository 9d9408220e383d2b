"""Buffers that hold what the reference's do in another form: tallies on each rank, and queues."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from free_runs import diff_runs
from loops import assert_equal, is_parallel, mlp, rank, root_of, shared_batch, train, world
from peers import whole_batch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import rankwise

SLOW = pytest.mark.slow
JUDGES = pytest.mark.parametrize("judge", [rankwise.verify, diff_runs], ids=["check", "diff"])


class Counting(nn.Module):
    def __init__(self, first, count, decay=1, gain=0):
        super().__init__()
        self.register_buffer("tally", first)
        self.count, self.decay, self.gain = count, decay, gain

    def forward(self, x):
        output = x.tanh() - self.gain * self.tally
        self.tally.mul_(self.decay).add_(self.count(x.detach()))
        return output


def winners(x):
    return x.argmax(1).bincount(minlength=24)


def counting(*arguments, broadcasts=False, **options):
    wrap = partial(DistributedDataParallel, broadcast_buffers=broadcasts)
    return partial(train, lambda: mlp(Counting(*arguments, **options)), shared_batch, wrap=wrap)


TALLIES = {
    "integers": (torch.zeros(24, dtype=torch.long), winners),
    "from one": (torch.ones(24), winners),
    "decaying": (torch.zeros(24), lambda x: x.square().sum(0), 0.9),
    "the same on all ranks": (torch.tensor(0), len),
}


@JUDGES
@pytest.mark.parametrize(
    "tally",
    [pytest.param(v, id=k, marks=() if k == "from one" else SLOW) for k, v in TALLIES.items()],
)
def test_a_tally_is_held_to_its_sum_over_the_ranks(tally, judge):
    report = judge(counting(*tally), 2)
    assert_equal(report)
    assert "sum" in report.unchecked["1.tally on each rank"]


@JUDGES
def test_a_tally_that_misses_rows(judge):
    run = counting(torch.zeros(24), lambda x: winners(x[is_parallel() and rank() :]))
    assert root_of(judge(run, 2)).name == "1.tally"


@JUDGES
def test_a_tally_that_ddp_overwrites(judge):
    assert root_of(judge(counting(torch.zeros(24), winners, broadcasts=True), 2)).name == "1.tally"


@JUDGES
@pytest.mark.slow
def test_ddp_may_overwrite_a_count_that_is_the_same_on_all_ranks(judge):
    assert_equal(judge(counting(torch.tensor(0), len, broadcasts=True), 2))
    misses = counting(torch.tensor(0), lambda x: len(x) - 1, broadcasts=True)
    assert root_of(judge(misses, 2)).name == "1.tally"


@JUDGES
def test_a_tally_that_the_model_reads_must_be_reduced(judge):
    report = judge(counting(torch.zeros(24), winners, gain=0.01), 2)
    assert root_of(report).step == 2
    assert "reduce it" in report.unchecked["1.tally on each rank"]


def test_the_reference_may_keep_tallies_too():
    assert_equal(rankwise.verify(counting(*TALLIES["decaying"]), 4, reference_ranks=2))


def test_a_tally_in_a_late_window():
    assert_equal(rankwise.verify(counting(*TALLIES["decaying"]), 2, steps=(2, 3)))


def test_a_tally_may_be_sharded_too():
    def run(misses):
        peers = min(world(), 2)
        part, replica = rank() % peers, rank() // peers

        def count(layer, inputs):
            layer.tally += winners(inputs[0][misses and replica :]).chunk(peers)[part]

        def batch(step):
            return [whole.chunk(world() // peers)[replica] for whole in whole_batch(step)]

        layer = nn.Tanh()
        layer.register_buffer("tally", torch.zeros(24 // peers))
        layer.register_forward_pre_hook(count)
        wrap = partial(DistributedDataParallel, broadcast_buffers=False)
        train(lambda: mlp(layer), batch, wrap=wrap)

    verify = partial(rankwise.verify, ranks=4, place=["1.tally=0"], accept=["duplicated_data"])
    assert_equal(report := verify(partial(run, False)))
    assert "sum" in report.unchecked["1.tally on each rank"]
    assert root_of(verify(partial(run, True))).name == "1.tally"


class Queue(nn.Module):
    """As MoCo's, but the ranks' rows are interleaved."""

    def __init__(self, read, gain=1, length=40):
        super().__init__()
        self.register_buffer("keys", torch.randn(24, length))
        self.read, self.gain, self.position = read, gain if is_parallel() else 1, 0

    def forward(self, x):
        output = x * self.read(x @ self.keys.clone())
        parts = [torch.empty_like(x) for _ in range(world())]
        dist.all_gather(parts, x.detach())
        rows = torch.stack(parts, 1).flatten(0, 1)
        self.keys[:, self.position : self.position + len(rows)] = self.gain * rows.T
        self.position = (self.position + len(rows)) % min(32, self.keys.shape[1])
        return output


def queueing(read=lambda scores: scores.logsumexp(1, keepdim=True), **options):
    return partial(train, lambda: mlp(Queue(read, **options)), shared_batch)


@JUDGES
def test_a_queue_may_hold_its_rows_in_another_order(judge):
    report = judge(queueing(), 2)
    assert_equal(report)
    assert "1.keys's order" in report.unchecked
    assert root_of(judge(queueing(gain=1.01), 2)).name == "1.keys"


@JUDGES
def test_a_queue_may_hold_just_the_last_batch(judge):
    assert_equal(judge(queueing(length=16), 2))


def test_a_model_that_depends_on_the_order_of_a_queue():
    assert root_of(rankwise.verify(queueing(lambda scores: scores[:, 1:2]), 2)).step == 2


@JUDGES
@pytest.mark.parametrize("dtype", [torch.float32, torch.long])
def test_a_replica_that_misses_its_last_update_is_no_tally(judge, dtype):
    def run():
        steps = iter([1, 2, 3 * (rank() == 0)])
        counting(torch.zeros(24, dtype=dtype), lambda x: next(steps) * (torch.arange(24) - 9))()

    finding = root_of(judge(run, 2))
    assert (finding.step, finding.kind) == (3, "buffer")


@JUDGES
def test_a_buffer_that_starts_empty_is_accounted_for(judge):
    class Observer(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.empty(0))

        def forward(self, x):
            self.mean = x.detach().mean(0)
            return x

    def wrap(model):
        return nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)

    report = judge(partial(train, lambda: mlp(Observer()), shared_batch, wrap=wrap), 2)
    assert not report or "1.mean" in report.unchecked, str(report)


@pytest.mark.parametrize("judge", [rankwise.verify, diff_runs])
def test_elements_that_differ_beside_a_sentinel_are_listed(judge):
    def program(share):
        def build():
            model = mlp()
            model.register_buffer("best", torch.full((8,), 1e9))
            return model

        def after_step(model, optimizer, step):
            model.best[step] = share ** is_parallel()

        train(build, shared_batch, after_step=after_step)

    assert "best" not in judge(partial(program, 1), 2).unchecked
    assert "sentinel" in judge(partial(program, 0.5), 2).unchecked["best"]
