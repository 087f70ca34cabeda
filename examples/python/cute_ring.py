"""A token goes round the PEs. Each thread of its holder adds to the next PE's counter."""

import cutlass
from cutlass import cute

import symheap
import symheap.cute as shmem

THREADS, LAPS = 128, 10


@cute.kernel
def ring(counter: cute.Tensor) -> None:
    me = shmem.my_pe()
    # CuTe DSL warns of `%` on signed numbers.
    after = cutlass.Uint32(me + 1) % cutlass.Uint32(shmem.n_pes())
    for lap in range(LAPS):
        # PE 0 starts each lap, and the others wait for all adds of this one.
        arrivals = THREADS * (lap + cutlass.Int32(me != 0))
        shmem.wait_until(counter, shmem.ComparisonType.CMP_GE, arrivals)
        shmem.atomic_add(counter, 1, after)
    shmem.barrier_all_block()


@cute.jit
def launch(counter: cute.Tensor) -> None:
    ring(counter).launch(grid=(1, 1, 1), block=(THREADS, 1, 1))


with symheap.init() as job:
    counter = symheap.zeros(1, "int32", space="device")
    launch(cute.runtime.from_dlpack(counter))
    assert counter.to_numpy()[0] == THREADS * LAPS
    print(f"PE {job.my_pe}: the count is right")
