"""The shortest rows of cpu_bench.c, from Python, for each kind of array.

symheap run -n 2 python bench/python_host.py
"""

import importlib.util
import statistics
import timeit
from typing import Any

import numpy as np

import symheap

CALLS = {
    "put_quiet": "put(dst, src, peer); quiet()",
    "get": "g(src, peer)",
    "fetch_add": "atomic_fetch_add(dst, 1, peer)",
    "barrier": "barrier_all()",
    "sum_8B": "reduce(0, dst, src, 'sum')",
}
ITERS, SAMPLES = 100_000, 5

with symheap.init() as job:
    dst, src = symheap.zeros(1, "int64"), symheap.array([job.my_pe])
    kinds: dict[str, Any] = {"": lambda array: array, "_numpy": np.asarray}
    if importlib.util.find_spec("torch"):
        import torch

        kinds["_torch"] = torch.from_dlpack
    for suffix, view in kinds.items():
        names = vars(symheap) | {"dst": view(dst), "src": view(src), "peer": 1 - job.my_pe}
        for name, call in CALLS.items():
            symheap.barrier_all()
            if job.my_pe == 0 or name in ("barrier", "sum_8B"):
                samples = timeit.repeat(call, number=ITERS, repeat=SAMPLES, globals=names)
            if job.my_pe == 0:
                print(f"{name}{suffix}\t{statistics.median(samples) / ITERS * 1e9:.0f}\tns")
        assert dst.to_numpy()[0] == 1
