"""Data-parallel training: `symheap run -n 4 python train.py`, or under `torchrun`.

Each PE has a part of every batch. The gradients are views of one symmetric array, so one
all-reduce sums them where they are. PE 0 then trains alone, and compares the losses.
"""

from collections.abc import Callable

import torch
from torch import nn

import symheap

STEPS, BATCH, FEATURES = 60, 240, 32


def new_model(device: str) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(FEATURES, 64), nn.Tanh(), nn.Linear(64, 1)).to(device)


def train(
    model: nn.Module, flat: torch.Tensor, rows: slice, combine: Callable[[], None]
) -> list[float]:
    """`flat` holds the gradients, and after them the loss. `combine` sums it over the PEs."""
    sizes = [parameter.numel() for parameter in model.parameters()]
    for parameter, gradient in zip(model.parameters(), flat[:-1].split(sizes), strict=True):
        parameter.grad = gradient.view_as(parameter)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    data, losses = torch.Generator().manual_seed(1), []
    for _ in range(STEPS):
        inputs = torch.randn(BATCH, FEATURES, generator=data)[rows].to(flat.device)
        targets = inputs[:, :4].sum(1, keepdim=True).sin() + inputs[:, 4:5]
        flat.zero_()
        loss = (model(inputs) - targets).square().sum() / BATCH
        loss.backward()
        flat[-1] = loss.detach()
        combine()
        optimizer.step()
        losses.append(flat[-1].item())
    return losses


with symheap.init() as job:
    on_gpu = symheap.device_count() > 0 and torch.cuda.is_available()
    device = f"cuda:{symheap.device()}" if on_gpu else "cpu"
    torch.set_num_threads(1)
    model = new_model(device)
    count = sum(parameter.numel() for parameter in model.parameters()) + 1
    flat = torch.from_dlpack(symheap.zeros(count, space="device" if on_gpu else "host"))

    def all_reduce() -> None:
        stream = torch.cuda.current_stream() if on_gpu else None
        symheap.reduce(symheap.Teams.TEAM_WORLD, flat, flat, "sum", stream=stream)

    together = train(model, flat, slice(job.my_pe, None, job.n_pes), all_reduce)
    if job.my_pe == 0:
        alone = train(new_model(device), torch.zeros_like(flat), slice(None), lambda: None)
        torch.testing.assert_close(together, alone, rtol=1e-4, atol=0)
        first, last = together[0], together[-1]
        print(f"the loss fell from {first:.4f} to {last:.4f}, and matches {alone[-1]:.4f}")
