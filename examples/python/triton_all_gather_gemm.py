"""A GEMM that overlaps its all-gather: `symheap run -n 4 python THIS_FILE`.

Each PE has some rows of A and its own B, and needs all of A times B. The GEMM starts on the PE's
own rows, while another stream puts them on the other PEs. A program waits only for the rows that
it reads. PE 0 prints the time, beside that of an all-gather followed by the same GEMM.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

import symheap
import symheap.torch
import symheap.triton as shmem

ROWS, K, N, TILE = 2048, 4096, 1024, 128


@triton.jit
def gemm(
    c: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    arrived: tl.tensor,
    step: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    n: tl.tensor,
    tile: tl.constexpr,
) -> None:
    tiles = shmem.n_pes() * (rows // tile) * (n // tile)
    for index in range(tl.program_id(0), tiles, tl.num_programs(0)):
        # The rows are taken in the order in which they arrive.
        top = (index // (n // tile) * tile + shmem.my_pe() * rows) % (shmem.n_pes() * rows)
        if top // rows != shmem.my_pe():
            shmem.signal_wait_until(arrived + top // rows, shmem.CMP_GE, step)
        i, inner = tl.multiple_of(top, tile) + tl.arange(0, tile)[:, None], tl.arange(0, 64)
        j = index % (n // tile) * tile + tl.arange(0, tile)
        total = tl.zeros((tile, tile), tl.float32)
        for start in range(0, k, 64):
            left = tl.load(a + i * k + (start + inner))
            total = tl.dot(left, tl.load(b + (start + inner)[:, None] * n + j), total)
        tl.store(c + i * n + j, total)


def multiply(step: int) -> None:
    # Waiting programs must leave room on the GPU for the puts, and for the PEs that share it.
    processors = torch.cuda.get_device_properties().multi_processor_count
    sharing = -(-symheap.team_n_pes(symheap.Teams.TEAM_NODE) // symheap.device_count())
    programs = max(processors // sharing - 1, 1)
    gemm[(programs,)](c, a, b, arrived, step, ROWS, K, N, TILE, num_warps=8, num_stages=4)


def overlapped() -> None:
    arrived.zero_()
    # The peers have finished with the previous rows.
    torch.ops.symheap.barrier(a)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for distance in range(1, pes):
            torch.ops.symheap.put_signal(a[me], a[me], arrived[me:], 1, (me - distance) % pes)
    multiply(1)
    torch.cuda.current_stream().wait_stream(side)


def in_turn() -> None:
    symheap.fcollect(symheap.Teams.TEAM_WORLD, a, a[me], stream=torch.cuda.current_stream())
    multiply(0)


def microseconds(step: Callable[[], None]) -> float:
    """Checks `step` against one process, and then times it in a CUDA graph."""
    whole = torch.randn_like(a)
    a.zero_()[me] = whole[me]
    symheap.barrier_all()
    step()
    torch.testing.assert_close(c, whole @ b, atol=1e-2, rtol=2e-2)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(20):
            step()
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for event in start, stop:
        graph.replay()
        event.record()
    stop.synchronize()
    return float(start.elapsed_time(stop)) * 1e3 / 20


with symheap.init() as job:
    me, pes = job.my_pe, job.n_pes
    a = symheap.torch.empty(pes, ROWS, K, dtype=torch.bfloat16)
    arrived, side = symheap.torch.zeros(pes, dtype=torch.int64), torch.cuda.Stream()
    torch.manual_seed(me)
    b, c = a.new_empty(K, N).normal_(std=K**-0.5), a.new_empty(pes, ROWS, N)
    torch.manual_seed(0)
    times = microseconds(in_turn), microseconds(overlapped)
    print(f"PE {me}: the product is right")
    if me == 0:
        print("all-gather, then GEMM: {:.0f} us; overlapped: {:.0f} us".format(*times))
