"""What belongs to a row, and reaches the pass in a form that cannot be followed."""

import contextlib
import pickle
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from free_runs import diff_runs
from loops import (
    assert_equal,
    assert_inconclusive,
    classify,
    gathered,
    is_parallel,
    loaded,
    mine,
    mlp,
    own_batch,
    rank,
    root_of,
    shared_batch,
    train,
    world,
)
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, default_collate

import rankwise
from rankwise._program.randomness import watch_python

pytestmark = pytest.mark.slow


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(mlp(nn.Dropout(0.1)) for _ in range(4))

    def forward(self, x):
        output, chosen = torch.zeros(len(x), 5), x[:, :4].argmax(1)
        for number, expert in enumerate(self.experts):
            rows = torch.where(chosen == number)[0]
            output = output.index_add(0, rows, expert(x[rows]))
        return output


def test_an_experts_dropout_on_interleaved_rows_is_no_alarm():
    report = rankwise.verify(lambda: train(Experts, loaded()), 2)
    assert_inconclusive(report, "joined by their shapes alone")


def test_an_experts_dropout_hides_no_factor():
    assert_equal(rankwise.verify(partial(train, Experts), 2))
    summed = partial(train, Experts, loss=lambda *a: world() * classify(*a))
    assert root_of(rankwise.verify(summed, 2)).cause == "scaled"


NEGATIVES = {
    "numpy": lambda rows: np.random.randint(5, size=rows),
    "python": lambda rows: [random.randrange(5) for _ in range(rows)],
    "item": lambda rows: [torch.randint(5, (1,)).item() for _ in range(rows)],
}


@pytest.mark.parametrize("draw", NEGATIVES.values(), ids=NEGATIVES)
def test_negatives_that_are_no_tensor_are_no_alarm(draw):
    def batch(step):
        random.seed(step + rank())
        np.random.seed(step + rank())
        x, y = shared_batch(step)
        return x, y, draw(len(x))

    def loss(model, batch):
        x, y, negatives = batch
        scores, rows = model(x), torch.arange(len(x))
        return (scores[rows, negatives] - scores[rows, y]).sigmoid().mean()

    report = rankwise.verify(partial(train, batch=batch, loss=loss), 2)
    assert_inconclusive(report, "has a value for each row")


def test_a_range_of_rows_excuses_nothing():
    def loss(model, batch):
        return -world() * model(batch[0]).log_softmax(1)[np.arange(len(batch[1])), batch[1]].mean()

    assert root_of(rankwise.verify(partial(train, loss=loss), 2)).cause == "scaled"


def test_a_window_that_is_drawn_for_each_row_in_the_loss_is_no_alarm():
    def loss(model, batch):
        random.seed(rank())
        rows = [row[(start := random.randrange(3)) : start + 2] for row in model(batch[0])]
        return torch.stack(rows).square().mean()

    report = rankwise.verify(partial(train, batch=shared_batch, loss=loss), 2)
    assert_inconclusive(report, "the random number drawn at")


def test_a_number_that_is_drawn_before_the_last_step_is_doubted_in_it():
    def batch(step):
        x, y = shared_batch(step)
        return x, y, 1 if step < 3 else random.random()

    def loss(model, batch):
        return classify(model, batch) * batch[2]

    def program():
        random.seed(rank())
        train(batch=batch, loss=loss)

    assert_inconclusive(rankwise.verify(program, 2), "the random number drawn at")


@pytest.mark.parametrize("is_encoded", [False, True])
def test_a_weight_may_start_from_the_rows_of_a_gathered_batch(is_encoded):
    @torch.no_grad()
    def build():
        rows = loaded()(0)[0]
        rows = nn.Linear(12, 12)(rows) if is_encoded else rows
        model = nn.Linear(12, 16 if is_encoded else 24)
        model.weight[:16].copy_(gathered(rows))
        return model

    assert rankwise.verify(lambda: train(build, loaded()), 2).verdict != "diverged"


OFFSETS = {
    "tolist": lambda rows: torch.randint(3, (rows,)).tolist(),
    "elements": lambda rows: torch.randint(3, (rows,)),
    "generator": lambda rows: np.random.default_rng(rank()).integers(3, size=rows),
    "legacy": lambda rows: np.random.RandomState(rank()).randint(3, size=rows),
    "instance": lambda rows: random.Random(rank()).choices(range(3), k=rows),
}


@pytest.mark.parametrize("draw", OFFSETS.values(), ids=OFFSETS)
def test_rows_that_are_cropped_at_drawn_bounds_are_no_alarm(draw):
    def loss(model, batch):
        padded = zip(nn.functional.pad(batch[0], (1, 1)), draw(len(batch[0])), strict=True)
        return classify(model, (torch.stack([row[at : at + 12] for row, at in padded]), batch[1]))

    assert rankwise.verify(lambda: train(batch=loaded(), loss=loss), 2).verdict != "diverged"


def test_drawn_offsets_that_pick_the_references_rows_excuse_nothing():
    def program():
        text, offsets = torch.randn(256), torch.randint(200, (4, 16))

        def batch(step):
            x = torch.stack([text[at : at + 12] for at in offsets[step].chunk(world())[rank()]])
            return x, x[:, :5].argmax(1)

        train(batch=batch, loss=lambda model, b: (model(b[0]) - model(b[0]).mean(0)).exp().mean())

    assert rankwise.verify(program, 2).verdict == "diverged"


@pytest.mark.parametrize("batch", [shared_batch, own_batch])
def test_a_task_that_each_rank_draws_is_no_alarm(batch):
    def program(seed=rank, scale=lambda: 1):
        tasks = random.Random(seed())

        def loss(model, batch):
            task = tasks.choice(["first", "second", "third", "fourth"])
            return scale() * model(batch[0])[:, len(task) - 5 + (task[0] == "t")].square().mean()

        train(batch=batch, loss=loss)

    assert_inconclusive(rankwise.verify(program, 2), "the random number drawn at")
    assert_equal(rankwise.verify(partial(program, lambda: 0), 2))
    assert root_of(rankwise.verify(partial(program, lambda: 0, world), 2)).cause == "scaled"


def test_a_weight_in_the_loss_may_warm_up_over_fewer_steps_on_more_ranks():
    def program(batch, is_scheduled=True):
        def loss(model, numbered):
            (x, y), step = numbered
            scores, weight = model(x), (step if is_scheduled else 1) * world() / 8
            return nn.functional.cross_entropy(scores, y) + weight * scores.square().mean()

        train(batch=lambda step: (batch(step), step), loss=loss)

    assert_inconclusive(rankwise.verify(partial(program, own_batch), 2), "another schedule")
    assert rankwise.verify(partial(program, own_batch, False), 2).verdict == "diverged"
    assert rankwise.verify(partial(program, shared_batch), 2).verdict == "diverged"


def test_a_rate_that_falls_to_zero_early_is_not_simply_followed():
    def program(length):
        def after_step(model, optimizer, step):
            optimizer.param_groups[0]["lr"] = 1e-3 * max(0, 1 - step * world() / length)

        train(after_step=after_step)

    assert_equal(rankwise.verify(partial(program, 16), 2))
    assert_inconclusive(rankwise.verify(partial(program, 4), 2), "falls to zero")


MASKS = {
    "numpy": lambda rows: torch.tensor(np.random.default_rng(rank()).random(rows)),
    "legacy": lambda rows: torch.tensor(np.random.RandomState(rank()).rand(rows)),
    "python": lambda rows: torch.tensor(random.Random(rank()).choices([0.0, 1.0], k=rows)),
    "generator": lambda rows: torch.rand(rows, generator=torch.Generator().manual_seed(rank())),
}


@pytest.mark.parametrize("draw", MASKS.values(), ids=MASKS)
def test_a_recorded_module_may_draw_from_any_generator(draw):
    class DropRows(nn.Module):
        def forward(self, x):
            return x * (draw(len(x)) > 0.5)[:, None]

    report = diff_runs(partial(train, lambda: mlp(DropRows()), shared_batch), 2)
    assert_inconclusive(report, "drew random numbers")


def test_a_watched_generator_passes_for_numpys_own():
    earlier, heard = np.random.RandomState(0), []
    with contextlib.ExitStack() as stack:
        watch_python(stack, heard.append)
        watched = np.random.RandomState(0)
        assert isinstance(earlier, np.random.RandomState)
        assert not isinstance(watched, np.random.Generator)
        assert [earlier.rand()] == [watched.rand()] == heard
        assert pickle.loads(pickle.dumps(watched)).rand() == earlier.rand()
    assert np.random.RandomState is type(earlier)


def collated(extra):
    def collate(rows):
        x, y = default_collate(rows)
        return x, y, extra(y)

    data = TensorDataset(torch.randn(64, 12), torch.randint(5, (64,)))
    batches = iter(DataLoader(data, 8, sampler=DistributedSampler(data), collate_fn=collate))
    return lambda step: next(batches)


def test_a_collator_may_give_positions_in_its_flattened_batch():
    def program():
        batch = collated(lambda y: y + 5 * torch.arange(len(y)))
        train(batch=batch, loss=lambda model, b: -model(b[0]).log_softmax(1).flatten()[b[2]].mean())

    assert_inconclusive(rankwise.verify(program, 2), "positions within itself")


def test_labels_that_a_collator_counts_need_an_offset_among_gathered_rows():
    def loss(offset, model, batch):
        x, _, labels = batch
        return nn.functional.cross_entropy(model(x) @ gathered(x[:, :5]).T, labels + offset(x))

    def program(offset):
        train(batch=collated(lambda y: torch.arange(len(y))), loss=partial(loss, offset))

    assert_equal(rankwise.verify(partial(program, lambda x: rank() * len(x)), 2))
    report = rankwise.verify(partial(program, lambda x: 0), 2)
    assert_inconclusive(report, "positions within")
    assert "may need an offset for each rank" in str(report)


def test_weights_that_add_up_to_one_are_no_alarm():
    def program(total):
        def loss(model, batch):
            x, y, weights = batch
            return (nn.functional.cross_entropy(model(x), y, reduction="none") * weights).sum()

        train(batch=collated(lambda y: torch.full(y.shape, total / len(y))), loss=loss)

    assert_inconclusive(rankwise.verify(partial(program, 1), 2), "add up to 1")
    assert root_of(rankwise.verify(partial(program, 8), 2)).cause == "scaled"


def test_a_running_mean_that_numpy_keeps_must_be_reduced():
    def program(is_reduced):
        running = np.zeros(12, "f")

        def batch(step):
            x, y = shared_batch(step)
            mean = x.mean(0)
            if is_reduced:
                dist.all_reduce(mean.div_(world()))
            running[:] = 0.9 * running + 0.1 * mean.numpy()
            return x - torch.from_numpy(running), y

        train(batch=batch)

    assert_equal(rankwise.verify(partial(program, True), 2))
    assert rankwise.verify(partial(program, False), 2).verdict == "diverged"


LOTS = {
    "permutation": lambda rows: torch.randperm(rows)[: rows // 2],
    "sorted": lambda rows: torch.rand(rows).argsort()[: rows // 2],
    "multinomial": lambda rows: torch.ones(rows).multinomial(rows // 2),
}


class StochasticDepth(nn.Linear):
    def __init__(self, choose):
        super().__init__(24, 24)
        self.choose = choose

    def forward(self, x):
        kept = self.choose(len(x))
        return x.index_add(0, kept, super().forward(x[kept]), alpha=2)


@pytest.mark.parametrize("choose", LOTS.values(), ids=LOTS)
def test_rows_that_are_chosen_by_lot_are_no_alarm(choose):
    def loss(model, batch):
        kept = choose(len(batch[0]))
        return nn.functional.cross_entropy(model(batch[0])[kept], batch[1][kept])

    in_model = partial(train, lambda: mlp(StochasticDepth(choose)))
    assert_inconclusive(rankwise.verify(in_model, 2), "among a rank's own rows")
    assert_inconclusive(rankwise.verify(partial(train, loss=loss), 2))


def test_an_unseen_draw_excuses_the_outputs_after_it():
    report = rankwise.verify(partial(train, lambda: mlp(nn.RReLU())), 2)
    assert_inconclusive(report, "fused kernel")


def test_a_row_that_two_joined_batches_share_gets_its_own_masks():
    def run():
        data = torch.randn(3, 12, 12, generator=torch.Generator().manual_seed(world()))
        data[:, 5] = data[:, 2]
        labelled = iter(DataLoader(mine(data[:, :4], 1).flatten(0, 1), 4 // world()))
        others = iter(DataLoader(mine(data[:, 4:], 1).flatten(0, 1), 8 // world()))

        def loss(model, _):
            x, more = next(labelled), next(others)
            a, b = model(torch.cat([x, more])).split([len(x), len(more)])
            return a.square().mean() + b.tanh().mean()

        train(lambda: mlp(nn.Dropout(0.3)), loss=loss)

    assert_equal(rankwise.verify(run, 2))


def test_a_loaders_own_seed_excuses_nothing():
    def run():
        torch.manual_seed(rank())
        train(lambda: mlp(nn.BatchNorm1d(24)), loaded())

    root = root_of(rankwise.verify(run, 2))
    assert (root.step, root.mistake) == (1, "batch_statistics")


@pytest.mark.parametrize("dim", [0, 1], ids=["rows", "positions"])
def test_filler_in_a_recording_is_not_other_data(dim):
    def batch(step):
        x = torch.randn(7, 7, 12, generator=torch.Generator().manual_seed(step))
        filled = nn.functional.pad(x.movedim(dim, -1), (0, -7 % world())).movedim(-1, dim)
        return mine(filled, dim)

    def run(masks):
        def loss(model, x):
            weights = x.any(-1, keepdim=True) if masks else 1
            return (model(x).square() * weights).sum() * world() / 49

        train(lambda: mlp(nn.Dropout(0.1)), batch, loss)

    assert_inconclusive(diff_runs(partial(run, True), 2), "--no-dropout")
    assert_equal(diff_runs(partial(run, True), 2, dropout=False))
    assert root_of(diff_runs(partial(run, False), 2, dropout=False)).kind != "input"


@pytest.mark.parametrize("is_looked_up", [False, True])
def test_timesteps_from_another_range_are_not_equal(is_looked_up):
    def run(top):
        def batch(step):
            x, y = own_batch(step)
            times = torch.randint(top if is_parallel() else 100, (len(x), 1))
            return x * (torch.linspace(1, 0.1, 100)[times] if is_looked_up else times / 100), y

        train(batch=batch)

    assert_equal(rankwise.verify(partial(run, 100), 2))
    assert_inconclusive(rankwise.verify(partial(run, 50), 2), "to=50", "to=100")


class HardNegatives(nn.Linear):
    def __init__(self, factor):
        super().__init__(12, 4)
        self.factor = factor

    def forward(self, x):
        own = super().forward(x)
        scores = own @ gathered(own).T
        return self.factor * scores.gather(1, scores.detach().softmax(1).multinomial(1)).tanh()


def test_negatives_drawn_from_gathered_rows_in_another_order_are_no_alarm():
    def run(factor):
        build = partial(HardNegatives, factor if is_parallel() else 1)
        train(build, loaded(), lambda model, batch: model(batch[0]).mean())

    assert_inconclusive(rankwise.verify(partial(run, 1), 2), "rank after rank")
    assert rankwise.verify(partial(run, 1.1), 2).verdict == "diverged"


class Negatives(nn.Linear):
    def __init__(self, draw):
        super().__init__(12, 20)
        self.draw = draw

    def forward(self, x):
        return super().forward(x)[:, self.draw()].square().mean()


def with_negatives(draw):
    return partial(train, partial(Negatives, draw), loss=lambda model, batch: model(batch[0]))


def test_the_weights_of_a_draw_with_replacement_are_compared():
    def draw(power):
        weights = torch.arange(1.0, 21) ** (power if is_parallel() else 0.75)
        return weights.multinomial(5, True, generator=torch.Generator().manual_seed(0))

    assert_equal(rankwise.verify(with_negatives(partial(draw, 0.75)), 2))
    assert root_of(rankwise.verify(with_negatives(partial(draw, 1)), 2)).mistake == "distribution"


def test_a_permutation_of_half_the_classes_is_not_equal():
    run = with_negatives(lambda: torch.randperm(20 // world(), generator=torch.Generator())[:5])
    assert_inconclusive(rankwise.verify(run, 2), "n = 10")


def test_a_collator_may_give_the_order_of_its_rows():
    def loss(model, batch):
        x, y, order = batch
        return nn.functional.cross_entropy(model(x)[order], y[order])

    def program():
        train(batch=collated(lambda y: torch.arange(len(y)).roll(1)), loss=loss)

    assert_inconclusive(rankwise.verify(program, 2), "positions within itself")


def test_a_short_rank_may_fill_up_with_rows_that_weigh_nothing():
    def loss(filler, model, batch):
        x, y = map(mine, batch)
        short = -len(batch[0]) % world() * (rank() == world() - 1)
        weights = nn.functional.pad(torch.ones(len(x)), (0, short), value=filler)
        x, y = torch.cat([x, x[:short]]), torch.cat([y, y[:short]])
        each = nn.functional.cross_entropy(model(x), y, reduction="none")
        return (each * weights).sum() * world() / len(batch[0])

    def program(filler):
        x, y = torch.randn(4, 7, 12), torch.randint(5, (4, 7))
        train(batch=lambda step: (x[step], y[step]), loss=partial(loss, filler))

    assert_equal(rankwise.verify(partial(program, 0), 2))
    assert not rankwise.verify(partial(program, 0.5), 2)


def test_an_all_reduce_for_the_log_must_leave_the_targets_alone():
    def loss(copy, model, batch):
        dist.all_reduce(copy(batch[2]))
        return nn.functional.mse_loss(model(batch[0])[:, 0], batch[2])

    def program(copy):
        train(batch=collated(lambda y: y.float()), loss=partial(loss, copy))

    assert_equal(rankwise.verify(partial(program, torch.clone), 2))
    assert root_of(rankwise.verify(partial(program, torch.detach), 2)).step == 1


def test_a_drawn_first_state_with_the_examples_second():
    def loss(model, batch):
        return model(batch[0].view(-1, 3, 4), torch.randn(1, len(batch[0]), 6))[0].square().mean()

    def run():
        train(lambda: nn.GRU(4, 6, batch_first=True), loaded(), loss)

    assert_inconclusive(rankwise.verify(run, 2), "has no row for each example")
