"""A program as it would be written for nvshmem4py. The argument names the library of its arrays."""

import sys

import numpy as np
import pytest

import symheap
import symheap.core as nvshmem
from symheap import bindings

WORLD, LIBRARY = nvshmem.Teams.TEAM_WORLD, sys.argv[1]
make, peer_of, free = {
    "cuda.core": (lambda n, _: nvshmem.buffer(4 * n), nvshmem.get_peer_buffer, nvshmem.free),
    "cupy": (nvshmem.array, nvshmem.get_peer_array, nvshmem.free_array),
    "torch": (nvshmem.tensor, nvshmem.get_peer_tensor, nvshmem.free_tensor),
}[LIBRARY]
device, stream = None, 0
if symheap.device_count():
    from cuda.core import Device

    device = Device(0)
    device.set_current()
    stream = device.create_stream()


def ours(array):
    return symheap.asarray(array).view("int32")


def holds(array, expected):
    nvshmem.barrier_all(stream=stream)
    assert ours(array).to_numpy().tolist() == list(expected)
    nvshmem.sync_all()


nvshmem.init(device=device)
module = nvshmem.NvshmemKernelObject.from_handle(0)
nvshmem.module_init(module)
me, pes = nvshmem.my_pe(), nvshmem.n_pes()
after, before = (me + 1) % pes, (me - 1) % pes
src, dst, signal = make(pes, "int32"), make(pes, "int32"), nvshmem.buffer(8)
assert nvshmem.init_status() >= nvshmem.InitStatus.STATUS_IS_INITIALIZED
assert (nvshmem.get_name(), nvshmem.get_version().openshmem_spec_version) == ("symheap", "1.6")
assert nvshmem.query_thread() == nvshmem.ThreadSupport.THREAD_MULTIPLE
ours(src).copy_from(np.arange(pes) + 10 * me)
ours(signal).copy_from(0)
nvshmem.barrier(WORLD, stream=stream)

nvshmem.put_signal(dst, src, signal, 5, nvshmem.SignalOp.SIGNAL_SET, remote_pe=after, stream=stream)
nvshmem.signal_wait(signal, 4, nvshmem.ComparisonType.CMP_GT, stream=stream)
holds(dst, np.arange(pes) + 10 * before)
assert nvshmem.signal_fetch(signal) == 5
nvshmem.get(dst, src, remote_pe=after, stream=stream)
holds(dst, np.arange(pes) + 10 * after)
if device:
    holds(ours(src).peer(after), np.arange(pes) + 10 * after)
    assert symheap._foreign.describe(peer_of(src, after))[0] == ours(src).peer(after).address

if LIBRARY == "cuda.core":
    nvshmem.collective_on_buffer("reduce", WORLD, dst, src, dtype="int32", op="max", stream=stream)
else:
    nvshmem.reduce(WORLD, dst, src, "max", stream=stream)
    assert nvshmem.tensor_get_buffer(dst)[1] == 4 * pes
    by_columns = make((2, 3), "int32", morder="F")
    assert tuple(by_columns.shape) == (2, 3) == tuple(peer_of(by_columns, after).shape)
    nvshmem.broadcast(WORLD, by_columns, by_columns, stream=stream)
holds(dst, np.arange(pes) + 10 * (pes - 1))
nvshmem.alltoall(WORLD, dst, src, stream=stream)
holds(dst, 10 * np.arange(pes) + me)
assert nvshmem.atomic_fetch_add(dst, 100, remote_pe=after, offset=1, dtype="int32") == 10 + after
nvshmem.barrier_all()
holds(dst, 10 * np.arange(pes) + me + 100 * (np.arange(pes) == 1))
nvshmem.atomic_set(dst, 12, after, dtype="int")
nvshmem.quiet()
assert nvshmem.atomic_fetch_xor(dst, value=6, remote_pe=after, dtype="int") == 12
assert nvshmem.atomic_compare_swap(dst, 10, 3, after, dtype="int") == 10
assert nvshmem.atomic_fetch(dst, after, dtype="int") == 3

team = nvshmem.team_split_strided(WORLD, 0, 1, pes, nvshmem.TeamConfig(num_contexts=2), 1, "ALL")
assert nvshmem.team_get_config(team).num_contexts == 2
assert nvshmem.Teams.ALL == nvshmem.Teams["ALL"] == team and nvshmem.team_my_pe(team) == me
assert nvshmem.Teams.TEAMS_MIN == 7 <= team < nvshmem.Teams.TEAM_INDEX_MAX == 2**31 - 1
nvshmem.team_destroy("ALL")
assert "ALL" not in nvshmem.Teams and WORLD in nvshmem.Teams
symheap.broadcast(WORLD, made := symheap.array([int(nvshmem.get_team_unique_id())]), made, 0)
config = nvshmem.TeamConfig(uniqueid=int(made.to_numpy()[0]))
for team in nvshmem.team_init(config, 2, pes, after), symheap.team_create(np.roll(range(pes), 1)):
    assert (nvshmem.team_my_pe(team), nvshmem.team_translate_pe(team, 0, WORLD)) == (after, pes - 1)
del made
assert (bindings.my_pe(), bindings.team_n_pes(team)) == (me, pes)
bindings.free(0)
bindings.int32_p(word := bindings.malloc(4), me, after)
bindings.barrier_all()
assert bindings.int32_g(word, me) == before
with pytest.raises(nvshmem.NvshmemInvalid, match="out of range"):
    nvshmem.put(dst, src, stream=stream)
assert nvshmem.direct.init_status is nvshmem.init_status
assert nvshmem.collective.barrier is nvshmem.barrier and nvshmem.rma.put is nvshmem.put
assert nvshmem.interop.torch.tensor is nvshmem.tensor
free(peer_of(src, after))
assert ours(src).address in nvshmem._memory.KEPT
free(src)
assert ours(src).address not in nvshmem._memory.KEPT
nvshmem.module_finalize(module)
nvshmem.finalize()
assert not symheap.is_initialized()
# The last job's arrays are still alive.
nvshmem.init(device, nvshmem.get_unique_id(), 0, 1, initializer_method="uid")
again = make(1, "int32")
ours(again).copy_from(7)
holds(again, [7])
nvshmem.finalize()
print(f"PE {me} is done")
