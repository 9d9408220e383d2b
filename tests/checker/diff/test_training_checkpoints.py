"""Checkpoints that hold more than a model, against models and against each other."""

import pytest
import torch
from diff_command import assert_holds


@pytest.fixture
def state():
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 4)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(5, 3)).square().sum().backward()
    optimizer.step()
    rest = {"epoch": 2, "rng_state": torch.get_rng_state()}
    return {"model": dict(model.state_dict()), "optimizer": optimizer.state_dict()} | rest


@pytest.fixture
def folder(save, state):
    def write(name):
        save(f"{name}/optimizer.pt", state["optimizer"])
        save(f"{name}/scheduler.pt", {"last_epoch": 1})
        return save(f"{name}/model.safetensors", state["model"]).parent

    return write


def test_against_a_model_the_rest_is_unchecked(save, state):
    same = assert_holds(save("full.pt", state), state["model"], "weight")
    assert {"epoch", "rng_state", "optimizer.state.1.exp_avg"} <= set(same.unchecked)


def test_a_weight_that_the_model_lacks_is_still_missing(diff, save, state):
    state |= {"head.weight": torch.ones(2), "sparse": torch.eye(2).to_sparse()}
    outcome = diff(save("model.pt", {"weight": state["model"]["weight"]}), save("full.pt", state))
    assert set(outcome.causes) == {"model.bias", "head.weight", "sparse"}


def test_a_checkpoint_that_lost_its_optimizer_is_no_model(diff, save, state, folder):
    full, lost = folder("full"), folder("lost")
    (lost / "optimizer.pt").unlink()
    assert diff(full, lost).causes["optimizer.state.0.exp_avg"] == "missing"
    full = save("full.pt", state)
    del state["optimizer"]
    assert diff(full, save("lost.pt", state)).causes["optimizer.state.0.exp_avg"] == "missing"


def test_damaged_state_matters_only_where_it_is_compared(diff, state, folder):
    damaged = folder("damaged")
    (damaged / "optimizer.pt").write_text("version https://git-lfs.github.com/spec/v1\n")
    same = assert_holds(damaged, state["model"], "bias")
    assert "Git LFS" in same.unchecked["training_state"]
    diff(folder("full"), damaged).assert_refused("optimizer.pt is a Git LFS pointer")
    assert diff(damaged, damaged).code == 3
    diff(folder("full"), damaged, "--ignore", "training_state").assert_equal(2)


def test_each_ranks_generator_is_compared_in_the_same_layout(diff, save, folder):
    def with_generators(name, *seeds):
        for rank, seed in enumerate(seeds):
            save(f"{name}/rng_state_{rank}.pth", {"cpu": torch.tensor([seed])})
        return folder(name)

    two = with_generators("two", 0, 1)
    assert list(diff(two, with_generators("other", 0, 2)).causes) == ["rng_state_1.cpu"]
    three = with_generators("three", 5, 6, 7)
    outcome = diff(two, three)
    outcome.assert_equal(2 + 6)
    assert "different layouts" in outcome.unchecked["rng_state_1.cpu"]
    (three / "rng_state_1.pth").unlink()
    diff(two, three).assert_refused("rng_state_1.pth is missing")


def test_place_is_refused_where_it_has_no_effect(diff, folder):
    diff(folder("a"), folder("b"), "--place", "w=0").assert_refused("--place applies to")
