"""`torch.ops.symheap` and symmetric tensors. The argument names the tensors' device."""

import sys

import pytest
import torch

import symheap
import symheap.torch

DEVICE, ops = sys.argv[1], torch.ops.symheap


def values(pe, round):
    return (torch.arange(6.0 * pes, device=DEVICE).view(-1, 3) * (pe + 1) + round) % 17


def layer(x, inbox, arrived, round):
    """The results of a put and of a signal are not used, so only their effects keep them."""
    after = (me + 1) % pes
    ops.put_signal(inbox, x + 1, arrived, 1, after, add=True)
    received = ops.wait(inbox, arrived, round)
    ops.barrier(x)
    ops.put(inbox, x * 2, after)
    ops.barrier(x)
    results = [
        received,
        ops.get(inbox, after),
        ops.all_reduce(x.T, "max") - 1,
        ops.all_gather(x),
        ops.reduce_scatter(x),
        ops.all_to_all(x),
        ops.broadcast(x, pes - 1),
    ]
    ops.barrier(x)
    return results


def check(results, round):
    every, own = torch.stack([values(pe, round) for pe in range(pes)]), slice(2 * me, 2 * me + 2)
    expected = [
        every[me - 1] + 1,
        every[me] * 2,
        every.amax(0).T - 1,
        every.flatten(0, 1),
        every.sum(0)[own],
        every[:, own].flatten(0, 1),
        every[-1],
    ]
    torch.testing.assert_close(results, expected)


def in_a_graph(function, inbox, arrived):
    x = values(me, 0)
    function(x, inbox, arrived, 1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ops.signal(arrived, 0, me)
        ops.barrier(x)
        results = function(x, inbox, arrived, 1)
    for round in range(3):
        x.copy_(values(me, round))
        graph.replay()
        check(results, round)


def in_a_pool():
    x = values(me, 0)
    # cuBLAS would take its workspace from the pool.
    x @ x.T
    with torch.cuda.use_mem_pool(pool := symheap.torch.mem_pool()):
        product = x @ x.T
    symheap.torch.check_symmetric(product)
    symheap.barrier_all()
    theirs = values((me + 1) % pes, 0)
    torch.testing.assert_close(symheap.torch.peer(product, (me + 1) % pes), theirs @ theirs.T)
    symheap.barrier_all()
    del product, pool


with symheap.init() as job:
    me, pes = job.my_pe, job.n_pes
    inbox = symheap.torch.zeros(2 * pes, 3, device=DEVICE)
    for function in layer, torch.compile(layer, fullgraph=True):
        arrived = symheap.torch.zeros(1, dtype=torch.int64, device=DEVICE)
        for round in 1, 2:
            check(function(values(me, round), inbox, arrived, round), round)
        if DEVICE == "cuda":
            in_a_graph(function, inbox, symheap.torch.zeros(1, dtype=torch.int64))
    symheap.torch.check_symmetric(inbox[1:])
    with pytest.raises(ValueError, match="the tensor of PE 1 is not symmetric"):
        symheap.torch.check_symmetric(inbox.clone() if me == 1 else inbox)
    if DEVICE == "cuda":
        in_a_pool()
    print(f"PE {me} is done")
