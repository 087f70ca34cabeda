"""CuTe DSL's tensors and collective launch. With the argument `compile` it needs no GPU."""

import functools
import sys
import tempfile

import cutlass
import pytest
from cutlass import cute

import symheap
import symheap.cute as s


@cute.kernel
def count_blocks(total: cute.Tensor, step: cutlass.Int32, rounds: cutlass.Constexpr):
    """Terminates only if every block of every PE is resident at once."""
    if cute.arch.thread_idx()[0] == 0:
        for pe in range(s.n_pes()):
            s.atomic_add(total, step * rounds, pe)
        arrivals = cute.arch.grid_dim()[0] * s.n_pes() * step * rounds
        s.wait_until(total, s.ComparisonType.CMP_EQ, arrivals)


@cute.kernel
def meet_often(total: cute.Tensor, times: cutlass.Int32):
    for _ in range(times):
        s.sync(s.Teams.TEAM_WORLD)


@cute.kernel
def meet_once(total: cute.Tensor, times: cutlass.Int32):
    s.sync(s.Teams.TEAM_WORLD)


def tensors():
    me, after = symheap.my_pe(), (symheap.my_pe() + 1) % symheap.n_pes()
    made = s.tensor((2, 3), cutlass.Int16), s.tensor(4, None), s.bytetensor(5)
    assert [t.element_type for t in made] == [cutlass.Int16, cutlass.Float32, cutlass.Int8]
    assert [t.shape for t in made] == [(2, 3), (4,), (5,)]
    symheap.asarray(made[0]).copy_from(me + 1)
    s.cleanup_cute()
    symheap.barrier_all()
    assert symheap.g(made[0], after) == after + 1
    assert s.get_peer_tensor(made[0], after).data_ptr == symheap.ptr(made[0], after)
    assert s.tensor_get_buffer(made[0])[1] == 12
    with pytest.raises(symheap.InvalidError, match="row-major"):
        s.tensor((2, 3), morder="F")
    symheap.barrier_all()
    for tensor in made:
        s.free_tensor(tensor)
    assert not symheap.core._memory.KEPT


thrice = functools.partial(count_blocks, rounds=3)

if sys.argv[1] == "compile":
    total = cute.runtime.make_fake_compact_tensor(cutlass.Int32, (1,))
    with tempfile.TemporaryDirectory() as folder:
        options = f"--gpu-arch sm_90a --keep-ptx --dump-dir {folder}"
        ptx, often, once = (
            s.CollectiveKernel(kernel, (64, 4), total, 2, options=options).compiled.__ptx__
            for kernel in (thrice, meet_often, meet_once)
        )
    assert often.count("fence.") == once.count("fence.") > 0, "the loop is unrolled"
    assert "count_blocks" in ptx and ".reqntid 64, 4, 1" in ptx
    with pytest.raises(symheap.InvalidError, match="`block` is 0"):
        s.CollectiveKernel(thrice, 0, total, 2)
    with symheap.init():
        tensors()
    print("it is done")
else:
    with symheap.init() as context:
        tensors()
        total = symheap.zeros(1, "int32", space="device")
        tensor = cute.runtime.from_dlpack(total)
        kernel = s.CollectiveKernel(thrice, 256, tensor, 1)
        most = kernel.max_collective_blocks()
        with pytest.raises(symheap.LimitError, match=f"the largest that fits is {most}"):
            kernel.collective_launch(most + (context.my_pe == 1), tensor, 2)
        kernel.collective_launch(most, tensor, 2)
        assert total.to_numpy()[0] == 6 * most * context.n_pes > 6 * context.n_pes
    print(f"PE {context.my_pe} is done")
