"""The sharded folders of FSDP1, of Accelerate's FSDP and of torchtitan."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed.checkpoint as dcp
from accelerate.utils import save_fsdp_model, save_fsdp_optimizer
from diff_command import assert_holds, diff
from programs import plain, with_torchtitan
from torch.distributed import fsdp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from rankwise._spawn import run_on_ranks

FSDP, SHARDED = fsdp.FullyShardedDataParallel, fsdp.StateDictType.SHARDED_STATE_DICT


def save_with_fsdp1(folder, use_orig_params):
    units = {"auto_wrap_policy": ModuleWrapPolicy({plain.Block}), "device_id": torch.device("cpu")}
    model = FSDP(plain.build(), use_orig_params=use_orig_params, **units)
    optimizer = torch.optim.AdamW(model.parameters())
    rank = torch.distributed.get_rank()
    plain.loss_of(model, plain.batches()[rank]).backward()
    optimizer.step()

    def state():
        return {"model": model.state_dict(), "optimizer": FSDP.optim_state_dict(model, optimizer)}

    whole = state()
    with FSDP.state_dict_type(model, SHARDED):
        dcp.save(state(), checkpoint_id=folder / "sharded")
    # Accelerate starts FSDP only on a GPU, but its functions that save need none.
    configs = dict.fromkeys(("state_dict_config", "optim_state_dict_config"))
    plugin = SimpleNamespace(fsdp_version=1, state_dict_type=SHARDED, **configs)
    accelerator = SimpleNamespace(process_index=rank, num_processes=2, is_fsdp2=False)
    with patch("accelerate.utils.fsdp_utils.logger"):
        save_fsdp_model(plugin, accelerator, model, folder / "accelerate")
        save_fsdp_optimizer(plugin, accelerator, optimizer, model, folder / "accelerate")
    return whole


def test_fsdp1_equals_its_full_state_dict(tmp_path):
    # With use_orig_params on a CPU, the full optimizer state has exp_avg_sq in exp_avg's place.
    whole = run_on_ranks(lambda: save_with_fsdp1(tmp_path / "flat", False), 2)[0]
    run_on_ranks(lambda: save_with_fsdp1(tmp_path / "original", True), 2)
    folders = [tmp_path / a / b for a in ("flat", "original") for b in ("sharded", "accelerate")]
    torch.save(whole, tmp_path / "whole.pt")
    whole["optimizer"]["state"][plain.DOUBLED]["exp_avg"][32, 0] += 1
    torch.save(whole, tmp_path / "changed.pt")
    order = "--ignore", "*.params.*"  # the two ways list the weights in different orders
    for folder in folders:
        assert_holds(folder, dict(whole["model"]), plain.DOUBLED)
        diff(tmp_path / "whole.pt", folder, *order).assert_equal(4 * len(whole["model"]))
        changed = diff(tmp_path / "changed.pt", folder, *order)
        assert list(changed.causes) == [f"optimizer.state.{plain.DOUBLED}.exp_avg"]


def save_with_torchtitan(parallelism, folder):
    trainer = with_torchtitan.titan.Trainer

    def with_checkpoints(config):
        config.checkpoint.enable, config.checkpoint.last_save_model_only = True, False
        config.checkpoint.folder = str(folder)
        return trainer(config)

    with patch.object(with_torchtitan.titan, "Trainer", with_checkpoints):
        with_torchtitan.train(parallelism)


@pytest.mark.parametrize("parallelism", ["data_parallel_shard", "tensor_parallel"])
def test_torchtitan_equals_its_conversion_to_one_file(tmp_path, parallelism):
    run_on_ranks(lambda: save_with_torchtitan(parallelism, tmp_path), 2)
    dcp_to_torch_save(tmp_path / "step-3", tmp_path / "whole.pt")
    state = torch.load(tmp_path / "whole.pt", weights_only=False)
    weights = {name: value for name, value in state.items() if torch.is_tensor(value)}
    same = assert_holds(tmp_path / "step-3", weights, "layers.1.attention.wo.weight")
    assert "train_state.step" in same.unchecked
    outcome = diff(tmp_path / "whole.pt", tmp_path / "step-3", "--ignore", "dataloader")
    assert (outcome.code, outcome.unchecked) == (0, {})
    assert outcome.report["checked"] > 3 * len(weights)
