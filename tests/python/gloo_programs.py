"""Faulty and honest Gloo programs. A comment marks each line that an explanation must name."""

import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel
from torch_releases import FSDP2_ON_CPU, LIST_EXCHANGE, Schedule

FAULTS = []
HONEST = []


def marks_of(quick, needs):
    return [*([] if quick else [pytest.mark.slow]), *needs]


def fault(world, cause, ranks, field=None, quick=False, needs=(), on_nccl=True):
    def register(program):
        program.on_nccl = on_nccl
        expected = {"cause": cause, "ranks": ranks, "field": field}
        marks = marks_of(quick, needs)
        FAULTS.append(pytest.param(program, world, expected, id=program.__name__, marks=marks))
        return program

    return register


def honest(world, quick=False, needs=()):
    def register(program):
        marks = marks_of(quick, needs)
        HONEST.append(pytest.param(program, world, id=program.__name__, marks=marks))
        return program

    return register


def ones(*shape, **options):
    return torch.ones(shape or (4,), **options)


@fault(3, "mismatch", [1], "shape", quick=True)
def sizes_differ(rank):
    dist.all_reduce(ones(8000 if rank == 1 else 4), async_op=True)  # here
    time.sleep(600)


@fault(2, "mismatch", [0, 1], "shape")
def sizes_differ_and_gloo_aborts(rank):
    dist.all_reduce(ones(8000 if rank == 1 else 4))  # here


@fault(4, "mismatch", [2], "shape")
def shapes_differ(rank):
    dist.all_reduce(ones(3, 2) if rank == 2 else ones(2, 3))  # here


@fault(3, "mismatch", [0], "dtype", quick=True)
def dtypes_differ(rank):
    dist.all_reduce(ones())
    dist.all_reduce(ones(dtype=torch.int32 if rank == 0 else torch.float32))  # here


@fault(3, "mismatch", [2], "reduce_op")
def reduce_ops_differ(rank):
    dist.all_reduce(ones(), dist.ReduceOp.MAX if rank == 2 else dist.ReduceOp.SUM)  # here


@fault(3, "mismatch", [1], "reduce_op")
def reduce_ops_of_functional_collectives_differ(rank):
    functional.all_reduce(ones(), "max" if rank == 1 else "sum", dist.group.WORLD).wait()  # here


@fault(4, "mismatch", [3], "root")
def roots_differ_in_a_subgroup(rank):
    group = dist.new_group([1, 2, 3])
    if rank > 0:
        dist.broadcast(ones(), 2 if rank == 3 else 1, group)  # here
    dist.barrier()


@fault(3, "mismatch", [1], "op")
def operations_differ(rank):
    if rank == 1:
        dist.broadcast(ones(), 0)  # here
    else:
        dist.all_reduce(ones())  # here


@fault(2, "mismatch", [0, 1], "shape")
def send_is_larger(rank):
    dist.send(ones(8), 1) if rank == 0 else dist.recv(ones(4), 0)  # here


@fault(2, "mismatch", [0, 1], "shape")
def send_is_smaller(rank):
    dist.send(ones(2), 1) if rank == 0 else dist.recv(ones(4))  # here


@fault(2, "mismatch", [0, 1], "dtype")
def messages_cross(rank):
    tensors = [ones(), ones(dtype=torch.int32)]
    for tensor in reversed(tensors) if rank else tensors:
        dist.recv(tensor, 0) if rank else dist.send(tensor, 1)  # here


@fault(3, "mismatch", [0, 2], "shape")
def splits_differ(rank):
    expected = [2, 1, 1] if rank == 2 else [1, 1, 1]
    dist.all_to_all_single(ones(sum(expected)), ones(3), expected, [1, 1, 1])  # here


@fault(2, "mismatch", [0, 1], "shape", needs=[LIST_EXCHANGE])
def widths_differ_in_a_list_exchange(rank):
    inputs, outputs = ([ones(4, 2) if rank else ones(2, 4) for _ in range(2)] for _ in range(2))
    dist.all_to_all(outputs, inputs, async_op=True)  # here
    time.sleep(600)


@fault(2, "mismatch", [0, 1], "shape")
def widths_differ_under_splits(rank):
    rows, width = (2, 6) if rank else (3, 4)
    output, splits = ones(2 * rows, width), [rows, rows]
    dist.all_to_all_single(output, output.clone(), splits, splits)  # here


def survive_errors(rank):
    with pytest.raises(RuntimeError):
        dist.all_reduce(ones(), dist.ReduceOp.BAND)
    if rank == 0:
        work = dist.all_reduce(ones(), async_op=True)
        with pytest.raises(RuntimeError):
            work.wait(timedelta(seconds=0.01))
        dist.send(ones(), 1)
        work.wait()
    else:
        dist.recv(ones(), 0)
        dist.all_reduce(ones())


@fault(2, "cycle", [0, 1])
def cycle_after_caught_errors(rank):
    survive_errors(rank)
    dist.recv(ones(), 1 - rank)  # here


@fault(3, "swapped", [1], quick=True)
def tensors_swapped_through_a_helper(rank):
    def synchronize():
        dist.all_reduce(ones())  # here

    steps = [
        lambda: synchronize(),
        lambda: synchronize(),
    ]
    for step in steps[::-1] if rank == 1 else steps:
        step()


@fault(3, "swapped", [2])
def functions_called_in_another_order(rank):
    def weights():
        dist.all_reduce(ones())  # here

    def biases():
        dist.all_reduce(ones())  # here

    if rank == 2:
        biases()
        weights()
    else:
        weights()
        biases()


@fault(2, "swapped", [0, 1])
def asynchronous_calls_swapped(rank):
    calls = [
        lambda: dist.all_reduce(ones(), async_op=True),  # here
        lambda: dist.all_reduce(ones(), dist.ReduceOp.MAX, async_op=True),  # here
    ]
    for work in [call() for call in (calls[::-1] if rank else calls)]:
        work.wait()


@fault(3, "absent", [1, 2], quick=True)
def save_on_rank_zero(rank):
    if rank == 0:
        dist.all_gather([ones() for _ in range(3)], ones())  # here


@fault(2, "absent", [1])
def batch_counts_differ_under_ddp(rank):
    model = DistributedDataParallel(nn.Linear(4, 4))
    for _ in range(4 - rank):
        model(ones()).sum().backward()  # here


@fault(3, "absent", [1], quick=True)
def rank_is_stuck_under_ddp_with_several_buckets(rank):
    model = DistributedDataParallel(mlp(), bucket_cap_mb=1e-4)
    for step in range(4):
        loss = model(ones(4, 8)).sum()
        time.sleep(600 if (rank, step) == (1, 3) else 0)
        loss.backward()  # here


@fault(3, "absent", [2])
def hook_of_an_idle_expert(rank):
    experts = [nn.Linear(4, 4, bias=False) for _ in range(2)]
    for expert in experts:
        expert.weight.register_hook(lambda gradient: dist.all_reduce(gradient.clone()))  # here
    sum(expert(ones()).sum() for expert in experts[: 1 if rank == 2 else 2]).backward()


@fault(2, "absent", [1])
def call_skipped_in_one_step(rank):
    for step in range(3):
        dist.barrier()
        if (rank, step) != (1, 1):
            dist.all_reduce(ones())  # here


@fault(3, "absent", [1])
def one_of_two_alike_hooks_is_missed(rank):
    experts = nn.ModuleList(nn.Linear(4, 4, bias=False) for _ in range(2))
    for weight in experts.parameters():
        weight.register_post_accumulate_grad_hook(lambda w: dist.all_reduce(w.grad))  # here
    for step in range(3):
        used = experts[: 1 if (rank, step) == (1, 1) else 2]
        sum(expert(ones()).sum() for expert in used).backward()
        dist.all_reduce(ones(1))


@fault(3, "absent", [1])
def call_skipped_among_alike_ones(rank):
    for step in range(4):
        if (rank, step) != (1, 1):
            dist.all_reduce(ones())  # here
        dist.all_reduce(ones())


@fault(2, "extra", [1], quick=True)
def one_more_metric_to_average(rank):
    model = DistributedDataParallel(mlp())
    for step in range(4):
        for _ in range(2 if (rank, step) == (1, 2) else 1):
            dist.all_reduce(ones(1))  # here
        train(model, 1)


@fault(2, "absent", [1])
def backward_skipped_after_the_metric(rank):
    model = DistributedDataParallel(mlp())
    for step in range(4):
        dist.all_reduce(ones(1))  # here
        if (rank, step) != (1, 2):
            train(model, 1)


@fault(2, "extra", [0], quick=True)
def one_rank_evaluates(rank):
    for step in range(4):
        dist.all_reduce(ones())
        if (rank, step) == (0, 2):
            dist.broadcast(ones(2), 0)  # here


@fault(3, "extra", [2])
def one_rank_evaluates_with_an_alike_call(rank):
    for step in range(4):
        dist.all_reduce(ones())
        if (rank, step) == (2, 2):
            dist.all_reduce(ones())  # here


@fault(3, "absent", [1])
def one_rank_does_not_evaluate(rank):
    for step in range(4):
        dist.all_reduce(ones())
        if step == 2 and rank != 1:
            dist.barrier()  # here


@fault(2, "absent", [0])
def one_rank_runs_out_of_batches(rank):
    for _ in range(3 + rank):
        dist.all_reduce(ones())  # here
    dist.barrier()


@fault(3, "mismatch", [1], "op")
def another_operation_in_a_later_step(rank):
    for step in range(4):
        if (rank, step) == (1, 2):
            dist.broadcast(ones(), 0)  # here
        else:
            dist.all_reduce(ones())


@fault(4, "mismatch", [0, 1, 2, 3], "ranks", quick=True)
def ranks_make_only_their_own_groups(rank):
    dist.barrier()
    dist.new_group([0, 1] if rank < 2 else [2, 3])  # here


@fault(2, "cycle", [0, 1])
def group_made_by_one_rank(rank):
    if rank == 0:
        dist.new_group()  # here
    dist.barrier()


@fault(2, "refused", [0, 1], quick=True, on_nccl=False)
def reduce_op_that_the_backend_lacks(rank):
    dist.all_reduce(ones(), dist.ReduceOp.BAND)  # here


@fault(2, "swapped", [0, 1])
def objects_gathered_in_another_order(rank):
    gathers = [
        lambda: dist.all_gather_object([None] * 2, "short"),  # here
        lambda: dist.all_gather_object([None] * 2, "long" * 100 * (1 + rank)),  # here
    ]
    for gather in gathers[::-1] if rank else gathers:
        gather()


@fault(2, "mismatch", [0, 1], "dtype")
def objects_meet_a_tensor(rank):
    if rank == 0:
        dist.all_gather_object([None] * 2, "x")  # here
    else:
        dist.all_gather([torch.tensor([0]), torch.tensor([0])], torch.tensor([3]))


@fault(3, "absent", [0], on_nccl=False)
def two_senders_for_one_receive_from_any_rank(rank):
    if rank == 0:
        _posted = dist.irecv(ones())
        time.sleep(600)
    dist.send(ones(), 0)  # here


@fault(2, "absent", [1], on_nccl=False)
def message_taken_by_a_receive_from_any_rank(rank):
    if rank == 0:
        _posted = dist.irecv(ones())
        dist.barrier()
        dist.recv(ones(), 1)  # here
    else:
        dist.send(ones(), 0)
        dist.barrier()
        time.sleep(600)


@fault(4, "absent", [3], quick=True)
def calls_that_return_at_once(rank):
    rows = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    columns = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    for step in range(3):
        time.sleep(600 if (rank, step) == (3, 2) else 0)
        for group in (rows[rank // 2], columns[rank % 2]):
            _queued = dist.all_reduce(total := ones(1), group=group, async_op=True)  # here
            while total != 2:
                time.sleep(0.01)


@fault(3, "absent", [1])
def rank_is_stuck_elsewhere(rank):
    time.sleep(600 if rank == 1 else 0)
    dist.barrier()  # here


@fault(4, "absent", [2])
def rank_is_killed(rank):
    dist.barrier()
    if rank == 2:
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(ones())  # here


@fault(3, "absent", [0])
def rank_raises(rank):
    assert rank != 0
    dist.all_reduce(ones(), async_op=True).wait()  # here


@fault(2, "absent", [1])
def monitored_barrier_times_out(rank):
    if rank == 0:
        dist.monitored_barrier(timeout=timedelta(seconds=0.2))  # here


@fault(2, "cycle", [0, 1], quick=True)
def both_receive_first(rank):
    dist.recv(ones(), 1 - rank)  # here
    dist.send(ones(), 1 - rank)


@fault(4, "cycle", [0, 1, 2, 3])
def ring_of_sends(rank):
    dist.send(ones(), (rank + 1) % 4)  # here
    dist.recv(ones(), (rank - 1) % 4)


@fault(2, "cycle", [0, 1])
def tags_differ(rank):
    dist.recv(ones(), 0, tag=2) if rank else dist.send(ones(), 1, tag=1)  # here


@fault(4, "cycle", [0, 1, 2, 3])
def groups_in_opposite_orders(rank):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups if rank < 2 else groups[::-1]:
        dist.all_reduce(ones(), group=group)  # here


@fault(2, "cycle", [0, 1], quick=True)
def functional_collective_awaited_before_a_send(rank):
    if rank == 0:
        total = functional.all_reduce(ones(), "sum", dist.group.WORLD)  # here
        dist.send(total + 1, 1)
    else:
        dist.recv(ones(), 0)  # here


@fault(2, "cycle", [0, 1])
def cycle_that_times_out(rank):
    if rank == 0:
        dist.all_reduce(ones(), async_op=True).wait(timedelta(seconds=1))  # here
    else:
        dist.recv(ones(), 0)  # here


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))


def train(model, steps=3):
    for _ in range(steps):
        model(ones(4, 8)).sum().backward()


@honest(3, quick=True)
def ranks_that_run_different_code(rank):
    for root in range(3):
        if rank == root:
            dist.broadcast(ones(), root)
        else:
            dist.broadcast(ones(), root)
    group = dist.new_group([0, 2])
    if rank != 1:
        dist.reduce(ones(), 2, group=group)
    sent = [(rank + 2 * peer) % 3 for peer in range(3)]
    received = [(peer + 2 * rank) % 3 for peer in range(3)]
    dist.all_to_all_single(ones(sum(received), 2), ones(sum(sent), 2), received, sent)
    dist.gather(ones(), [ones() for _ in range(3)] if rank == 1 else None, 1)
    dist.scatter(ones(), [ones() for _ in range(3)] if rank == 1 else None, 1)
    dist.all_gather_object([None] * 3, "x" * 100 * rank)
    dist.broadcast_object_list(["x" * rank], 2)
    if rank == 0:
        assert {dist.recv(ones()), dist.recv(ones())} == {1, 2}
        with pytest.raises((RuntimeError, ValueError)):
            dist.all_gather([ones()], ones())
    else:
        dist.send(ones(), 0)
    dist.barrier()
    ring = [
        dist.P2POp(dist.isend, ones(), (rank + 1) % 3),
        dist.P2POp(dist.irecv, ones(), (rank - 1) % 3),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    dist.monitored_barrier()


@honest(2, quick=True)
def functional_collective_awaited_after_a_send(rank):
    if rank == 1:
        dist.recv(ones(), 0)
    total = functional.all_reduce(ones(), "sum", dist.group.WORLD)
    if rank == 0:
        dist.send(ones(), 1)
    assert total.wait().tolist() == [2] * 4


@honest(3)
def groups_that_need_no_other_rank(rank):
    dist.new_group([rank])
    if rank > 0:
        dist.barrier(dist.new_group([1, 2], use_local_synchronization=True))


@honest(2)
def errors_that_are_caught(rank):
    survive_errors(rank)
    dist.barrier()


@honest(2)
def ranks_that_go_first_in_turn(rank):
    for first in range(2):
        if rank != first:
            dist.barrier()
        if rank == first:
            dist.barrier()


@honest(2)
def receives_from_any_rank_awaited_backwards(rank):
    if rank == 0:
        for work in [dist.irecv(ones(2)), dist.irecv(ones(5))][::-1]:
            work.wait()
    else:
        dist.send(ones(2), 0)
        dist.send(ones(5), 0)


@honest(2)
def exchanges_with_and_without_splits(rank):
    splits = [2, 2] if rank else None
    dist.all_to_all_single(ones(4, 3), ones(4, 3), splits, splits)
    shape = (4, 3) if rank else (12,)
    dist.all_to_all_single(ones(*shape), ones(*shape), splits, splits)


@honest(2)
def ddp_run_from_two_lines(rank):
    model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    for step in range(6):
        if (rank + step) % 2:
            model(ones(2, 4)).sum().backward()
        else:
            (0 * model(ones(2, 4)).sum()).backward()


@honest(2, quick=True)
def ddp_with_uneven_inputs(rank):
    model = DistributedDataParallel(mlp(), find_unused_parameters=True)
    for epoch in range(2):
        with model.join():
            train(model, 2 + 2 * ((rank + epoch) % 2))


@honest(2)
def ddp_with_a_python_hook(rank):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    model = DistributedDataParallel(mlp(), bucket_cap_mb=1e-4)
    model.register_comm_hook(None, fp16_compress_hook)
    train(model)


@honest(4, needs=[FSDP2_ON_CPU])
def fsdp2_over_dtensor(rank):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(mlp(), mesh["tp"], plan)
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh["dp"])
    train(model)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)


@honest(3)
def dtensor_with_uneven_shards(rank):
    from torch.distributed.tensor import Shard, distribute_tensor

    tensor = distribute_tensor(ones(4, 5), dist.init_device_mesh("cpu", (3,)), [Shard(0)])
    assert tensor.redistribute(placements=[Shard(1)]).full_tensor().sum() == 20


@honest(3)
def pipelining(rank):
    from torch.distributed.pipelining import PipelineStage

    stage = PipelineStage(mlp(), rank, 3, torch.device("cpu"))
    schedule = Schedule(stage, 4, loss_fn=nn.functional.mse_loss)
    for _ in range(2):
        schedule.step(*[ones(8, 8)] * (rank == 0), target=ones(8, 8) if rank == 2 else None)


@honest(2)
def compiled_collectives(rank):
    step = torch.compile(
        lambda x: functional.all_reduce(x + 1, "sum", dist.group.WORLD) * 2, backend="aot_eager"
    )
    assert step(ones()).tolist() == [8] * 4
