"""A pipeline stage posts its receive, and only then runs, and so loads, its first matmul."""

import torch

import symheap

with symheap.init(device=0) as job:
    inbox = torch.from_dlpack(symheap.zeros((256, 256), space="device"))
    arrived = symheap.zeros(1, "uint64", space="device")
    x, receives, computes = torch.ones_like(inbox), torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    symheap.barrier_all()

    symheap.signal_wait_until(arrived, symheap.ComparisonType.CMP_EQ, 1, stream=receives)
    with torch.cuda.stream(computes):
        y = torch.nn.functional.gelu(x @ x)
    peer = 1 - job.my_pe
    symheap.put_signal(inbox, y, arrived, 1, symheap.SignalOp.SIGNAL_SET, peer, stream=computes)
    symheap.synchronize()
    print(f"PE {job.my_pe} got {inbox.min().item()}")
