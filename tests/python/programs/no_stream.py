"""A call with no stream follows the current one, and is never left out of a captured graph."""

import contextlib

import cupy
import numpy as np
import pytest
import torch
from cuda.bindings import driver

import symheap as s
import symheap.core as core

WORLD, EQ, SET = s.Teams.TEAM_WORLD, s.ComparisonType.CMP_EQ, s.SignalOp.SIGNAL_SET
#: About 50 ms, in which a call that did not wait for the stream would read old values.
DELAY = 100_000_000


def settle():
    torch.cuda.synchronize()
    s.barrier_all()


def write_late(tensor, value):
    """On PE 0's current stream."""
    if me == 0:
        torch.cuda._sleep(DELAY)
        tensor.fill_(value)


def barriers_follow_the_stream():
    value = 0
    for stream in torch.cuda.current_stream(), torch.cuda.Stream():
        for barrier in s.barrier_all, s.sync_all, lambda: core.barrier(WORLD):
            value += 1
            with torch.cuda.stream(stream):
                write_late(peer, value)
                barrier()
                assert me == 0 or data[0].item() == value
            settle()


def words_follow_the_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        write_late(peer, 20)
        if me == 0:
            s.signal_op(flag, 1, SET, 1)
        else:
            s.signal_wait_until(flag, EQ, 1)
            assert data[0].item() == 20
        settle()
        if me == 0:
            write_late(data, 21)
            assert s.g(data, 0) == 21
            write_late(data, 22)
            assert s.atomic_fetch_add(data, 1, 0) == 22
            # A symheap array has no framework whose stream could be queried.
            write_late(data, 24)
            s.put(s.asarray(data), s.asarray(data), 1)
            assert s.g(data, 1) == 24
    settle()


def cupy_has_a_current_stream_too():
    stream = cupy.cuda.Stream(non_blocking=True)
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        write_late(peer, 30)
    with stream:
        s.barrier_all()
        assert me == 0 or s.g(data, 1) == 30
        stream.begin_capture()
        with pytest.raises(s.InvalidError, match="barrier_all: a CUDA graph is being captured"):
            s.barrier_all()
        core.barrier_all()
        graph = stream.end_capture()
        graph.launch()
    settle()


def core_calls_are_captured():
    seen, graph = torch.zeros_like(data), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        write_late(peer, 9)
        core.barrier(WORLD)
        seen.copy_(data)
        core.reduce(WORLD, data, data, "sum")
    for _ in range(2):
        data.fill_(1)
        settle()
        graph.replay()
        assert (seen == (9 if me else 1)).all() and (data == 10).all()
        settle()


def blocking_calls_leave_a_capture_valid():
    host, graph = s.zeros(4), torch.cuda.CUDAGraph()
    # The next allocation waits for the whole GPU, to use this one's memory again.
    s.zeros(8, space="device")
    calls = {
        "zeros": lambda: s.zeros(8, space="device"),
        "empty": lambda: s.empty(8),
        "tensor": lambda: core.tensor((8,)),
        "realloc": lambda: s.realloc(host, 8),
        "reduce": lambda: s.reduce(WORLD, data, data, "sum"),
        "broadcast": lambda: s.broadcast(WORLD, host, host),
        "barrier_all": s.barrier_all,
        "put": lambda: s.put(host, np.ones(4, "float32"), me),
        "get": lambda: s.get(data, data, 1 - me),
        "p": lambda: s.p(data, 5, me),
        "g": lambda: s.g(data, me),
        "atomic_add": lambda: s.atomic_add(data, 5, me),
        "signal_wait_until": lambda: s.signal_wait_until(flag, EQ, 77),
        "quiet": s.quiet,
        "team_split_2d": lambda: s.team_split_2d(WORLD, 1),
        "to_numpy": host.to_numpy,
        "synchronize": s.synchronize,
        "finalize": s.finalize,
    }
    data.fill_(1)
    settle()
    with torch.cuda.graph(graph):
        data.add_(1)
        for name, call in calls.items():
            with pytest.raises(s.InvalidError, match=f"{name}: a CUDA graph is being captured"):
                call()
        s.reduce(WORLD, data, data, "sum", stream=torch.cuda.current_stream())
    assert (data == 1).all() and not host.to_numpy().any()
    graph.replay()
    assert (data == 4).all()
    settle()


def a_capture_on_one_pe_fails_the_collective_on_all():
    capture = torch.cuda.graph(torch.cuda.CUDAGraph()) if me == 0 else contextlib.nullcontext()
    with capture:
        data.add_(1)
        with pytest.raises(s.InvalidError, match="PE 0: zeros: a CUDA graph"):
            s.zeros(8, space="device")
    assert s.zeros(8, space="device").to_numpy().tolist() == [0] * 8


def a_capture_that_no_library_knows_of():
    """Only the core can refuse these calls, as it does for C and Rust. The job goes on."""
    _, stream = driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
    for waited_for in int(stream), None:
        driver.cuStreamBeginCapture(
            stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
        )
        with pytest.raises(s.InvalidError, match=r"synchronize: .* a graph is being captured"):
            s.synchronize(waited_for)
        status, _ = driver.cuStreamEndCapture(stream)
        # CUDA reveals a capture only to callers that have its stream.
        assert status == driver.CUresult.CUDA_SUCCESS or waited_for is None
    settle()


def a_stream_call_that_all_refuse_does_nothing():
    data.fill_(1)
    stream = torch.cuda.current_stream()
    with pytest.raises(s.InvalidError, match="`op` is"):
        s.reduce(WORLD, data, data, "mean", stream=stream)
    s.reduce(WORLD, data, data, "sum", stream=stream)
    assert (data == 2).all()


with s.init(device=0) as job:
    me = job.my_pe
    data, flag = core.tensor((1024,)), s.zeros(1, "uint64", space="device")
    peer = core.get_peer_tensor(data, 1 - me)
    # Loading a kernel waits for the whole GPU, which would hide a missing order.
    torch.cuda._sleep(1)
    assert (data.fill_(-1).add_(1) == 0).all()
    settle()
    barriers_follow_the_stream()
    words_follow_the_stream()
    cupy_has_a_current_stream_too()
    core_calls_are_captured()
    blocking_calls_leave_a_capture_valid()
    a_capture_on_one_pe_fails_the_collective_on_all()
    a_stream_call_that_all_refuse_does_nothing()
    a_capture_that_no_library_knows_of()
print(f"PE {me} is done")
