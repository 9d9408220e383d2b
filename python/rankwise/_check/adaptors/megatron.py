"""Megatron-Core marks its shards, and each rank numbers its layers and experts from 0."""

from typing import Any

from rankwise._check.adaptors.registry import adaptor
from rankwise._check.state_map import StateMap


@adaptor("megatron.core.models.common.language_module.language_module.LanguageModule")
def model(root: Any, state: StateMap) -> None:
    if getattr(root, "vp_stage", None):
        state.name(root, "")
    _describe(root, "", state)
    is_tied = root.share_embeddings_and_output_weights
    if is_tied and root.post_process and not root.pre_process:
        state.name(root.output_layer.weight, "embedding.word_embeddings.weight")


def _describe(module: Any, name: str, state: StateMap) -> None:
    for weight in module.parameters(recurse=False):
        if getattr(weight, "tensor_model_parallel", False):
            group = getattr(module, "tp_group", None) or module._tp_group
            dim, blocks = weight.partition_dim, weight.partition_stride
            state.split(weight, dim, group.rank(), group.size(), blocks)
    for key, child in module.named_children():
        if key.isdigit() and hasattr(child, "layer_number"):
            key = child.layer_number - 1
            state.name(child, f"{name}{key}")
        _describe(child, f"{name}{key}.", state)
    experts = getattr(getattr(module, "experts", None), "local_experts", ())
    for index, expert in zip(getattr(module, "local_expert_indices", ()), experts, strict=False):
        state.name(expert, f"{name}experts.local_experts.{index}")


@adaptor("megatron.core.distributed.distributed_data_parallel.DistributedDataParallel")
def replica(wrapper: Any, state: StateMap) -> None:
    """Saying so for weights that are stepped as they are, too, keeps `main_grad` out of float64."""
    for weight in wrapper.module.parameters():
        if hasattr(weight, "main_grad"):
            state.stepped(weight, getattr(weight, "main_param", weight))


@adaptor("megatron.core.optimizer.distrib_optimizer.DistributedOptimizer")
def distributed_optimizer(wrapper: Any, state: StateMap) -> None:
    if wrapper.is_stub_optimizer:
        return
    for buffer in wrapper.buffers:
        for weight in buffer.params:
            state.stepped(weight, None)
    for weight, (group, index) in wrapper.model_param_group_index_map.items():
        piece = wrapper.optimizer.param_groups[group]["params"][index]
        state.stepped(weight, piece, 0, wrapper._get_model_param_range_map(weight)["param"].start)
