"""Two rows of gpu_bench.cu, from Numba, CuTe DSL or Triton, and their compile times.

symheap run -n 8 python bench/python_kernels.py numba
"""

import functools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.bindings import driver

import symheap

BLOCK, SAMPLES, WORLD = 512, 5, symheap.Teams.TEAM_WORLD
Launch = Callable[[int], None]


def in_numba(stream: Any, dst: symheap.Array, src: symheap.Array) -> dict[str, Launch]:
    from numba import cuda

    import symheap.numba as shmem

    @cuda.jit
    def barrier(iters: int) -> None:
        for _ in range(iters):
            shmem.barrier_all_block()

    @cuda.jit(launch_bounds=BLOCK)
    def reduce(dst: Any, src: Any, iters: int) -> None:
        for _ in range(iters):
            shmem.reduce_block(WORLD, dst, src, "sum")

    shape = 1, BLOCK, cuda.external_stream(int(stream))
    return {
        "reduce_block_16B": lambda iters: reduce[shape](dst, src, iters),
        "barrier_block": lambda iters: barrier[shape](iters),
    }


def in_cute(stream: Any, dst: symheap.Array, src: symheap.Array) -> dict[str, Launch]:
    import cutlass
    from cutlass import cute

    import symheap.cute as shmem

    @cute.kernel
    def kernel(reduces: cutlass.Constexpr, dst: Any, src: Any, iters: cutlass.Int32) -> None:
        for _ in range(iters):
            if cutlass.const_expr(reduces):
                shmem.reduce_block(WORLD, dst, src, "sum")
            else:
                shmem.barrier_all_block()

    @cute.jit
    def start(
        reduces: cutlass.Constexpr, dst: Any, src: Any, iters: cutlass.Int32, on: Any
    ) -> None:
        kernel(reduces, dst, src, iters).launch(grid=(1, 1, 1), block=(BLOCK, 1, 1), stream=on)

    # The sizes are dynamic, as the count is in C++.
    tensors = [cute.runtime.from_dlpack(array).mark_layout_dynamic() for array in (dst, src)]
    compiled = functools.cache(lambda reduces: cute.compile(start, reduces, *tensors, 0, stream))
    return {
        "reduce_block_16B": lambda iters: compiled(True)(*tensors, iters, stream),
        "barrier_block": lambda iters: compiled(False)(*tensors, iters, stream),
    }


def in_triton(stream: Any, dst: symheap.Array, src: symheap.Array) -> dict[str, Launch]:
    import torch
    import triton
    import triton.language as tl

    import symheap.triton as shmem

    # Triton looks up a kernel's annotations in its module.
    globals()["tl"] = tl

    @triton.jit(do_not_specialize=["count", "iters"])
    def kernel(
        reduces: tl.constexpr, dst: tl.tensor, src: tl.tensor, count: tl.int64, iters: tl.int32
    ) -> None:
        for _ in range(iters):
            if reduces:
                shmem.reduce(shmem.TEAM_WORLD, dst, src, count, "sum")
            else:
                shmem.barrier_all()

    tensors = torch.from_dlpack(dst), torch.from_dlpack(src)

    def launch(reduces: bool, iters: int) -> None:
        with torch.cuda.stream(torch.cuda.ExternalStream(int(stream))):
            kernel[(1,)](reduces, *tensors, len(src), iters, num_warps=BLOCK // 32)

    return {
        "reduce_block_16B": functools.partial(launch, True),
        "barrier_block": functools.partial(launch, False),
    }


def checked(result: Any) -> Any:
    status, *values = result
    assert status == driver.CUresult.CUDA_SUCCESS, status
    return values[0] if values else None


def microseconds(stream: Any, iters: int, launch: Launch) -> float:
    """The median time of an iteration. The stream is blocked until the kernel is queued."""
    gate, samples = symheap.zeros(1, "uint64"), []
    start, stop = (checked(driver.cuEventCreate(0)) for _ in range(2))
    for run in range(1, SAMPLES + 2):
        symheap.signal_wait_until(gate, symheap.ComparisonType.CMP_EQ, run, stream=int(stream))
        symheap.barrier_all(stream=int(stream))
        checked(driver.cuEventRecord(start, stream))
        launch(iters)
        checked(driver.cuEventRecord(stop, stream))
        symheap.barrier_all()
        symheap.signal_op(gate, run, symheap.SignalOp.SIGNAL_SET, symheap.my_pe())
        symheap.synchronize()
        samples.append(1e3 * checked(driver.cuEventElapsedTime(start, stop)) / iters)
    return float(statistics.median(samples[1:]))


def main(job: symheap.Context, language: str) -> None:
    src = symheap.array(np.arange(4) + job.my_pe, "float32", space="device")
    dst = symheap.zeros(4, space="device")
    stream = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
    launches = {"numba": in_numba, "cute": in_cute, "triton": in_triton}[language]
    for name, launch in launches(stream, dst, src).items():
        began = time.perf_counter()
        launch(0)
        seconds = time.perf_counter() - began
        symheap.synchronize()
        symheap.barrier_all()
        each = microseconds(stream, 500 if "barrier" in name else 200, launch)
        if job.my_pe == 0:
            print(f"{name}\t{each:.3f}\tus\ncompile_{name}\t{seconds:.2f}\ts")
    assert (dst.to_numpy() == np.arange(4) * job.n_pes + sum(range(job.n_pes))).all()


with symheap.init() as job:
    main(job, sys.argv[1])
