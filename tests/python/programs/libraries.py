"""Symmetric arrays and streams in PyTorch, CuPy and Numba, on a GPU."""

import cupy
import numpy
import pytest
import torch
from numba import cuda

import symheap as s

WORLD = s.Teams.TEAM_WORLD
#: About 20 ms, in which a call that did not wait for its stream would read old values.
DELAY = 40_000_000


def views():
    ours = s.zeros((2, 3), torch.float32, space="device")
    views = (
        torch.from_dlpack(ours),
        torch.as_tensor(ours, device="cuda"),
        cupy.from_dlpack(ours),
        cupy.asarray(ours),
    )
    for view in views:
        view += 1 + me
    assert (cuda.as_cuda_array(ours).copy_to_host() == 4 * (1 + me)).all()
    s.synchronize()
    s.barrier_all()
    assert (torch.from_dlpack(s.get_peer_array(views[0], after)) == 4 * (1 + after)).all()
    with pytest.raises(TypeError, match="to_numpy"):
        numpy.asarray(ours)
    for view in views[0], views[2]:
        with pytest.raises(ValueError, match="`dst` is not contiguous"):
            s.put(view.T, ours, 0)
        with pytest.raises(ValueError, match="`dst` is not symmetric"):
            s.put(view + 1, ours, 0)
    host = s.zeros(2)
    torch.from_dlpack(host.for_kernels()).fill_(3)
    assert host.to_numpy().tolist() == [3, 3]


def orders():
    """On a stream, and eagerly, a call comes after the work that its library has queued."""
    for dtype in torch.float32, torch.bfloat16:
        data = torch.from_dlpack(s.zeros(100_000, dtype, space="device"))
        stream = torch.cuda.Stream()
        for number, on in enumerate([{"stream": stream}, {}], 1):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(DELAY)
                data.fill_(number + me)
                s.reduce(WORLD, data, data, "sum", **on)
                assert (data == number * pes + pes * (pes - 1) // 2).all()
                s.barrier_all()
                torch.cuda._sleep(DELAY)
                s.put_nbi(data, torch.full_like(data, 7 * number + me), after, **on)
                s.barrier_all(**on)
                assert (data == 7 * number + (me - 1) % pes).all()
    data = cupy.from_dlpack(s.zeros(10, "int32", space="device"))
    for number, stream in enumerate([cupy.cuda.Stream(), cuda.stream()], 1):
        data[:] = number
        s.synchronize()
        s.reduce(WORLD, data, data, "sum", stream=stream)
        s.synchronize(stream)
        assert (data == number * pes).all()


def graph():
    data, graph = torch.from_dlpack(s.zeros(5000, space="device")), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        s.reduce(WORLD, data, data, "sum", stream=torch.cuda.current_stream())
    for number in range(5):
        data.fill_(number)
        graph.replay()
        assert (data == number * pes).all()


def dropped_while_in_use():
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        old = torch.from_dlpack(s.zeros(1 << 20, space="device"))
        torch.cuda._sleep(DELAY)
        old.fill_(1)
    del old
    assert not s.zeros(1 << 20, space="device").to_numpy().any()


with s.init() as context:
    me, pes = context.my_pe, context.n_pes
    after = (me + 1) % pes
    for case in views, orders, graph, dropped_while_in_use:
        case()
print(f"PE {me} is done")
