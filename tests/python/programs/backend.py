"""The calls of `torch.distributed` on the backend symheap. The argument names the tensors' device.

The reference is gloo on CPU tensors, or a direct computation for what gloo lacks.
"""

import itertools
import os
import sys
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import symheap
import symheap.torch

DEVICE = sys.argv[1]
TYPES = torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.uint8, torch.complex64
#: Views that are contiguous, transposed, strided, and one element off alignment.
LAYOUTS = (
    lambda t: t,
    lambda t: t.T.contiguous().T,
    lambda t: t.repeat_interleave(2, 1)[:, ::2],
    lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
)


def values(seed, rows, dtype=torch.float32):
    """Small integers, whose sums and products are exact in every type."""
    return torch.randint(1, 4, (rows, 3), generator=torch.Generator().manual_seed(seed)).to(dtype)


def collectives(group, make, rows, is_async):
    """Makes each collective, and returns all its tensors. `make` takes a number of rows."""
    rank, size, results, works = group.rank(), group.size(), [], []
    last = dist.get_global_rank(group, size - 1)

    def call(function, *arguments, **options):
        works.append(function(*arguments, group=group, async_op=is_async, **options))
        results.extend(arguments)

    def parts(is_needed=True):
        return [make(rows) for _ in range(size)] if is_needed else None

    call(dist.all_reduce, make(rows))
    call(dist.broadcast, make(rows), src=last)
    call(dist.all_gather, parts(), make(rows))
    call(dist.all_gather_into_tensor, make(size * rows), make(rows))
    call(dist.all_to_all_single, make(size * rows), make(size * rows))
    send, recv = ([(a * rank + b * i) % 3 * rows for i in range(size)] for a, b in ((1, 2), (2, 1)))
    splits = {"output_split_sizes": recv, "input_split_sizes": send}
    call(dist.all_to_all_single, make(sum(recv)), make(sum(send)), **splits)
    if not (sample := make(rows)).is_complex():
        call(dist.reduce_scatter_tensor, sample, make(size * rows))
        call(dist.gather, make(rows), parts(rank == size - 1), dst=last)
        call(dist.scatter, make(rows), parts(rank == size - 1), src=last)
        for op in ReduceOp.MIN, ReduceOp.MAX, ReduceOp.PRODUCT:
            call(dist.all_reduce, make(rows), op=op)
        for op in (
            () if sample.is_floating_point() else (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR)
        ):
            call(dist.all_reduce, make(rows), op=op)
        call(dist.reduce, make(rows), dst=last)
        # gloo overwrites the tensors of the other ranks.
        results[-1] = results[-1] if rank == size - 1 else None
    for work in filter(None, works):
        work.wait()
    return results


def against_gloo(group, gloo):
    shapes = [*itertools.product((1, 1001), TYPES), (0, torch.int32), (200_003, torch.float32)]
    for case, (rows, dtype) in enumerate(shapes):
        layout = LAYOUTS[(case + case // len(TYPES)) % len(LAYOUTS)]

        def maker(place, case=case, dtype=dtype):
            seeds = itertools.count(1000 * case + 100_000 * me)
            return lambda count: place(values(next(seeds), count, dtype))

        make = maker(lambda tensor, layout=layout: layout(tensor.to(DEVICE)))
        ours = collectives(group, make, rows, is_async=case % 3 == 1)
        theirs = collectives(gloo, maker(lambda tensor: tensor), rows, is_async=False)
        same(ours, theirs)


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def of(rank, rows=5, dtype=torch.float32):
    return values(rank, rows, dtype).to(DEVICE)


def what_gloo_lacks():
    total = sum(map(of, ranks))
    dist.all_reduce(mean := of(me) * size, ReduceOp.AVG)
    dist.all_reduce(scaled := of(me), dist._make_nccl_premul_sum(2.0))
    dist.all_reduce(narrow := of(me, dtype=torch.float8_e4m3fn))
    dist.all_reduce(flags := (torch.arange(size + 1) == me).to(DEVICE))
    same([mean, scaled, narrow.float()], [total, 2 * total, total])
    assert flags.tolist() == [True] * size + [False]

    dist.all_gather(parts := [of(0, rank) for rank in ranks], of(me, me))
    same(parts, [of(rank, rank) for rank in ranks])
    dist.reduce_scatter(part := of(0, me), [of(me, rank) for rank in ranks])
    same(part, sum(of(rank, me) for rank in ranks))
    parts = [of(0, rank + me) for rank in ranks]
    dist.all_to_all(parts, [of(me, rank + me) for rank in ranks])
    same(parts, [of(rank, rank + me) for rank in ranks])
    dist.all_reduce(sparse := (of(me) - 1).to_sparse())
    same(sparse.to_dense(), total - size)

    tensors, wholes = [of(me), of(me, 9)], [of(0, 5 * size), of(0, 9 * size)]
    with dist._coalescing_manager(device=torch.device(DEVICE), async_ops=True) as manager:
        for whole, tensor in zip(wholes, tensors, strict=True):
            dist.all_gather_into_tensor(whole, tensor)
    manager.wait()
    same(wholes, [torch.cat([of(rank, rows) for rank in ranks]) for rows in (5, 9)])
    with dist._coalescing_manager():
        for tensor in tensors:
            dist.all_reduce(tensor)
    same(tensors, [total, sum(of(rank, 9) for rank in ranks)])
    future = dist.all_reduce(of(me), async_op=True).get_future()
    same(future.then(lambda done: done.value()[0] + 1).wait(), total + 1)


def objects():
    dist.all_gather_object(gathered := [None] * size, "x" * me)
    dist.broadcast_object_list(listed := [{me}, None], src=size - 1)
    dist.scatter_object_list(scattered := [None], [*ranks])
    dist.gather_object(me, at_root := [None] * size if me == 0 else None)
    assert (gathered, listed, scattered) == (["x" * r for r in ranks], [{size - 1}, None], [me])
    assert at_root in (None, [*ranks])
    if me < 2:
        (dist.recv_object_list if me else dist.send_object_list)(listed := [f"from {me}"], 1 - me)
        assert listed == ["from 0"]


def messages():
    after, before = (me + 1) % size, (me - 1) % size
    for rows, layout in zip((0, 7, 1001, 1_500_000), LAYOUTS, strict=True):
        inboxes = [layout(of(0, rows)) for _ in range(2)]
        batch = [
            dist.P2POp(dist.irecv, inboxes[0], before),
            dist.P2POp(dist.isend, layout(of(me, rows)), after),
            dist.P2POp(dist.isend, of(me + 9, rows), before),
            dist.P2POp(dist.irecv, inboxes[1], after),
        ]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        same(inboxes, [of(before, rows), of(after + 9, rows)])
    token = of(me)
    if me > 0:
        dist.recv(token, before)
    if after > 0:
        dist.send(token + 1, after)
    same(token, of(0) + me)
    # Tags and any source are for CPU tensors, as in PyTorch's own backends.
    token = torch.tensor([me])
    if me > 0:
        for work in [dist.isend(token * tag, 0, tag=tag) for tag in (1, 2)]:
            work.wait()
    for tag in (2, 1) * (me == 0):
        assert {(dist.recv(token, tag=tag), token.item()) for _ in ranks[1:]} == {
            (rank, rank * tag) for rank in ranks[1:]
        }


def order_of_streams():
    """An asynchronous call follows the current stream, and `wait` does not block the host."""
    tensor = of(me, 1 << 18)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        tensor.mul_(1)
        torch.cuda._sleep(200_000_000)
        work = dist.all_reduce(tensor.mul_(2), async_op=True)
    work.wait()
    assert not work.is_completed()
    same(tensor, 2 * sum(of(rank, 1 << 18) for rank in ranks))
    small = of(me)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_reduce(small)
        dist.all_reduce(small, async_op=True).wait()
    for round in range(3):
        small.copy_(of(me + round))
        graph.replay()
        same(small, size * sum(of(rank + round) for rank in ranks))


def uneven_inputs():
    model = torch.nn.Linear(3, 1, bias=False).to(DEVICE)
    with (model := torch.nn.parallel.DistributedDataParallel(model)).join(False):
        for _ in range(1 + me):
            model.zero_grad()
            model(of(0)).sum().backward()
            torch.testing.assert_close(model.module.weight.grad[0], of(0).sum(0))


def compiled_ddp():
    """DDP broadcasts the buffers from inside the compiled call. Only the model is to be traced."""
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(3).to(DEVICE))
    for _ in range(2):
        torch.compile(model, backend="eager")(of(me)).sum().backward()
    same(model.module.bias.grad, torch.full((3,), 10.0))
    traced = torch._C._dynamo.eval_frame._debug_get_cache_entry_list
    assert not any(traced(getattr(dist.group.WORLD, name).__code__) for name in ("_each", "_run"))


def mistakes():
    with pytest.raises(ValueError, match=f"PE {me}.* for each of {size} ranks"):
        dist.all_gather_into_tensor(of(0, 1), of(me))
    with pytest.raises(ValueError, match=f"PE {me}: send: there is no rank 9"):
        dist.group.WORLD.send([of(me)], 9, 0)
    dist.all_reduce(tensor := of(me))
    same(tensor, sum(map(of, ranks)))


torch.set_num_threads(1)
if DEVICE == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
dist.init_process_group("symheap")
me, size = dist.get_rank(), dist.get_world_size()
ranks = range(size)
assert (symheap.my_pe(), symheap.team_n_pes(symheap.torch.team_of())) == (me, size)
against_gloo(dist.group.WORLD, dist.new_group(backend="gloo"))
what_gloo_lacks()
objects()
messages()
uneven_inputs()
compiled_ddp()
if DEVICE == "cuda":
    order_of_streams()
mistakes()
if size == 4:
    # Rank 2 takes no part, not even in making the group.
    for members in [[0, 1, 3]] * (me != 2):
        alone = {"use_local_synchronization": True}
        groups = [dist.new_group(members, backend=name, **alone) for name in ("symheap", "gloo")]
        against_gloo(*groups)
        dist.destroy_process_group(groups[0])
time.sleep(0.1 * me)
dist.barrier()
dist.destroy_process_group()
assert not symheap.is_initialized()
print(f"rank {me} is done")
