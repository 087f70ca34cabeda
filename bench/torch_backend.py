"""`dist.all_reduce` and a DDP step from Python, on any backend. Each time is a median of nine.

symheap run -n 4 python bench/torch_backend.py symheap cuda    # or nccl, or gloo and cpu
"""

import functools
import os
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

import symheap.torch  # noqa: F401

BACKEND, DEVICE = sys.argv[1:]


def report(name: str, calls: int, call: Callable[[], object]) -> None:
    samples = []
    for _ in range(10):
        dist.barrier()
        began = time.perf_counter()
        for _ in range(calls):
            call()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        samples.append((time.perf_counter() - began) / calls)
    if dist.get_rank() == 0:
        print(f"{name}\t{1e6 * statistics.median(samples[1:]):.1f}\tus")


def ddp_step() -> None:
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()


torch.set_num_threads(1)
if DEVICE == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
dist.init_process_group(BACKEND)
for name, size, calls in ("4KiB", 4 << 10, 200), ("1MiB", 1 << 20, 50), ("64MiB", 64 << 20, 3):
    tensor = torch.rand(size // 4, device=DEVICE)
    report(f"all_reduce_{name}", calls, functools.partial(dist.all_reduce, tensor))
# 16 million parameters, so the gradients have 64 MiB.
layers = (layer for _ in range(16) for layer in (nn.Linear(1024, 1024), nn.ReLU()))
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).to(DEVICE))
optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.01), torch.rand(16, 1024, device=DEVICE)
report("ddp_step", 10 if DEVICE == "cuda" else 2, ddp_step)
dist.destroy_process_group()
