"""Assertions on Rankwise's comparison kernel, under the names of torch, ColossalAI and InternLM."""

from rankwise._trace import distributed_debug_mode
from rankwise.testing import internlm
from rankwise.testing._assertions import (
    assert_close,
    assert_close_loose,
    assert_equal,
    assert_equal_in_group,
    assert_hf_output_close,
    assert_loose_close,
    assert_not_equal,
    check_equal,
    check_model_equal,
    check_state_dict_equal,
    check_state_dict_equal_pytree,
    loose_close,
    tensor_equal,
    tensor_shard_equal,
)
from rankwise.testing._processes import (
    free_port,
    rerun_if_address_is_in_use,
    rerun_on_exception,
    spawn,
)
from rankwise.testing._setup import (
    broadcast_tensor_chunk,
    debug_print,
    replace_parameter_add_grad,
    seed_all,
    set_seed,
    split_param_col_tp1d,
    split_param_row_tp1d,
    split_param_single_dim_tp1d,
)

__all__ = [
    "assert_close",
    "assert_close_loose",
    "assert_equal",
    "assert_equal_in_group",
    "assert_hf_output_close",
    "assert_loose_close",
    "assert_not_equal",
    "broadcast_tensor_chunk",
    "check_equal",
    "check_model_equal",
    "check_state_dict_equal",
    "check_state_dict_equal_pytree",
    "debug_print",
    "distributed_debug_mode",
    "free_port",
    "internlm",
    "loose_close",
    "replace_parameter_add_grad",
    "rerun_if_address_is_in_use",
    "rerun_on_exception",
    "seed_all",
    "set_seed",
    "spawn",
    "split_param_col_tp1d",
    "split_param_row_tp1d",
    "split_param_single_dim_tp1d",
    "tensor_equal",
    "tensor_shard_equal",
]
