"""Compiles or runs the cases in one language. The arguments are what to do, and the language."""

import sys

import cases
import pytest
from languages import LANGUAGES, check, handles

import symheap

ACTION, Kernel = sys.argv[1], LANGUAGES[sys.argv[2]]

REFUSED = [
    ("`dst` has the type int8", "s.atomic_add(a, 1, 0)", {"a": "int8"}),
    ("`dst` has the type float32", "s.atomic_xor(a, 1, 0)", {"a": "float32"}),
    ("`dst` has the type float16", "s.atomic_fetch_inc(a, 0)", {"a": "float16"}),
    ("`dst` has the type float64", "s.atomic_compare_swap(a, 0, 1, 0)", {"a": "float64"}),
    ("`src` has the type int16", "s.atomic_fetch(a, 0)", {"a": "int16"}),
    ("`ivar` has the type float32", "s.wait_until(a, CMP_EQ, 0)", {"a": "float32"}),
    ("`signal_var` has the type int32", "s.signal_op(a, 1, SIGNAL_SET, 0)", {"a": "int32"}),
    ("`src` has the type int32", "s.put(a, b, 0)", {"a": "float32", "b": "int32"}),
    ("`status` has the type int64", "s.test_all(a, CMP_EQ, 0, a)", {"a": "int64"}),
    ("`op` is 'xor'", "s.reduce_block(WORLD, a, a, 'xor')", {"a": "bfloat16"}),
    ("`op` is 'mean'", "s.reducescatter(WORLD, a, a, 'mean')", {"a": "int32"}),
    ("`op` is not a constant string", "s.reduce(WORLD, a, a, 0)", {"a": "int32"}),
    ("`src` is not an array", "s.put(a, 1, 0)", {"a": "int32"}),
    ("`pe` is not a number", "s.g(a, a)", {"a": "int32"}),
    ("`ctx` is not a number", "s.fence_block(ctx=a)", {"a": "int32"}),
]


def cubin(case):
    return Kernel(case).cubin([start for start, _ in case.arrays(0, 2, 0).values()])


match ACTION:
    case "compile":
        sample, part, parts = sys.argv[3:]
        for case in cases.every(sample)[int(part) :: int(parts)]:
            code = cubin(case)
            assert code.startswith(b"\x7fELF") and case.name.encode() in code
            print("compiled", case.name)
    case "refuse":
        for words, call, arrays in REFUSED:
            with pytest.raises(RuntimeError, match=words):
                cubin(cases.one_call(call, **arrays))
        with pytest.raises(TypeError, match="symheap: quiet: too many positional arguments"):
            cubin(cases.one_call("s.quiet(1)", a="int32"))
        with pytest.raises(TypeError, match="symheap: put: missing a required argument: 'pe'"):
            cubin(cases.one_call("s.put(a, a)", a="int32"))
        print("refused", len(REFUSED))
    case "run":
        with symheap.init() as context:
            own = handles()
            for case in cases.every(str(context.n_pes)):
                check(case, Kernel(case), own)
    case "fail":
        with symheap.init() as context:
            case = cases.one_call(f"if me == 1:\n    {sys.argv[3]}\ns.barrier_all()", a="int32")
            array = symheap.zeros(4, "int32", space="device")
            Kernel(case).load([array])(array)
            symheap.synchronize()
