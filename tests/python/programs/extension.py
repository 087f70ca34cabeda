"""Loads the libraries that the arguments name, of which the last is extension.cpp."""

import ctypes
import importlib
import sys

for name in sys.argv[1:-1]:
    importlib.import_module(name) if "/" not in name else ctypes.CDLL(name, ctypes.RTLD_GLOBAL)
extension = ctypes.CDLL(sys.argv[-1])

import symheap  # noqa: E402 - the extension may load the library first

with symheap.init() as context:
    word = symheap.zeros(1, "int64", space="device")
    assert extension.count_in_own_job() == context.n_pes
    assert extension.pass_on(ctypes.c_void_p(word.address)) == context.my_pe
    print(f"PE {context.my_pe} got {word.to_numpy()[0]}")
