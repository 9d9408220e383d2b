"""torchtitan's own Trainer on a tiny Llama 3."""

import dataclasses
import os
import sys
import tempfile
from unittest.mock import MagicMock, patch

import torch
import torch.distributed as dist

for _absent in ("datasets", "datasets.distributed", "torch.utils.tensorboard"):
    sys.modules[_absent] = MagicMock()
sys.modules["torchtitan.models.moe.kernels"] = MagicMock()
_device = MagicMock()
_device.get_device_name.return_value, _device.memory_stats.return_value = "cpu", {}
_device.get_device_properties.return_value.total_memory = 1 << 30
# It picks its device once, on import.
with (
    patch("torch._utils._get_available_device_type", lambda: "cpu"),
    patch("torch._utils._get_device_module", lambda _: _device),
):
    from torchtitan.tools import utils
utils.get_peak_flops = lambda name: 1e12

from torchtitan import train as titan  # noqa: E402
from torchtitan.config import JobConfig  # noqa: E402
from torchtitan.models import llama3  # noqa: E402
from torchtitan.protocols.train_spec import register_train_spec  # noqa: E402

titan.dist_utils.set_pg_timeouts = lambda **_: None
# DTensor gives each shard its own random numbers on a GPU alone.
titan.dist_utils.set_determinism = lambda *args, **kwargs: torch.manual_seed(dist.get_rank())


class Batches:
    def __init__(self, dp_world_size, dp_rank, **_):
        whole = torch.randint(48, (3, 8, 9), generator=torch.Generator().manual_seed(1))
        self.mine = whole.chunk(dp_world_size, 1)[dp_rank]

    def __iter__(self):
        return (({"input": tokens[:, :-1]}, tokens[:, 1:].contiguous()) for tokens in self.mine)

    def state_dict(self):
        return {}


_TINY = llama3.TransformerModelArgs(
    dim=16, n_layers=2, n_heads=4, n_kv_heads=2, vocab_size=48, multiple_of=8
)
register_train_spec(
    "tiny",
    dataclasses.replace(
        llama3.get_train_spec(),
        model_args={"tiny": _TINY},
        build_tokenizer_fn=None,
        build_dataloader_fn=Batches,
        state_dict_adapter=None,
    ),
)


def train(parallelism="data_parallel_shard", bug=False):
    os.environ["LOCAL_RANK"] = "0"  # "cpu:1" is no device
    world, config = dist.get_world_size(), JobConfig()
    config.model.name = config.model.flavor = "tiny"
    config.training.steps, config.training.seq_len, config.training.max_norm = 3, 8, 0.5
    config.training.local_batch_size = 8 // world if parallelism.startswith("data") else 8
    config.training.mixed_precision_param, config.activation_checkpoint.mode = "float32", "none"
    config.optimizer.lr, config.lr_scheduler.warmup_steps = 1e-2, 1
    config.parallelism.pipeline_parallel_microbatch_size = 2
    setattr(config.parallelism, f"{parallelism}_degree", world)
    with tempfile.TemporaryDirectory() as config.job.dump_folder:
        with patch("torch.distributed.init_process_group"):  # the ranks have one
            trainer = titan.Trainer(config)
        trainer.metrics_processor.log = lambda *args, **kwargs: None
        for part in trainer.model_parts:
            for module in part.modules():
                if hasattr(module, "set_force_sum_reduction_for_comms"):
                    module.set_force_sum_reduction_for_comms(True)  # Gloo has no PREMUL_SUM
            if bug and "1" in part.layers:
                part.layers["1"].feed_forward.register_forward_hook(
                    lambda module, args, output: 2 * output - output.detach()
                )
        trainer.train()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(sys.argv[1])
