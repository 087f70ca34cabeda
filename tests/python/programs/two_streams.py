"""One team's collectives on several streams. A later one must leave the GPU to earlier work."""

import faulthandler

import torch
from cuda.core import Device

import symheap

WORLD = symheap.Teams.TEAM_WORLD


def behind_a_matmul():
    """The first stream's matmul needs the multiprocessors that the second's collective may hold."""
    a, b = (torch.from_dlpack(symheap.zeros(1 << 18, space="device")) for _ in range(2))
    x = torch.ones(4096, 4096, device="cuda", dtype=torch.bfloat16)
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    for round in range(10):
        a.fill_(round)
        b.fill_(round + 1)
        torch.cuda.synchronize()
        with torch.cuda.stream(first):
            torch.cuda._sleep(2_000_000)
            torch.matmul(x, x)
            symheap.reduce(WORLD, a, a, "sum", stream=first)
        if round == 0:
            # This round loads the kernels.
            second.wait_stream(first)
        symheap.reduce(WORLD, b, b, "sum", stream=second)
        torch.cuda.synchronize()
        assert (a == round * pes).all() and (b == (round + 1) * pes).all()


def on_streams_that_are_destroyed():
    """Each stream is destroyed while its last collective is still queued."""
    device, rounds = Device(0), 40
    device.set_current()
    mine = symheap.array([1], "int64", space="device")
    totals = symheap.zeros(rounds, "int64", space="device")
    for round in range(rounds):
        stream = device.create_stream()
        symheap.barrier_all(stream=stream)
        device.sync()
        symheap.reduce(WORLD, totals[round : round + 1], mine, "sum", stream=stream)
        symheap.sync_all()
        del stream
    assert totals.to_numpy().tolist() == [pes] * rounds


with symheap.init(device=0) as job:
    pes = job.n_pes
    faulthandler.dump_traceback_later(20)
    behind_a_matmul()
    on_streams_that_are_destroyed()
print(f"PE {job.my_pe} is done")
