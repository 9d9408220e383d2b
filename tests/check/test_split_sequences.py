"""Ranks that load the same rows and draw by their own seeds: do they split the work?"""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from loops import assert_equal, assert_inconclusive, mine, rank, root_of, train, world
from torch import nn
from torch.distributed.nn.functional import all_gather
from torch.utils.data import DataLoader

import rankwise

pytestmark = pytest.mark.slow


def unsharded(rows):
    batches = iter(DataLoader(rows, 4))
    return lambda step: next(batches)


class Tagger(nn.Module):
    def __init__(self, enter):
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(30, 8), nn.Dropout(0.1)
        self.head, self.enter = nn.Linear(8, 30), enter

    def forward(self, tokens):
        return self.head(self.enter(self.embedding(tokens), self.dropout).tanh())


def train_tagger(enter, cut=lambda tokens: mine(tokens, 1)):
    def loss(model, tokens):
        return F.cross_entropy(model(tokens).transpose(1, 2), cut(tokens))

    train(partial(Tagger, enter), unsharded(torch.randint(30, (12, 10))), loss)


def test_dropout_after_the_split_is_no_repeated_work():
    run = partial(train_tagger, lambda hidden, dropout: dropout(mine(hidden, 1)))
    assert_equal(rankwise.verify(run, 2))


def test_dropout_before_the_split_leaves_a_doubt():
    run = partial(train_tagger, lambda hidden, dropout: mine(dropout(hidden), 1))
    assert_inconclusive(rankwise.verify(run, 2), "each draw them for the same rows")


def test_dropout_without_a_split_hides_no_repeated_work():
    run = partial(train_tagger, lambda hidden, dropout: dropout(hidden), lambda tokens: tokens)
    assert root_of(rankwise.verify(run, 2)).mistake == "duplicated_data"


def test_a_gradient_that_is_all_rounding_hides_no_repeated_work():
    class Contrastive(nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.key = nn.Linear(6, 6), nn.Linear(6, 6)

        def forward(self, x):
            own = F.scaled_dot_product_attention(self.query(x), self.key(x), x).mean(1)
            features = F.normalize(torch.cat(all_gather(own)))
            return F.cross_entropy(10 * features @ features.T, torch.arange(len(features)))

    def run():
        train(Contrastive, unsharded(torch.randn(12, 5, 6)), lambda model, x: model(x))

    assert root_of(rankwise.verify(run, 2)).mistake == "duplicated_data"


def test_each_rank_may_draw_from_a_domain_of_its_own():
    def run():
        corner = torch.tensor([rank() / world()] + [0.0] * 11)
        train(batch=lambda step: (corner + torch.rand(8, 12) / world(), torch.randint(5, (8,))))

    assert_inconclusive(rankwise.verify(run, 2), "--accept local_constants")
    assert_equal(rankwise.verify(run, 2, accept=["local_constants"]))
