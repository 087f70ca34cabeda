"""An all-reduce fused with a residual and RMSNorm: `symheap run -n 4 python THIS_FILE`.

Each row has one owner. Its program sums the row from all PEs, normalises it, and stores the result
on all PEs. That is a reduce-scatter and an all-gather, with the arithmetic in between.
"""

import torch
import triton
import triton.language as tl

import symheap
import symheap.torch
import symheap.triton as shmem

ROWS, WIDTH, EPSILON = 256, 4096, 1e-6


@triton.jit
def all_reduce_norm(
    out: tl.tensor,
    partial: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    width: tl.constexpr,
) -> None:
    columns = tl.arange(0, width)
    row = (tl.program_id(0) * shmem.n_pes() + shmem.my_pe()) * width + columns
    total = tl.load(residual + row).to(tl.float32)
    for pe in range(shmem.n_pes()):
        total += tl.load(shmem.ptr(partial, pe) + row).to(tl.float32)
    normed = total * tl.rsqrt(tl.sum(total * total) / width + epsilon) * tl.load(weight + columns)
    for pe in range(shmem.n_pes()):
        tl.store(shmem.ptr(out, pe) + row, normed)
        tl.store(shmem.ptr(residual, pe) + row, total)


with symheap.init() as job:
    out, partial, residual = (symheap.torch.empty(ROWS, WIDTH, dtype=torch.bfloat16) for _ in "123")
    torch.manual_seed(0)
    partials = torch.randn(job.n_pes, ROWS, WIDTH, dtype=torch.bfloat16, device="cuda")
    weight = torch.rand(WIDTH, device="cuda")
    partial.copy_(partials[job.my_pe])
    total = residual.normal_().float() + partials.float().sum(0)

    own_rows = len(range(job.my_pe, ROWS, job.n_pes))
    torch.ops.symheap.barrier(partial)
    all_reduce_norm[(own_rows,)](out, partial, residual, weight, EPSILON, WIDTH, num_warps=8)
    torch.ops.symheap.barrier(out)

    torch.testing.assert_close(residual, total.bfloat16())
    torch.testing.assert_close(out, torch.rms_norm(total, [WIDTH], weight, EPSILON).bfloat16())
    print(f"PE {job.my_pe}: the result is right")
