"""Megatron-Core's GPTModel, DDP, optimizer and schedules. Each layout draws its own weights."""

import sys
from dataclasses import dataclass
from unittest.mock import MagicMock

import torch
import torch.distributed as dist

from programs import cpu_as_cuda, plain  # noqa: F401

for _kernels in ("transformer.moe.ops.paged_stash", "ssm.ops.common.causal_conv1d_varlen"):
    sys.modules[f"megatron.core.{_kernels}"] = MagicMock()  # they import triton

from megatron.core import distributed, parallel_state, tensor_parallel  # noqa: E402
from megatron.core.models.gpt import GPTModel, gpt_layer_specs  # noqa: E402
from megatron.core.ops.norm import torch_norm  # noqa: E402
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer  # noqa: E402
from megatron.core.pipeline_parallel import get_forward_backward_func  # noqa: E402
from megatron.core.transformer import TransformerConfig  # noqa: E402

VOCABULARY, LENGTH, ROWS = 40, 8, 2


def _layer_norm(cls, config, hidden_size, eps=1e-5, **_):
    """Megatron's own fallback refuses sequence parallelism. Apex's and TE's mark their weights."""
    layer = torch.nn.LayerNorm(hidden_size, eps)
    for weight in layer.parameters():
        weight.sequence_parallel = config.sequence_parallel
    return layer


def _exchange(output, tensor, output_split_sizes, input_split_sizes, **options):
    """Megatron makes lists only of the sizes that are on a GPU."""
    sizes = (each.tolist() for each in (output_split_sizes, input_split_sizes))
    return _all_to_all(output, tensor, *sizes, **options)


torch_norm.WrappedTorchNorm.__new__ = _layer_norm
_all_to_all, dist.all_to_all_single = dist.all_to_all_single, _exchange


@dataclass
class Job:
    tp: int = 1
    pp: int = 1
    ep: int = 1
    sp: bool = False
    experts: int | None = None
    tied: bool = False
    bf16: bool = False
    distributed_optimizer: bool = False
    deallocate: bool = False
    bug: str = ""

    def train(self):
        """Returns the model and its optimizer."""
        parallel_state.initialize_model_parallel(
            self.tp, self.pp, expert_model_parallel_size=self.ep
        )
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        seed = 100 * parallel_state.get_pipeline_model_parallel_rank()
        # On the CPU, experts are drawn from torch's own generator.
        if self.bug != "one seed":
            seed += parallel_state.get_expert_model_parallel_rank()
        torch.manual_seed(seed)
        model = self._model()
        sharded = {"use_distributed_optimizer": self.distributed_optimizer}
        reducing = distributed.DistributedDataParallelConfig(grad_reduce_in_fp32=True, **sharded)
        wrapped = distributed.DistributedDataParallel(model.config, reducing, model)
        wrapped.broadcast_params()
        settings = {"lr": 1e-2, "weight_decay": 0.1, "clip_grad": plain.CLIP, "bf16": self.bf16}
        optimizer = get_megatron_optimizer(
            OptimizerConfig(params_dtype=model.config.params_dtype, **settings, **sharded),
            [wrapped],
        )
        self._plant_bug(model, optimizer)
        generator = torch.Generator().manual_seed(1)
        for batch in torch.randint(VOCABULARY, (3, 8, LENGTH + 1), generator=generator):
            optimizer.zero_grad()
            wrapped.zero_grad_buffer()
            self._passes(wrapped, batch)
            optimizer.step()
        return model, optimizer

    def _model(self):
        dtype = torch.bfloat16 if self.bf16 else torch.float32
        config = TransformerConfig(
            num_layers=2,
            hidden_size=16,
            num_attention_heads=4,
            num_query_groups=2,
            ffn_hidden_size=24,
            gated_linear_unit=True,
            activation_func=torch.nn.functional.silu,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            init_method_std=0.2,
            add_bias_linear=self.experts is None,
            num_moe_experts=self.experts,
            use_cpu_initialization=True,
            params_dtype=dtype,
            pipeline_dtype=dtype,
            bf16=self.bf16,
            tensor_model_parallel_size=self.tp,
            pipeline_model_parallel_size=self.pp,
            expert_model_parallel_size=self.ep,
            sequence_parallel=self.sp,
            deallocate_pipeline_outputs=self.deallocate,
            finalize_model_grads_func=distributed.finalize_model_grads,
        )
        return GPTModel(
            config,
            gpt_layer_specs.get_gpt_layer_local_spec(num_experts=self.experts),
            VOCABULARY,
            LENGTH,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=self.tied,
        ).to(dtype)

    def _plant_bug(self, model, optimizer):
        last = model.decoder.layers[-1]
        if self.bug == "unsummed norm":
            last.pre_mlp_layernorm.weight.sequence_parallel = False
        elif self.bug == "unsummed embedding":
            finalizing = sys.modules[distributed.finalize_model_grads.__module__]
            finalizing._allreduce_word_embedding_grads = lambda *args, **kwargs: None
        elif self.bug == "stale":
            row = last.mlp.linear_fc2.weight.data[:1]
            start, step = row.clone(), optimizer.step
            optimizer.step = lambda: (step(), row.data.copy_(start))
        elif self.bug == "gradient" and model.post_process and not self.experts:
            plain.double_gradient(last.mlp.linear_fc2.weight)
        elif self.bug == "gradient" and dist.get_rank() == dist.get_world_size() - 1:
            plain.double_gradient(last.mlp.experts.local_experts[-1].linear_fc2.weight)

    def _passes(self, wrapped, batch):
        def forward(microbatches, model):
            tokens = next(microbatches)
            positions = torch.arange(LENGTH).expand(len(tokens), LENGTH)
            mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
            losses = model(tokens[:, :-1], positions, mask, labels=tokens[:, 1:].contiguous())
            return losses, lambda losses: (losses.mean(), {})

        replicas = parallel_state.get_data_parallel_world_size()
        microbatches = batch.chunk(replicas)[parallel_state.get_data_parallel_rank()].split(ROWS)
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(microbatches),
            model=[wrapped],
            num_microbatches=len(microbatches),
            seq_length=LENGTH,
            micro_batch_size=ROWS,
        )
