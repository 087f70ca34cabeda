"""What only Numba has: collective launches, slices with a step, shared and host memory."""

import sys

import numpy as np
import pytest
from numba import cuda

import symheap
import symheap.numba as s


@cuda.jit
def count_blocks(total):
    """Terminates only if every block of every PE is resident at once."""
    if cuda.threadIdx.x == 0:
        for pe in range(s.n_pes()):
            s.atomic_inc(total, pe)
        s.wait_until(total, s.ComparisonType.CMP_EQ, cuda.gridDim.x * s.n_pes())


@cuda.jit
def through_shared(on_host, step):
    staged = cuda.shared.array(64, np.int32)
    staged[cuda.threadIdx.x] = 100 * s.my_pe() + cuda.threadIdx.x
    s.put_block(on_host[::step], staged, (s.my_pe() + 1) % s.n_pes())


with symheap.init() as context:
    me, pes = context.my_pe, context.n_pes
    total, on_host = symheap.zeros(1, "int32", space="device"), symheap.zeros(64, "int32")
    most = s.max_collective_blocks(count_blocks, 256, total)
    with pytest.raises(symheap.LimitError, match=f"the largest that fits is {most}"):
        s.collective_launch(count_blocks, most + (me == 1), 256, total)
    s.collective_launch(count_blocks, most, 256, total)
    assert total.to_numpy()[0] == most * pes > pes
    own = cuda.stream()
    for stream in own, int(own):
        again = symheap.zeros(1, "int32", space="device")
        s.collective_launch(count_blocks, 3, 256, again, stream=stream)
        assert again.to_numpy()[0] == 3 * pes

    through_shared[1, 64](on_host.for_kernels(), int(sys.argv[1]))
    symheap.synchronize()
    symheap.barrier_all()
    assert (np.asarray(on_host) == 100 * ((me - 1) % pes) + np.arange(64)).all()
print(f"PE {me} is done")
