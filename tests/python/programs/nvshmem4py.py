"""What programs that were written for nvshmem4py and PyTorch expect to work."""

import pickle

import numpy as np
import torch

import symheap
import symheap.core as nvshmem

WORLD = nvshmem.Teams.TEAM_WORLD
#: More jobs than a process has connections to the GPU, if each kept its streams.
JOBS = 6


def submodules_and_peer_views():
    assert nvshmem.direct.init_status() >= nvshmem.InitStatus.STATUS_IS_INITIALIZED
    src = nvshmem.interop.torch.tensor((pes,), dtype=torch.int32).fill_(me)
    dst = nvshmem.tensor((pes,), dtype=torch.int32)
    nvshmem.free_tensor(nvshmem.get_peer_tensor(src, (me + 1) % pes))
    nvshmem.collective.alltoall(WORLD, dst, src)
    nvshmem.collective.barrier(WORLD)
    assert dst.tolist() == list(range(pes))
    nvshmem.free_tensor(src)
    nvshmem.free_tensor(dst)


def streams_of_torch():
    total = torch.from_dlpack(symheap.zeros(8, space="device"))

    def layer(x):
        total.copy_(x * 2)
        symheap.reduce(WORLD, total, total, "sum", stream=torch.cuda.current_stream())
        return total + 1

    compiled = torch.compile(layer, backend="eager")
    assert compiled(torch.ones(8, device="cuda")).tolist() == [2 * pes + 1] * 8
    total.fill_(0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        total.fill_(3)
        symheap.reduce(WORLD, total, total, "sum", stream=torch.accelerator.current_stream())
        assert total.tolist() == [3 * pes] * 8


def pickled_id_of_pe_0():
    pickled = np.frombuffer(pickle.dumps(nvshmem.get_unique_id(empty=me != 0)), "uint8")
    shared = symheap.array(pickled)
    symheap.broadcast(WORLD, shared, shared, 0)
    return pickle.loads(shared.to_numpy().tobytes())


nvshmem.init(device=0)
me, pes = nvshmem.my_pe(), nvshmem.n_pes()
submodules_and_peer_views()
streams_of_torch()

# As in a test suite, whose tensors outlive each job.
tensors = []
for number in range(JOBS):
    uid = pickled_id_of_pe_0()
    nvshmem.finalize()
    if number % 2:
        nvshmem.init(device=0)
    else:
        nvshmem.init(device=0, uid=uid, rank=me, nranks=pes, initializer_method="uid")
    tensors.append(nvshmem.tensor((4,)).fill_(number))
    nvshmem.reduce(WORLD, tensors[-1], tensors[-1], "sum")
    nvshmem.free_tensor(tensors[-1])
nvshmem.finalize()
assert [tensor.tolist() for tensor in tensors] == [[number * pes] * 4 for number in range(JOBS)]
print(f"PE {me} is done")
