"""The helpers of ColossalAI's and InternLM's suites, and the faults that the originals have."""

import copy
import os
import pickle
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh

import rankwise.testing as rt

x = torch.arange(24.0).view(4, 6)


def fails(match=None):
    return pytest.raises(AssertionError, match=match)


def test_equal_and_not_equal():
    rt.assert_equal(x, x.long())
    rt.assert_equal(torch.tensor(0.1), 0.1)
    rt.assert_not_equal(x, x.flip(0))
    with fails("worst at"):
        rt.assert_equal(x, x + 1e-6)
    with fails("all elements are equal"):
        rt.assert_not_equal(x, x.numpy())


@pytest.mark.parametrize(
    ("check", "dtype", "rtol", "atol"),
    [
        (rt.assert_close_loose, None, 1e-3, 1e-3),
        (rt.check_equal, None, 1e-3, 1e-1),
        (rt.check_state_dict_equal, None, 1e-3, 1e-3),
        (rt.check_state_dict_equal_pytree, None, 1e-3, 1e-3),
        (rt.assert_hf_output_close, None, 1e-5, 1e-5),
        (rt.assert_loose_close, torch.float32, 1e-5, 1e-8),
        (rt.assert_loose_close, torch.float16, 5e-2, 5e-4),
        (rt.assert_loose_close, torch.bfloat16, 4e-3, 4e-3),
        (rt.assert_loose_close, torch.float64, 1e-7, 1e-7),
        (rt.internlm.loose_close, torch.float32, 1.3e-6, 1e-5),
        (rt.internlm.loose_close, torch.bfloat16, 2e-2, 2e-2),
        (rt.internlm.loose_close, torch.float16, 1e-3, 1e-5),
    ],
)
def test_tolerances_are_the_originals_and_shapes_are_never_broadcast(check, dtype, rtol, atol):
    extra = [dtype] if dtype else []
    for value in (0.0, 1000.0):
        b = torch.full((3,), value, dtype=torch.float64)
        allowed = atol + rtol * value
        check(b + 0.7 * allowed, b, *extra)
        with fails():
            check(b + 1.6 * allowed, b, *extra)
    with fails("shape"):
        check(torch.ones(3), torch.ones(1), *extra)


def test_the_other_helpers_refuse_to_broadcast_too():
    a, b = torch.ones(3), torch.ones(1)
    assert (rt.loose_close(a, a), rt.loose_close(a, b)) == (True, False)
    assert (rt.tensor_equal(a, a), rt.tensor_equal(a, b)) == (True, False)
    for check in (rt.assert_equal, rt.assert_not_equal):
        with fails("shape"):
            check(a, b)


def test_a_loose_failure_carries_its_name():
    with fails("^fc.weight: "):
        rt.assert_loose_close(x, x + 1, name="fc.weight")


def test_shards_are_chunks_along_one_dimension_or_several():
    assert rt.tensor_shard_equal(x, x, 1, 2)
    assert rt.tensor_shard_equal(x, x[:, 3:], 1, 2)
    assert not rt.tensor_shard_equal(x, x[:, 3:], 0, 2)
    assert rt.tensor_shard_equal(x, x[:, :0], 3, 4)
    assert [rt.tensor_shard_equal(x, x[2:, 2:4], rank, 6) for rank in range(6)] == [
        0,
        0,
        0,
        0,
        1,
        0,
    ]
    assert not rt.tensor_shard_equal(x, x[:2, :3], 0, 2)
    assert not rt.tensor_shard_equal(x, x[0], 0, 4)


def test_ignore_device_ignores_the_device():
    here, elsewhere = {"w": x}, {"w": x.to("meta")}
    for check in (rt.check_state_dict_equal, rt.check_state_dict_equal_pytree):
        check(here, elsewhere)
        with fails("w: device cpu instead of meta"):
            check(here, elsewhere, ignore_device=False)


def test_ignore_dtype_reaches_nested_dicts():
    wide, narrow = ({"state": {0: [(x / 7).to(t)]}} for t in (torch.float32, torch.bfloat16))
    rt.check_state_dict_equal(wide, narrow, ignore_dtype=True)
    with fails(r"state\[0\]\[0\]: dtype"):
        rt.check_state_dict_equal(wide, narrow)
    with fails("worst at"):
        rt.check_state_dict_equal({"state": {0: [x]}}, narrow, ignore_dtype=True)


@pytest.mark.parametrize(
    "check",
    [rt.check_state_dict_equal, rt.check_state_dict_equal_pytree, rt.assert_hf_output_close],
)
def test_structure_counts_and_every_bad_key_is_reported(check):
    state = {"list": [x], "tuple": (x, x), "lr": 0.1, "name": "adam", "old": x, "f": lambda: 0}
    check(state, copy.deepcopy(state))
    other = {"list": [x, x], "tuple": (x, -x), "lr": 0.1 + 1e-12, "name": "sgd", "new": x}
    with fails() as failure:
        check(state, other | {"f": lambda: 1})
    paths = [line.split(":")[0].strip() for line in str(failure.value).splitlines()[1:]]
    assert paths == ["list", "tuple[1]", "lr", "name", "new", "f", "old"]


def test_models_are_compared_with_their_buffers():
    a = torch.nn.Sequential(torch.nn.BatchNorm1d(2))
    a[0].num_batches_tracked += 1000
    b = copy.deepcopy(a)
    rt.check_model_equal(a, copy.deepcopy(a).bfloat16(), torch.bfloat16)
    b[0].running_mean += 1
    b[0].num_batches_tracked += 1
    with fails(r"(?s)0.running_mean: .*0.num_batches_tracked: 1000 instead of 1001"):
        rt.check_model_equal(a, b, torch.bfloat16)
    with fails("0.weight: not expected"):
        rt.check_model_equal(a, b[0], torch.float32)


@pytest.mark.slow
def test_outputs_of_transformers_are_compared_down_to_their_cache():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=9)).eval()
    a, b = (model(torch.tensor([[1, 2, 3]])) for _ in range(2))
    rt.assert_hf_output_close(a, b)
    b.past_key_values.layers[0].keys += 1
    with fails(r"^out.past_key_values.layers\[0\].keys: "):
        rt.assert_hf_output_close(a, b, track_name="out")
    rt.assert_hf_output_close(a, b, ignore_keys=["past_key_values"])


def test_ignored_keys_may_be_absent_and_nested():
    rt.assert_hf_output_close({"a": [{"loss": x}], "loss": x}, {"a": [{"loss": -x}]}, ["loss"])


def test_seeding_covers_python_numpy_and_torch(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))

    def draws(seed, value):
        seed(value)
        return random.random(), np.random.rand(), torch.rand(()).item()

    assert draws(rt.set_seed, 1) == draws(rt.seed_all, 1)
    assert not set(draws(rt.set_seed, 1)) & set(draws(rt.set_seed, 2))


def test_replaced_parameters_are_trained():
    layer = torch.nn.Linear(6, 4)
    bias = layer.bias
    rt.replace_parameter_add_grad(layer, weight=x.clone())
    layer(torch.ones(6)).sum().backward()
    assert dict(layer.named_parameters())["bias"] is bias
    rt.assert_equal(dict(layer.named_parameters())["weight"], x)
    rt.assert_equal(layer.weight.grad, torch.ones(4, 6))


@pytest.mark.parametrize(
    ("error", "calls"),
    [(OSError("first\nAddress already in use"), 3), (OSError("other"), 1), (KeyError("in use"), 1)],
)
def test_only_matching_errors_are_tried_again(error, calls):
    made = []

    @rt.rerun_on_exception(OSError, ".*in use", max_try=3)
    def flaky():
        made.append(1)
        raise error

    with pytest.raises(type(error)):
        flaky()
    assert len(made) == calls


@rt.rerun_if_address_is_in_use()
def test_a_rerun_test_keeps_its_fixtures_and_sees_through_spawn(tmp_path):
    def body(rank, world_size, port):
        if not (tmp_path / "tried").exists():
            (tmp_path / "tried").touch()
            raise RuntimeError("bind: address already in use")

    rt.spawn(body)
    assert 0 < rt.free_port() < 65536


def test_spawned_ranks_draw_their_own_numbers_and_fail_as_assertions():
    def body(rank, world_size, port, size):
        address = f"tcp://127.0.0.1:{port}"
        dist.init_process_group("gloo", address, rank=rank, world_size=world_size)
        rt.assert_equal_in_group(torch.rand(size))

    with fails(r"rank 1 holds float32 \[5\]"):
        rt.spawn(body, 2, size=5)


def on_ranks(ranks, body):
    def join(rank, world_size, port):
        dist.init_process_group("gloo")
        body(rank)

    rt.spawn(join, ranks)


def test_every_rank_of_a_group_names_the_odd_one():
    def body(rank):
        group = dist.new_group([1, 2, 3])
        rt.assert_equal_in_group(x.t() if rank else x.t().contiguous())
        if rank > 0:
            for odd in (x.flip(0), x[:2], x.double()):
                with fails(r"^rank 1 holds .* but ranks \[2, 3\] hold"):
                    rt.assert_equal_in_group(odd if rank == 1 else x, group)
        assert rt.tensor_shard_equal(x, x[rank : rank + 1], None, None)

    on_ranks(4, body)


def test_a_broadcast_chunk_is_a_copy_of_rank_0s(capfd):
    def body(rank):
        base = x + 100 * rank
        chunk = rt.broadcast_tensor_chunk(base[:, :4], 2, rank)
        rt.assert_equal(base, torch.cat([x[:, :4], x[:, 4:] + 100 * rank], 1))
        base.zero_()
        rt.assert_equal(chunk, x[:, 2 * rank : 2 * rank + 2])
        rt.debug_print([1], "from", rank)

    on_ranks(2, body)
    assert [line for line in capfd.readouterr().out.splitlines() if "from" in line] == ["from 1"]


def test_split_parameters_give_the_serial_results_and_gradients():
    def body(rank):
        mesh = init_device_mesh("cpu", (2,))
        torch.manual_seed(0)
        for split, dim in [(rt.split_param_row_tp1d, 0), (rt.split_param_col_tp1d, 1)]:
            for op, data in [(F.linear, torch.randn(3, 6)), (F.embedding, torch.tensor([4, 0, 4]))]:
                serial = torch.nn.Parameter(torch.randn(5, 6))
                param = torch.nn.Parameter(serial.detach().clone())
                split(param, dist.group.WORLD)
                assert isinstance(param, DTensor) and isinstance(param, torch.nn.Parameter)
                rt.assert_equal(param.to_local(), serial.chunk(2, dim)[rank])
                expected = op(data, serial)
                actual = op(DTensor.from_local(data, mesh, [Replicate()]), param).full_tensor()
                for output in (actual, expected):
                    output.square().sum().backward()
                torch.testing.assert_close(actual, expected)
                torch.testing.assert_close(param.grad.full_tensor(), serial.grad)

    on_ranks(2, body)


def test_a_split_layer_trains_and_can_be_copied():
    def body(rank):
        torch.manual_seed(0)
        serial = torch.nn.Linear(6, 5)
        layer = copy.deepcopy(serial)
        optimizers = [torch.optim.AdamW(model.parameters(), lr=0.1) for model in (serial, layer)]
        still_alive = [model(x).sum() for model in (serial, layer)]
        for loss in still_alive:
            loss.backward()
        for param in layer.parameters():
            rt.split_param_row_tp1d(param, None)
        replicated = DTensor.from_local(x, layer.weight.device_mesh, [Replicate()])
        for _ in range(2):
            serial(x).square().sum().backward()
            layer(replicated).full_tensor().square().sum().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        for model in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
            torch.testing.assert_close(model.weight.full_tensor(), serial.weight)
            rt.check_model_equal(model, serial, torch.float32)

    on_ranks(2, body)


def test_dtensors_are_compared_by_the_values_that_they_stand_for():
    def body(rank):
        mesh = init_device_mesh("cpu", (2,))
        rows = DTensor.from_local(x.chunk(2)[rank], mesh, [Shard(0)])
        terms = DTensor.from_local(x * (0.25 + rank / 2), mesh, [Partial()])
        rt.check_state_dict_equal([rows, rows, terms], [rows, x, rows])
        for other in (rows + 1, x + 1):
            with fails("worst at"):
                rt.assert_close(rows, other)

    on_ranks(2, body)
