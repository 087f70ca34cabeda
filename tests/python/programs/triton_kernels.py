"""Compiles or runs the cases in Triton. The first argument is what to do."""

import itertools
import re
import sys

import cases
import pytest
import triton
import triton.language as tl
from in_triton import Triton
from languages import check, handles
from triton.backends.compiler import GPUTarget

import symheap
import symheap.triton as shmem


def variants(pes):
    """Each case of a sample at each number of warps. The two samples have opposite stages."""
    every = itertools.product(cases.every(str(pes), "_block"), (1, 4, 8))
    for i, (case, warps) in enumerate(every):
        yield case, Triton(case, pes, warps, stages=(1, 3)[(i + pes // 2) % 2])


def cubin(case, kernel):
    return kernel.cubin([start for start, _ in case.arrays(0, 2, 0).values()])


@triton.jit
def consume(tiles, flags, out, count, waits: tl.constexpr):
    square = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
    total = tl.zeros((64, 64), tl.float32)
    for i in tl.range(count, num_stages=3):
        if waits:
            shmem.signal_wait_until(flags + i, shmem.CMP_EQ, 1)
        tile = tl.load(tiles + 4096 * i + square)
        total = tl.dot(tile, tile, total)
    tl.store(out + square, total)


def is_pipelined(waits):
    signature = {"tiles": "*fp16", "flags": "*u64", "out": "*fp32", "count": "i32"}
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(3)}
    source = triton.compiler.ASTSource(
        consume, signature | {"waits": "constexpr"}, {"waits": waits}, aligned
    )
    return "cp.async" in triton.compile(source, GPUTarget("cuda", 90, 32)).asm["ptx"]


def load_after_wait():
    """The tiles arrive while the kernel waits, so a load that is made early sees zeros."""
    import torch

    import symheap.torch

    tiles, out = symheap.torch.zeros(8, 64, 64, dtype=torch.float16), symheap.torch.zeros(64, 64)
    flags, eye = symheap.torch.zeros(8, dtype=torch.int64), torch.eye(64).half().cuda()
    consume[(1,)](tiles, flags, out, 0, True)
    torch.cuda._sleep(1)
    symheap.barrier_all()
    if symheap.my_pe() == 0:
        consume[(1,)](tiles, flags, out, 8, True)
        # Between nodes, loading one of PyTorch's kernels now would hold back the tiles.
        symheap.synchronize()
        torch.testing.assert_close(out, 8 * eye.float())
    for i in range(8 * (symheap.my_pe() == 1)):
        torch.cuda._sleep(10_000_000)
        torch.ops.symheap.put_signal(tiles[i], eye, flags[i:], 1, 0)
    symheap.barrier_all()


match sys.argv[1:]:
    case ["compile", sample, part, parts]:
        for case in cases.every(sample, "_block")[int(part) :: int(parts)]:
            code = cubin(case, Triton(case))
            assert code.startswith(b"\x7fELF") and case.name.encode() in code
            print("compiled", case.name)
    case ["precompile", pes, part, parts]:
        for case, kernel in [*variants(int(pes))][int(part) :: int(parts)]:
            cubin(case, kernel)
    case ["refuse"]:
        assert is_pipelined(waits=False) and not is_pipelined(waits=True)
        for words, call in [
            ("`dst` has the type float32", "s.atomic_xor(a, 1, 0)"),
            ("`op` is 'mean'", "s.reduce(WORLD, a, a, 'mean')"),
            ("`pe` is not a number", "s.g(a, tl.arange(0, 4))"),
            ("g: missing a required argument: 'pe'", "s.g(a)"),
        ]:
            with pytest.raises(triton.CompilationError, match=re.escape(words)):
                cubin(case := cases.one_call(call, a="float32"), Triton(case))
        print("refused")
    case ["run"]:
        with symheap.init() as context:
            own = handles()
            is_one_node = symheap.team_n_pes(symheap.Teams.TEAM_NODE) == context.n_pes
            for case, kernel in variants(context.n_pes):
                # That case uses a peer's pointer.
                if is_one_node or case.name != "others":
                    check(case, kernel, own)
            load_after_wait()
