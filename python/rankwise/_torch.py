"""Every private name of torch that Rankwise uses, and every difference between its releases."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FrameType, FunctionType
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from rankwise._core import Error

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_TESTED = "2.6 to 2.16"


def _needed_to(
    purpose: str,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(function)
        def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            try:
                return function(*args, **kwargs)
            except (AttributeError, ImportError) as error:
                raise Error(
                    f"torch {torch.__version__} lacks what Rankwise uses to {purpose} ({error}): "
                    f"update Rankwise, or use torch {_TESTED}"
                ) from error

        return checked

    return decorate


def _existing(owner: Any, name: str) -> tuple[Any, str]:
    getattr(owner, name)
    return owner, name


def _loaded(module: str) -> Any:
    """A program that has not imported a module has none of its objects, and imports are slow."""
    return sys.modules.get(module)


# Tensors


def is_dtensor(tensor: object) -> bool:
    module = _loaded("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


@_needed_to("tell tensors from a tracer's stand-ins")
def is_stand_in(tensor: torch.Tensor) -> bool:
    is_fake = isinstance(tensor, torch._subclasses.fake_tensor.FakeTensor)
    return is_fake or torch._C._functorch.is_functorch_wrapped_tensor(tensor)


@_needed_to("read tensors")
def is_unstored_zeros(tensor: torch.Tensor) -> bool:
    return tensor._is_zerotensor()


@_needed_to("wait for a functional collective's result")
def awaited(tensor: torch.Tensor) -> Any:
    module = _loaded("torch.distributed._functional_collectives")
    if module is None or not isinstance(tensor, module.AsyncCollectiveTensor):
        return tensor
    return tensor.trigger_wait()


@_needed_to("tell tensors from wrappers of others")
def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass that has no memory of its own, as torchao's weights are."""
    is_dispatching = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return is_dispatching and (is_stand_in(tensor) or tensor.data_ptr() == 0)


@_needed_to("read tensors within torch.func")
def transformed_input(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that a transform has wrapped into this one, if it is such."""
    functorch = torch._C._functorch
    is_wrapped = functorch.is_functorch_wrapped_tensor(tensor)
    return functorch.get_unwrapped(tensor) if is_wrapped else None


@_needed_to("read tensors within torch.func")
def untransformed() -> contextlib.AbstractContextManager[None]:
    """Within `torch.func.grad`, even a plain tensor's `detach` gives one without memory."""
    return torch._C._DisableFuncTorch()  # type: ignore[no-any-return, attr-defined, unused-ignore]


@_needed_to("read tensors unseen by the program's modes")
def unobserved() -> contextlib.AbstractContextManager[None]:
    return torch._C.DisableTorchFunction()  # type: ignore[no-any-return, attr-defined, unused-ignore]


@contextlib.contextmanager
def without_mode(mode: Any) -> Iterator[None]:
    """Takes a TorchFunctionMode off the stack, wherever in that it lies."""
    before = _modes()
    _set_modes([other for other in before if other is not mode])
    try:
        yield
    finally:
        _set_modes(before)


@_needed_to("trace a program's data")
def _modes() -> list[Any]:
    return list(torch.overrides._get_current_function_mode_stack())  # type: ignore[no-untyped-call]


@_needed_to("trace a program's data")
def _set_modes(modes: list[Any]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


@_needed_to("tell what a tensor is a view of")
def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """What it is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


@_needed_to("widen a DTensor")
def set_data(tensor: Any, data: Any) -> None:
    """Assigning to a DTensor's `data` leaves its shard and its specification as they were."""
    tensor.data = data
    if is_dtensor(tensor):
        tensor._local_tensor, tensor._spec = data._local_tensor, data._spec


@_needed_to("read a DTensor")
def local_tensor(dtensor: Any) -> Any:
    return dtensor._local_tensor


@_needed_to("locate a DTensor's shard")
def split_as_placed(placement: Any, tensor: torch.Tensor, ranks: int) -> list[torch.Tensor]:
    return list(placement._split_tensor(tensor, ranks, with_padding=False)[0])


@_needed_to("turn a parameter into a DTensor in place")
def move_dtensor_into(tensor: Any, donor: Any) -> None:
    is_parameter = isinstance(tensor, nn.Parameter)
    torch._C._swap_tensor_impl(tensor, donor)
    vars(tensor).update(
        _local_tensor=donor._local_tensor, _spec=donor._spec, _is_param=is_parameter
    )


# Modules, autograd and optimizers


@_needed_to("see modules being called")
def module_call() -> tuple[Any, str]:
    """The owner and name of the method that runs a module's own hooks and its forward."""
    return _existing(nn.Module, "_call_impl")


@_needed_to("see gradients before clipping")
def clipping_step() -> tuple[Any, str]:
    """The owner and name of what clip_grad_norm_ looks up at each call, however it was imported."""
    return _existing(nn.utils.clip_grad, "_clip_grads_with_norm_")


@_needed_to("see a DataLoader's batches")
def loader_next() -> tuple[Any, str]:
    return _existing(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__")


@_needed_to("tell a DataLoader's seed from the program's draws")
def loader_start() -> tuple[Any, str]:
    return _existing(torch.utils.data.dataloader._BaseDataLoaderIter, "__init__")


@_needed_to("follow a DataLoader")
def dataset_of(batches: Any) -> object:
    """Of a DataLoader's iterator."""
    return batches._dataset


@_needed_to("count the examples in a DataLoader's batch")
def loader_indices() -> tuple[Any, str]:
    return _existing(torch.utils.data.dataloader._BaseDataLoaderIter, "_next_index")


@_needed_to("count the examples in a DataLoader's batch")
def collator_of(batches: Any) -> object:
    """Of a DataLoader's iterator. None if it takes no list of examples."""
    return batches._collate_fn if batches._auto_collation else None


@_needed_to("tell where a DataLoader makes its batches")
def has_workers(batches: Any) -> bool:
    """Of a DataLoader's iterator."""
    return bool(batches._num_workers)


@_needed_to("widen backward")
def engine_call() -> tuple[Any, str]:
    return _existing(torch.autograd, BACKWARD_FUNCTION)


@_needed_to("keep its hooks out of compiled code")
def never_compiled(function: Callable[..., Any]) -> Any:
    """Unlike torch.compiler.disable, it imports the compiler only when it is called."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return torch._disable_dynamo(call)  # type: ignore[attr-defined, unused-ignore]


def unpatched(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a mode's `__torch_function__`, to which torch's C code passes the method of its name.

    If the program has replaced that method, its replacement is running already.
    """
    if not isinstance(function, FunctionType) or str(function.__module__).startswith("torch."):
        return function
    if sys._getframe(2).f_code.co_name == "handle_torch_function":
        return function
    names = (name for name, method in vars(torch.Tensor).items() if method is function)
    return getattr(torch._C.TensorBase, next(names, ""), function)


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in vars(module).get("_modules", {})


def is_fsdp(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state") or "_fsdp_wrapped_module" in module._modules


def children_of(module: nn.Module) -> dict[str, nn.Module]:
    """Under each of their keys, and also of a module that is still being built."""
    children = vars(module).get("_modules", {})
    return {key: child for key, child in children.items() if child is not None}


@_needed_to("see a GradScaler skip a step")
def has_overflowed(scaler: Any, optimizer: Any) -> bool:
    return any(scaler._found_inf_per_device(optimizer).values())


@_needed_to("tell forward from recomputation")
def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


@_needed_to("order gradients")
def leaf_of(node: Any) -> torch.Tensor | None:
    return node.variable if isinstance(node, torch._C._functions.AccumulateGrad) else None


@_needed_to("order gradients")
def creation_order(node: Any) -> int:
    return int(node._sequence_nr())


@_needed_to("allow for ties in a top-k or a pool")
def shapes_around(node: Any) -> tuple[list[int], list[int]]:
    """Of an operation's first input and output. Saved tensors are not read, as that recomputes."""
    parent, index = node.next_functions[0]
    ends = parent and parent._input_metadata[index], node._input_metadata[0]
    before, after = (list(end.shape) if end and not end.is_nested_tensor else [] for end in ends)
    return before, after


def saved_argument(node: Any, name: str) -> Any:
    return getattr(node, f"_saved_{name}", None)


def saved_numbers(node: Any, name: str) -> list[int]:
    """An argument such as `dim`. Negative ones come back as 64 bits without a sign."""
    saved = saved_argument(node, name)
    if saved is None:
        return []
    return [n - (n >> 63 << 64) * (n > 0) for n in ([saved] if isinstance(saved, int) else saved)]


@_needed_to("find FSDP's shards")
def fsdp_gathered_parameters(module: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each parameter that FSDP2 has gathered for `module`, with its shard."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return []
    state = module._get_fsdp_state()
    has_several = hasattr(state, "_fsdp_param_groups")
    groups = state._fsdp_param_groups if has_several else filter(None, [state._fsdp_param_group])
    return [
        (parameter._unsharded_param, parameter.sharded_param)
        for group in groups
        for parameter in group.fsdp_params
        if getattr(parameter, "_unsharded_param", None) is not None
    ]


class FlatPart(NamedTuple):
    """One weight of an FSDP1 unit."""

    owners: list[tuple[nn.Module, str]]
    """The modules that have it, each with its name there."""
    shape: torch.Size
    original: torch.Tensor | None
    """With use_orig_params."""
    offset: int
    begin: int
    count: int  # type: ignore[assignment]


class FlatShard(NamedTuple):
    parameter: torch.Tensor
    values: torch.Tensor
    """This rank's slice, also while the parameter is gathered."""
    parts: list[FlatPart]


def is_flat_parameter(tensor: torch.Tensor) -> bool:
    return bool(getattr(tensor, "_is_flat_param", False))


@_needed_to("find FSDP1's shards")
def flat_shard_of(module: Any) -> FlatShard | None:
    if "_fsdp_wrapped_module" not in module._modules or (flat := module._flat_param) is None:
        return None
    tied: dict[tuple[int, str], list[tuple[nn.Module, str]]] = {}
    for alias in flat._shared_param_infos:
        primary = id(alias.prim_module), alias.prim_param_name
        tied.setdefault(primary, []).append((alias.module, alias.param_name))
    parts = [
        FlatPart(
            [(info.module, info.param_name), *tied.get((id(info.module), info.param_name), [])],
            flat._shapes[i],
            flat._params[i] if flat._params else None,
            shard.offset_in_shard or 0,
            shard.intra_param_start_idx or 0,
            shard.numel_in_shard or 0,
        )
        for i, (info, shard) in enumerate(
            zip(flat._param_infos, flat._shard_param_infos, strict=True)
        )
    ]
    return FlatShard(flat, getattr(flat, "_local_shard", flat), parts)


def infers_shapes(frame: FrameType) -> bool:
    """Whether torch.distributed.pipelining is running a stage only to learn its shapes."""
    is_pipelining = frame.f_globals.get("__name__", "").startswith("torch.distributed.pipelining")
    return bool(is_pipelining) and frame.f_code.co_name.endswith(
        ("_metadata_inference", "_shape_inference")
    )


def creates_optimizer_state(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_init_optim_state"


# Processes


def import_compiler() -> None:
    """Optimizers and the tracer import this when first used, which would take each rank seconds."""
    with contextlib.suppress(ImportError):
        importlib.import_module("torch._dynamo")


@_needed_to("trace the making of groups")
def group_making() -> tuple[Any, str]:
    """The owner and name of what new_group looks up at each call, however it was imported."""
    return _existing(dist.distributed_c10d, "_new_group_with_tag")


@_needed_to("see a job begin")
def world_setting() -> tuple[Any, str]:
    """The owner and name of what init_process_group hands the new world to."""
    return _existing(dist.distributed_c10d, "_update_default_pg")


@_needed_to("tell whether ranks communicate")
def collectives_issued() -> int:
    count = 0
    for group in dist.distributed_c10d._world.pg_map if dist.is_available() else ():
        with contextlib.suppress(RuntimeError):  # a backend that does not count
            count += group._get_sequence_number_for_group()  # type: ignore[attr-defined, unused-ignore]
    return count


@_needed_to("tell training from a trace of it")
def is_tracing() -> bool:
    """Whether operations go into a graph, or run on fake tensors, as for an estimate of memory."""
    keys = torch._C._TorchDispatchModeKey
    return bool(torch._C._is_tracing()) or (
        torch._C._len_torch_dispatch_stack() > 0
        and any(torch._C._get_dispatch_mode(key) is not None for key in (keys.FAKE, keys.PROXY))
    )


def modes_see_collectives() -> bool:
    return not dist.is_available() or hasattr(dist.distributed_c10d, "has_torch_function")


def accelerator() -> torch.device | None:
    try:
        return torch.accelerator.current_accelerator()
    except RuntimeError:  # torch 2.6, when it was built for none
        return None


@_needed_to("tell whether ranks can be forked")
def is_in_bad_fork(device_module: Any) -> bool:
    return bool(device_module._is_in_bad_fork())


# The dispatcher

BACKWARD_FUNCTION = "_engine_run_backward"
OPERATOR_CALL_FILE = "/torch/_ops.py"
COMPILER_FOLDER = "/torch/_dynamo/"
FUNCTIONAL_NAMESPACE = "_c10d_functional"


class Operator:
    """An operator, for a kernel on its BackendSelect key."""

    @_needed_to("see operators being called")
    def __init__(self, overload: Any) -> None:
        self.redispatch = overload.redispatch
        self.argument_names = [argument.name for argument in overload._schema.arguments]
        self.defaults = {
            argument.name: argument.default_value
            for argument in overload._schema.arguments
            if argument.has_default_value()
        }
        self.returns_work = bool(overload._schema.returns)
        self._keys = torch._C.DispatchKey
        self._keys_below = torch._C._dispatch_keyset_full_after(self._keys.BackendSelect)
        self._bits_of = torch._C.DispatchKeySet.raw_repr

    def read_keys(self, keys: Any) -> tuple[Any, bool, bool]:
        """The keys to go on with, whether the tensors have no values, and whether on a device."""
        if (read := _read_keys.get(bits := self._bits_of(keys))) is None:
            below = keys & self._keys_below
            read = below, below.has(self._keys.Meta), not below.has(self._keys.CPU)
            _read_keys[bits] = read
        return read


_read_keys: dict[int, tuple[Any, bool, bool]] = {}


@_needed_to("see operators being called")
def library(namespace: str, stack: contextlib.ExitStack) -> Any:
    """A library of kernels, which are removed when `stack` closes."""
    kernels = torch.library.Library(namespace, "IMPL")  # type: ignore[no-untyped-call]
    stack.callback(kernels._destroy)
    return kernels


@_needed_to("trace collectives")
def unboxed_group(boxed: Any) -> Any:
    return dist.ProcessGroup.unbox(boxed)


@_needed_to("trace collectives")
def unboxed_work(boxed: Any) -> Any:
    return dist.Work.unbox(boxed)


@_needed_to("trace a receive from any rank")
def source_rank(work: Any) -> int:
    return int(work._source_rank())


@functools.cache
def _opens_reduce_ops() -> bool:
    schemas = torch._C._jit_get_custom_class_schemas()  # type: ignore[attr-defined]
    return any(schema.name == "op" and "c10d.ReduceOp" in str(schema) for schema in schemas)


@_needed_to("trace collectives")
def reduce_op_number(boxed: Any, caller: FrameType | None) -> int:
    if _opens_reduce_ops():
        return int(boxed._get_method("op")())
    # Older releases do not open the box, but the caller holds what is in it: options, or the name
    # that it gave a functional collective. Callers in C++, as DDP's reducer, sum.
    variables = dict(caller.f_locals) if caller else {}
    for value in variables.values():
        if type(value).__module__ == dist.Work.__module__ and hasattr(value, "reduceOp"):
            return int(value.reduceOp.op)
    named: Mapping[str, Any] = dist.ReduceOp.RedOpType.__members__
    if caller and caller.f_code.co_filename.endswith(OPERATOR_CALL_FILE):
        for value in variables.get("args", ()):
            if isinstance(value, str) and value.upper() in named:
                return int(named[value.upper()])
    return int(named["SUM"])
