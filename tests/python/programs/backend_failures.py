"""A job of two ranks that goes wrong. The arguments are how, and the tensors' device."""

import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

import symheap.torch  # noqa: F401

CASE, DEVICE = sys.argv[1:]
dist.init_process_group("symheap")
group, me = dist.new_group(timeout=timedelta(seconds=2)), dist.get_rank()
tensor = torch.ones(4, device=DEVICE)
dist.all_reduce(tensor, group=group)
if CASE == "sizes":
    dist.all_reduce(tensor[me:], group=group)  # sizes
elif me == 1:
    time.sleep(60)
elif CASE == "late":
    dist.all_reduce(tensor, group=group, async_op=True).wait()  # late
else:
    dist.recv(tensor, 1, group=group)  # unsent
print("the result is", tensor.tolist())
