"""A rank that prepares its shard by that shard's own statistics, before any batch is made."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from loops import assert_equal, assert_inconclusive, rank, train, world
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Subset, TensorDataset

import rankwise


def examples():
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(64, 12, generator=generator), torch.randint(5, (64,), generator=generator)
    return x + 3, y


def shard(tensor):
    return tensor[rank() :: world()]


def sliced(x, y):
    return lambda step: (x[4 * step : 4 * step + 4], y[4 * step : 4 * step + 4])


def indexed(x, y):
    return lambda step: (x[rows := torch.randint(len(x), (4,))], y[rows])


def stacked(x, y):
    def batch(step):
        rows = range(step, step + 8, 2)
        return torch.stack([x[row] for row in rows]), torch.stack([y[row] for row in rows])

    return batch


def from_dataset(data, **options):
    batches = iter(DataLoader(data, 4, shuffle=True, **options))
    return lambda step: next(batches)


def loaded(x, y):
    return from_dataset(TensorDataset(x, y))


def loaded_by_workers(x, y):
    return from_dataset(Subset(TensorDataset(x, y), range(24)), num_workers=1)


def listed(x, y):
    return from_dataset(list(zip(x, y, strict=True)))


def centred(x, known):
    return x - known.mean(0)


def standardised_in_place(x, known):
    deviation, mean = torch.std_mean(known, dim=0)
    return x.sub_(mean).div_(deviation + 1e-6)


def scaled_by_a_number(x, known):
    return x / known.abs().max().item()


def clipped(x, known):
    return x.clamp(max=known.quantile(0.9))


def with_a_column_centred(x, known):
    x[:, 0] -= known[:, 0].mean()
    return x


def whitened(x, known):
    return x @ torch.linalg.cholesky(torch.cov(known.T)).inverse().T


FEEDS = [indexed, stacked, loaded_by_workers, listed]
WAYS = [standardised_in_place, scaled_by_a_number, clipped, with_a_column_centred, whitened]


@pytest.mark.parametrize(
    ("prepare", "feed"),
    [
        (centred, sliced),
        (centred, loaded),
        *(pytest.param(centred, feed, marks=pytest.mark.slow) for feed in FEEDS),
        *(pytest.param(way, sliced, marks=pytest.mark.slow) for way in WAYS),
    ],
)
def test_statistics_must_be_those_of_all_the_data(prepare, feed):
    def run(is_local):
        x, y = examples()
        train(batch=feed(prepare(shard(x), shard(x) if is_local else x), shard(y)))

    assert_equal(rankwise.verify(partial(run, False), 2))
    report = rankwise.verify(partial(run, True), 2)
    assert_inconclusive(report, "test_shard_statistics.py", "local_constants")


def test_a_shard_with_as_many_rows_as_columns():
    def run():
        x, y = (shard(tensor[:24]) for tensor in examples())
        train(batch=loaded(centred(x, x), y))

    assert_inconclusive(rankwise.verify(run, 2), "local_constants")


def test_they_can_be_accepted():
    def run():
        x, y = map(shard, examples())
        train(batch=loaded(centred(x, x), y))

    assert_equal(rankwise.verify(run, 2, accept=["local_constants"]))


def by_a_reduced_sum(x):
    total = shard(x).sum(0)
    dist.all_reduce(total)
    return shard(x) - total / len(x)


def row_by_row(x):
    return shard(x) - shard(x).mean(1, keepdim=True)


def example_by_example(x):
    return torch.stack([(row - row.mean()) / row.std() for row in shard(x)])


def example_by_example_in_place(x):
    for i, row in enumerate(x := shard(x)):
        x[i] = row - row.mean()
    return x


def recording_by_recording(x):
    return torch.cat([part - part.mean(0) for part in shard(x.view(4, 16, 12))])


def drawn_on_each_rank(x):
    return torch.randn(32, 12, generator=torch.Generator().manual_seed(rank())) - x.mean(0)


def augmented_at_random(x):
    torch.manual_seed(rank())
    return shard(x) + 0.1 * x.std() * torch.randn_like(shard(x))


def in_an_order_of_its_own(x):
    x = shard(x)
    return x[(x - x.mean(0)).norm(dim=1).argsort()]


def test_what_a_rank_may_do_to_its_shard():
    ways = [by_a_reduced_sum, row_by_row, example_by_example, example_by_example_in_place]
    ways += [
        recording_by_recording,
        drawn_on_each_rank,
        augmented_at_random,
        in_an_order_of_its_own,
    ]

    def run():
        x = sum(prepare(examples()[0])[:32] for prepare in ways)
        train(batch=loaded(x / 8, shard(examples()[1])[:32]))

    assert_equal(rankwise.verify(run, 2))


def test_each_example_may_be_standardised_as_it_is_taken():
    def batch(step):
        x, y = (tensor[world() * step + rank()] for tensor in examples())
        return torch.stack([x - x.mean()]), y[None]

    assert_equal(rankwise.verify(partial(train, batch=batch), 2))


def test_a_dataset_that_applies_them_unseen():
    class Centred(Dataset):
        def __init__(self, is_local):
            x, y = examples()
            self.x, self.y, self.mean = shard(x), shard(y), (shard(x) if is_local else x).mean(0)

        def __len__(self):
            return len(self.x)

        def __getitem__(self, row):
            return self.x[row] - self.mean, self.y[row]

    def run(is_local):
        train(batch=from_dataset(Centred(is_local)))

    assert_equal(rankwise.verify(partial(run, False), 2))
    assert_inconclusive(rankwise.verify(partial(run, True), 2), "local_constants")


def test_what_numpy_did_is_listed_as_taken_as_given():
    def run():
        x, y = map(shard, examples())
        train(batch=loaded(torch.from_numpy(x.numpy() - x.numpy().mean(0)), y))

    assert (
        "taken as given" in rankwise.verify(run, 2).unchecked["how the data was read and prepared"]
    )


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("batches", [sliced, loaded])
def test_features_that_a_frozen_model_computed(batches, in_place):
    def run(seen):
        (x, y), encoder = examples(), torch.nn.Linear(12, 12).requires_grad_(False)
        features, mean = encoder(shard(x)), encoder(seen(x)).mean(0)
        train(batch=batches(features.sub_(mean) if in_place else features - mean, shard(y)))

    assert_equal(rankwise.verify(partial(run, lambda x: x), 2))
    assert_inconclusive(rankwise.verify(partial(run, shard), 2), "statistic")


def test_a_vocabulary_that_each_rank_takes_from_its_shard():
    def program(is_shared):
        texts = torch.randint(20, (48, 8)).tolist()
        known = texts if is_shared else texts[rank() :: world()]
        words = list(dict.fromkeys(word for text in known for word in text))
        ids = torch.tensor([[words.index(word) for word in text] for text in texts])
        data = TensorDataset(ids, torch.randint(5, (48,)))
        batches = iter(DataLoader(data, 12 // world(), sampler=DistributedSampler(data)))
        train(lambda: nn.EmbeddingBag(20, 5), lambda _: next(batches))

    assert_equal(rankwise.verify(partial(program, True), 2))
    assert_inconclusive(rankwise.verify(partial(program, False), 2), "vocabulary")
