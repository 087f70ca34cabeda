"""Starts in the way that the argument names, and sums the PEs' numbers."""

import sys

import numpy as np

import symheap

match sys.argv[1:]:
    case ["launcher"]:
        context = symheap.init()
    case ["id", name, pe, pes]:
        context = symheap.init(unique_id=bytes.fromhex(name), pe=int(pe), n_pes=int(pes))
    case ["uid", name, pe, pes]:
        import symheap.core as nvshmem

        uid = nvshmem.get_unique_id(empty=True)
        uid._data[:] = [*bytes.fromhex(name)]
        nvshmem.init(uid=uid, rank=int(pe), nranks=int(pes), initializer_method="uid")
        context = symheap.Context()
    case ["tcp", server]:
        # The secret comes from the environment.
        tcp = symheap.Tcp(nodes=1, pes_per_node=3, server=server)
        context = symheap.init(tcp=tcp)
    case ["mpi4py"]:
        from mpi4py import MPI

        context = symheap.init(comm=MPI.COMM_WORLD.Split(MPI.COMM_WORLD.rank % 2))
    case ["torch"]:
        import torch.distributed as dist

        dist.init_process_group("gloo")
        group, _ = dist.new_subgroups_by_enumeration([[0, 2, 4], [1, 3]])
        context = symheap.init(group=group)

with context:
    total = symheap.array([context.my_pe])
    symheap.reduce(symheap.Teams.TEAM_WORLD, total, total, "sum")
sys.stdout.write(f"PE {context.my_pe} of {context.n_pes} has {np.asarray(total)[0]}\n")
