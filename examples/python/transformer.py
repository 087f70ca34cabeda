"""A small transformer on four ranks: `symheap run -n 4 python transformer.py`, or `torchrun`.

It is trained under DDP, under FSDP2, and under FSDP2 with tensor parallelism on a 2 x 2 mesh. Only
the import of `symheap.torch` and the backend's name differ from a program for NCCL. Rank 0 also
trains it alone, and compares the losses.
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

import symheap.torch  # noqa: F401

WORDS, WIDTH, HEAD, LENGTH, BATCH, STEPS = 32, 64, 16, 16, 16, 12
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Layer(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        normed = functional.rms_norm(x, [WIDTH])
        projections = self.query(normed), self.key(normed), self.value(normed)
        q, k, v = (each.unflatten(2, (-1, HEAD)).transpose(1, 2) for each in projections)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(functional.rms_norm(x, [WIDTH]))))


def new_model() -> nn.Sequential:
    torch.manual_seed(0)
    layers = nn.Embedding(WORDS, WIDTH), Layer(), Layer(), nn.Linear(WIDTH, WORDS)
    return nn.Sequential(*layers).to(DEVICE)


def sharded(shards: int, columns: int) -> nn.Sequential:
    """The model under FSDP2, with each layer's matrices split among `columns` ranks."""
    mesh = init_device_mesh(DEVICE, (shards, columns), mesh_dim_names=("data", "tensor"))
    model = new_model()
    for layer in model[1:3]:
        if columns > 1:
            plan = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
            plan |= {name: RowwiseParallel() for name in ("out", "down")}
            parallelize_module(layer, mesh["tensor"], plan)
        fully_shard(layer, mesh=mesh["data"])
    return fully_shard(model, mesh=mesh["data"])


def train(model: nn.Module, part: int, parts: int) -> Tensor:
    """Learns to count, from one part of each batch. Returns that part's losses."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, foreach=False)
    data, losses = torch.Generator().manual_seed(1), []
    for _ in range(STEPS):
        starts = torch.randint(WORDS, (BATCH, 1), generator=data)[part::parts]
        text = ((starts + torch.arange(LENGTH + 1)) % WORDS).to(DEVICE)
        loss = functional.cross_entropy(model(text[:, :-1]).transpose(1, 2), text[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


torch.set_num_threads(1)
if DEVICE == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
dist.init_process_group("symheap")
rank = dist.get_rank()
results = {
    "DDP": train(nn.parallel.DistributedDataParallel(new_model()), rank, 4),
    "FSDP2": train(sharded(4, 1), rank, 4),
    "the 2 x 2 mesh": train(sharded(2, 2), rank // 2, 2),
}
for losses in results.values():
    dist.all_reduce(losses, dist.ReduceOp.AVG)
if rank == 0:
    alone = train(new_model(), 0, 1)
    for name, losses in results.items():
        torch.testing.assert_close(losses, alone, rtol=1e-3, atol=0)
        print(f"{name}: the loss fell from {losses[0]:.4f} to {losses[-1]:.4f}, and matches")
dist.destroy_process_group()
