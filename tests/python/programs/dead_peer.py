"""PE 1 fails in the third step. PE 0 saves each step's all-reduce in the argument's folder."""

import sys
import time
from pathlib import Path

import torch

import symheap

job = symheap.init(device=0)
gradients = torch.from_dlpack(symheap.zeros(1 << 20, space="device"))
for step in range(3):
    gradients.fill_(1)
    torch.cuda.synchronize()
    if (job.my_pe, step) == (1, 2):
        # By then PE 0's kernel is waiting.
        time.sleep(0.5)
        raise RuntimeError("bad batch")
    stream = torch.cuda.current_stream()
    symheap.reduce(symheap.Teams.TEAM_WORLD, gradients, gradients, "sum", stream=stream)
    torch.cuda.synchronize()
    values = gradients.cpu()
    if job.my_pe == 0:
        Path(sys.argv[1], str(step)).write_text(f"{values.min().item()} {values.max().item()}")
