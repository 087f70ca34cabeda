"""Each refused call names its argument, and leaves the job as it was."""

import os

import numpy as np
import pytest

import symheap as s

WORLD = s.Teams.TEAM_WORLD


def refuses(kind, words, call, *args, **kwargs):
    with pytest.raises(kind, match=words):
        call(*args, **kwargs)


refuses(s.InvalidError, "call `symheap.init` first", s.barrier_all)
refuses(ValueError, "go together", s.init, pe=0)
refuses(ValueError, "`unique_id` is not", s.init, unique_id=b"short", pe=0, n_pes=1)
refuses(ValueError, "give one of", s.init, tcp=s.Tcp(), comm=0)
refuses(ValueError, "negative number", s.init, tcp=s.Tcp(node_id=-1))
refuses(ValueError, "node 2 is out of range", s.init, tcp=s.Tcp(nodes=2, node_id=2))
refuses(ValueError, "SYMHEAP_SERVER", s.init, tcp=s.Tcp(nodes=2, node_id=1, secret="s"))
refuses(ValueError, "SYMHEAP_SECRET", s.init, tcp=s.Tcp(nodes=2, node_id=1, server="127.0.0.1:1"))
asked = []
with s.init(device=lambda: asked.append(s.team_my_pe(s.Teams.TEAM_NODE))) as context:
    me, pes = context.my_pe, context.n_pes
    assert asked == [me]
    a, b, ints, small = s.zeros(8), s.zeros(8), s.zeros(8, "int64"), s.zeros(8, "int8")
    plain, view = np.zeros(8, "float32"), np.asarray(a)
    frozen = np.broadcast_to(plain, 8)

    refuses(ValueError, f"^PE {me}: put: `dst` is not symmetric", s.put, plain, a, 0)
    refuses(ValueError, "`src` is not symmetric", s.get, a, plain, 0)
    refuses(ValueError, "`src` is not symmetric", s.reduce, WORLD, a, plain, "sum")
    refuses(ValueError, "`dst` is not symmetric", s.put, a.peer(1 - me), b, 0)
    refuses(
        ValueError, "`signal_var` is not symmetric", s.signal_op, np.zeros(1, "uint64"), 1, 9, 0
    )
    refuses(ValueError, "`array` is not symmetric", s.get_peer_array, plain, 0)

    refuses(ValueError, "`src` is not contiguous", s.put, a, plain[::2], 0)
    refuses(ValueError, "`dst` is not contiguous", s.broadcast, WORLD, view.reshape(2, 4).T, b)
    refuses(ValueError, "`dst` is read-only", s.get, frozen, a, 0)

    refuses(TypeError, "`src` has the type int64, and needs float32", s.put, a, ints, 0)
    refuses(TypeError, "`src` has the type a record", s.put, a, plain.astype(">f4"), 0)
    refuses(TypeError, "`src` is not an array", s.put, a, [1.0], 0)
    refuses(TypeError, "`src` is not an array of plain data", s.put, ints, np.array([None]), 0)
    refuses(TypeError, "`dst` has the type float32", s.atomic_xor, a, 1, 0)
    refuses(TypeError, "`dst` has the type int8", s.atomic_add, small, 1, 0)
    refuses(TypeError, "`dst` has the type float32.* integer", s.reduce, WORLD, a, b, "xor")
    refuses(TypeError, "`ivar` has the type float32", s.wait_until, a, 0, 0)
    refuses(TypeError, "`signal_var` has the type float32", s.put_signal, a, b, a, 1, 9, 0)
    refuses(TypeError, "`dtype` cannot be object", s.zeros, 1, object)
    refuses(TypeError, "not a CUDA stream", s.barrier_all, stream="mine")

    refuses(ValueError, "`src` is too short: it has 8 .* 16", s.reducescatter, WORLD, a, b, "sum")
    refuses(ValueError, "`dst` is too short", s.fcollect, WORLD, a, b)
    refuses(ValueError, "`dst` is too short", s.alltoall, WORLD, a[:7], b)
    refuses(ValueError, "`dst` is too short", s.alltoalls, WORLD, a, b, 3, 1, 2)
    refuses(ValueError, "destination has 32", s.collect, WORLD, a, b)
    refuses(ValueError, "`src` is too short", s.iput, a, b, 1, 4, 3, 0)
    refuses(ValueError, "`dst` is too short", s.atomic_inc, ints[8:], 0)
    refuses(ValueError, "`status` is too short", s.test_all, ints, 0, 0, [0])

    refuses(ValueError, "a `stream` or a `ctx`, not both", s.put, a, b, 0, stream=0, ctx=1)
    refuses(ValueError, "on a stream, `block` is 1", s.iput, a, b, 2, 2, 2, 0, block=2, stream=0)
    refuses(ValueError, "`op` is .mean.", s.reduce, WORLD, a, b, "mean")
    refuses(ValueError, "PE 2 is out of range", s.put, a, b, pes)
    refuses(ValueError, "PE 2 is out of range", s.pe_quiet, [0, pes])
    refuses(ValueError, "is not a context", s.session(12345).__enter__)
    refuses(ValueError, "not the start of a block", s.realloc, a[1:], 9)
    refuses(ValueError, "PE 0 asks for 9 .* PE 1 asks for 10", s.realloc, a, 9 + me)
    refuses(TypeError, "`fetch` has the type int64", s.atomic_fetch_add_nbi, ints, a, 1, 0)
    refuses(ValueError, "`fetch` is too short", s.atomic_swap_nbi, plain[:0], a, 1, 0)
    refuses(ValueError, "PE -1 is out of range", s.g, a, -1)
    refuses(ValueError, "root 2 is out of range", s.broadcast, WORLD, a, b, pes)
    refuses(ValueError, "is not a team", s.barrier, 12345)
    refuses(ValueError, "overlap", s.alltoall, WORLD, *[s.zeros(4000)] * 2)
    refuses(ValueError, "PE 0 asks for 1 .* PE 1 asks for 2", s.zeros, 1 + me)
    refuses(ValueError, "`space` is", s.zeros, 1, space="gpu")
    refuses(ValueError, "`shape`", s.zeros, (2, -1))
    refuses(ValueError, "cannot have the shape", a.reshape, 3, -1)
    refuses(IndexError, "out of range", a.__getitem__, 8)
    refuses(s.OutOfMemoryError, "cannot grow", s.empty, 1 << 50)
    refuses(s.Error, ".", s.team_split_strided, WORLD, 0, 1, pes + 1)
    refuses(s.UnavailableError, "no GPU", s.zeros, 1, space="device")

    if (child := os.fork()) == 0:
        refuses(s.InvalidError, "forked child", s.barrier_all)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

    assert not view.any()
    view[:] = 1
    s.reduce(WORLD, b, a, "sum")

refuses(s.InvalidError, "no job", s.put, a, b, 0)
assert (np.asarray(b) == pes).all() and (b.to_numpy() == pes).all()
refuses(s.InvalidError, "arrays of the last job are alive", s.init)
del a, b, ints, small, view
with s.init():
    assert s.g(s.array([me]), 1) == 1
print(f"PE {me} is done")
