"""Import this first: code that asks for a CUDA device, stream or generator then gets the CPU's."""

import contextlib
import functools

import torch
import torch._dynamo

_FACTORIES = "tensor empty zeros ones full arange rand randn zeros_like empty_like ones_like"
_to, _type = torch.Tensor.to, torch.Tensor.type
# Apart from the CPU's, so that seeding "the GPU" leaves that stream alone.
_generator = torch.Generator()


class _Idle:
    """A stream or an event: the CPU has finished whatever is waited for."""

    def __init__(self, *args, **kwargs):
        pass

    def __getattr__(self, name):
        return lambda *args, **kwargs: self


def _on_cpu(device):
    is_cuda = isinstance(device, int | str | torch.device) and not str(device).startswith("meta")
    return torch.device("cpu") if is_cuda else device


def _redirected(function):
    @functools.wraps(function)
    def call(*args, pin_memory=None, **kwargs):
        if "device" in kwargs:
            kwargs["device"] = _on_cpu(kwargs["device"])
        return function(*args, **kwargs)

    return call


def _moved(tensor, *args, **kwargs):
    return _to(tensor, *map(_on_cpu, args[:1]), *args[1:], **kwargs)


def _type_name(tensor, *args, **kwargs):
    """Optimizers tell dtypes apart by these names."""
    result = _type(tensor, *args, **kwargs)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


def _itself(value, *args, **kwargs):
    return value


torch._dynamo.config.disable = True
torch._dynamo.trace_rules.get_torch_obj_rule_map()  # it indexes what is replaced below
for _name in _FACTORIES.split():
    setattr(torch, _name, _redirected(getattr(torch, _name)))
torch.Tensor.to, torch.Tensor.type = _redirected(_moved), _type_name
torch.Tensor.cuda = torch.Tensor.pin_memory = torch.nn.Module.cuda = torch.jit.script = _itself
cuda = torch.cuda
cuda.current_device = lambda: torch.device("cpu")
cuda.Stream = cuda.Event = cuda.current_stream = cuda.default_stream = _Idle
cuda.stream = lambda stream: contextlib.nullcontext()
for _name in ("synchronize", "set_device", "empty_cache"):
    setattr(cuda, _name, lambda *args, **kwargs: None)
cuda.is_current_stream_capturing = lambda: False
cuda.FloatTensor = torch.FloatTensor
cuda.manual_seed = _generator.manual_seed
cuda.get_rng_state = cuda.random.get_rng_state = lambda *args, **kwargs: _generator.get_state()
cuda.set_rng_state = lambda state, *args, **kwargs: _generator.set_state(state)
cuda.default_generators = {torch.device("cpu"): _generator, 0: _generator}
cuda._lazy_call = lambda function, **kwargs: function()
