"""DeepSpeed steps one flat fp32 partition for each group of parameters."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from rankwise._check.held import NOWHERE, Placement, Segment

Placements = Iterator[tuple[torch.Tensor, Placement]]


def placements(modules: Sequence[nn.Module]) -> Placements:
    engines = getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", ())
    for engine in (module for module in modules if isinstance(module, engines)):
        zero: Any = getattr(engine, "optimizer", None)
        if hasattr(zero, "fp32_partitioned_groups_flat"):
            yield from _of_stage_3(zero)
        elif hasattr(zero, "single_partition_of_fp32_groups"):
            yield from _of_fragments(zero.bit16_groups, zero.single_partition_of_fp32_groups)
        elif hasattr(zero, "fp32_groups_flat_partition"):
            yield from _of_fragments(zero.bf16_groups, zero.fp32_groups_flat_partition)


def _of_fragments(groups: list[list[Any]], partitions: list[torch.Tensor]) -> Placements:
    """In stages 1 and 2 the weights stay whole, and a partition cuts across them."""
    for weights, partition in zip(groups, partitions, strict=True):
        for weight in weights:
            stepped = NOWHERE
            if (fragment := weight._hp_mapping) is not None:
                part = fragment.lp_fragment_address
                stepped = Segment(
                    partition, fragment.hp_fragment_address.start, part.start, part.numel
                )
            yield weight, Placement(weight.shape, stepped)


def _of_stage_3(zero: Any) -> Placements:
    """Each rank has an equal, padded share of every weight, frozen ones too."""
    offsets = {}
    for weights, partition in zip(zero.fp16_groups, zero.fp32_partitioned_groups_flat, strict=True):
        offset = 0
        for weight in weights:
            offsets[id(weight)] = partition, offset
            offset += weight.ds_tensor.ds_numel
    for weight in zero.module.parameters():
        share = weight.ds_tensor
        begin = torch.distributed.get_rank(weight.ds_process_group) * share.ds_numel
        count = max(0, min(share.ds_numel, weight.ds_numel - begin))
        stepped = Segment(*offsets[id(weight)], begin, count) if id(weight) in offsets else NOWHERE
        yield weight, Placement(weight.ds_shape, stepped, Segment(share, 0, begin, count))
