from typing import Any

import numpy as np
from numba import cuda

import symheap
import symheap.numba as shmem


@cuda.jit
def scale_and_sum(weights: Any, total: Any) -> None:
    shmem.broadcast_block(shmem.Teams.TEAM_WORLD, weights, weights, root=0)
    total[cuda.threadIdx.x] = weights[cuda.threadIdx.x] * (shmem.my_pe() + 1)
    shmem.reduce_block(shmem.Teams.TEAM_WORLD, total, total, "sum")


with symheap.init() as job:
    weights = symheap.array(np.arange(256) * (job.my_pe == 0), "float32", space="device")
    total = symheap.zeros(256, "float32", space="device")
    scale_and_sum[1, 256](weights, total)
    assert (total.to_numpy() == np.arange(256) * sum(range(job.n_pes + 1))).all()
    print(f"PE {job.my_pe}: the sum is right")
