"""ColossalAI steps an fp32 copy of each weight, or under ZeRO of its share, padded."""

from typing import Any

from rankwise._check.adaptors.registry import adaptor
from rankwise._check.state_map import StateMap
from rankwise._program.optimizers import parameters_of


@adaptor("colossalai.zero.low_level.low_level_optim.LowLevelZeroOptimizer")
def zero(wrapper: Any, state: StateMap) -> None:
    for key, master in wrapper.working_to_master_param.items():
        rank = wrapper.pid_to_bucket_store[key].local_rank
        weight = wrapper.master_to_working_param[id(master)]
        state.stepped(weight, master, 0, rank * master.numel())
    _note_clipping(wrapper, wrapper.mixed_precision_mixin, wrapper._clip_grad_norm, state)


@adaptor("colossalai.amp.naive_amp.mixed_precision_optimizer.MixedPrecisionOptimizer")
def mixed_precision(wrapper: Any, state: StateMap) -> None:
    for weight, master in wrapper.working_to_master_map.items():
        state.stepped(weight, master)
    _note_clipping(wrapper, wrapper.mixed_precision, wrapper.max_norm, state)


@adaptor("colossalai.booster.plugin.hybrid_parallel_plugin.HybridParallelNaiveOptimizer")
def hybrid(wrapper: Any, state: StateMap) -> None:
    _note_clipping(wrapper, None, wrapper.max_norm, state)


def _note_clipping(wrapper: Any, precision: Any, limit: float, state: StateMap) -> None:
    if (norm := wrapper.get_grad_norm()) is not None:
        loss_scale = float(getattr(precision, "loss_scale", 1))
        state.clipped(parameters_of(wrapper.optim), norm / loss_scale, limit)
