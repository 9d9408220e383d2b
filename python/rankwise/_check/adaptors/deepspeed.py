"""DeepSpeed steps one flat fp32 partition for each group of parameters."""

from typing import Any

from rankwise._check.adaptors.registry import adaptor
from rankwise._check.state_map import StateMap


@adaptor("deepspeed.runtime.zero.stage_1_and_2.DeepSpeedZeroOptimizer")
def stages_1_and_2(zero: Any, state: StateMap) -> None:
    partitions = zero.single_partition_of_fp32_groups
    _place_in_groups(zero, zero.bit16_groups, zero.bit16_groups_flat, partitions, state)


@adaptor("deepspeed.runtime.bf16_optimizer.BF16_Optimizer")
def with_fp32_gradients(zero: Any, state: StateMap) -> None:
    partitions = zero.fp32_groups_flat_partition
    _place_in_groups(zero, zero.bf16_groups, zero.bf16_groups_flat, partitions, state)


def _place_in_groups(zero: Any, groups: Any, flats: Any, partitions: Any, state: StateMap) -> None:
    """A group's weights are views of one flat tensor, of which each rank steps an equal share.

    `_hp_mapping` says the same, but is wrong under `round_robin_gradients`.
    """
    for weights, flat, partition, ranks in zip(
        groups, flats, partitions, zero.real_dp_process_group, strict=False
    ):
        first = ranks.rank() * (flat.numel() // ranks.size())
        for weight in weights:
            offset = weight.storage_offset() - flat.storage_offset() - first
            state.stepped(weight, partition, max(offset, 0), max(-offset, 0))
    state.clipped(partitions, getattr(zero, "_global_grad_norm", None), zero.clip_grad)


@adaptor("deepspeed.runtime.zero.stage3.DeepSpeedZeroOptimizer_Stage3")
def stage_3(zero: Any, state: StateMap) -> None:
    """Each rank has an equal, padded share of every weight."""
    partitions = zero.fp32_partitioned_groups_flat
    for weights, partition in zip(zero.fp16_groups, partitions, strict=True):
        offset = 0
        for weight in weights:
            state.stepped(weight, partition, offset, *_store_share(weight, state))
            offset += weight.ds_tensor.ds_numel
    state.clipped(partitions, zero._global_grad_norm, zero.clip_grad)


@adaptor("deepspeed.runtime.zero.parameter_offload.DeepSpeedZeRoOffload")
def sharded_by_stage_3(gatherer: Any, state: StateMap) -> None:
    """Also weights that are frozen, or of a model that has no optimizer."""
    for weight in gatherer.module.parameters():
        _store_share(weight, state)


def _store_share(weight: Any, state: StateMap) -> tuple[int, int]:
    length = weight.ds_tensor.ds_numel
    begin = weight.ds_process_group.rank() * length
    count = max(0, min(length, weight.ds_numel - begin))
    state.stored(weight, weight.ds_shape, weight.ds_tensor, 0, begin, count)
    return begin, count


@adaptor("deepspeed.runtime.fp16.fused_optimizer.FP16_Optimizer")
def flat_masters(wrapper: Any, state: StateMap) -> None:
    for weights, master in zip(wrapper.fp16_groups, wrapper.fp32_groups_flat, strict=True):
        offset = 0
        for weight in weights:
            state.stepped(weight, master, offset)
            offset += weight.numel()
    state.clipped(wrapper.fp32_groups_flat, wrapper._global_grad_norm, wrapper.clip_grad)


@adaptor("deepspeed.runtime.fp16.unfused_optimizer.FP16_UnfusedOptimizer")
def separate_masters(wrapper: Any, state: StateMap) -> None:
    for weights, masters in zip(wrapper.fp16_groups, wrapper.fp32_groups, strict=True):
        for weight, master in zip(weights, masters, strict=True):
            state.stepped(weight, master)
        state.clipped(masters, wrapper._global_grad_norm, wrapper.clip_grad)
