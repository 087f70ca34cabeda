"""The collectives of `torch.distributed`, on tensors of any layout and on lists of them."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from ._engines import Engine

_OPERATORS = {
    ReduceOp.SUM: "sum",
    ReduceOp.AVG: "avg",
    ReduceOp.PRODUCT: "prod",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
    ReduceOp.BAND: "and",
    ReduceOp.BOR: "or",
    ReduceOp.BXOR: "xor",
}
_FLOATS = {torch.float32, torch.bfloat16, torch.float16, torch.float64}

#: The name of one of symheap's operators, or the factor of a `PREMUL_SUM`.
Operator: TypeAlias = str | float | Tensor


def operator_of(op: Any) -> Operator:
    """Converts a `ReduceOp`."""
    return _OPERATORS.get(getattr(op, "op", op)) or op.__getstate__()[1]


def readable(tensor: Tensor) -> Tensor:
    """The tensor itself if its memory holds its elements in row-major order, or else a copy."""
    if tensor.layout is not torch.strided:
        raise TypeError(f"only all_reduce takes a tensor with the layout {tensor.layout}")
    if tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg():
        return tensor
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def bytes_of(tensor: Tensor) -> Tensor:
    """The memory of a contiguous tensor."""
    return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)


def store(tensor: Tensor, result: Tensor) -> None:
    """Copies `result` to `tensor`, unless they are the same."""
    if result is not tensor:
        tensor.data.copy_(result.view(tensor.shape))


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def _room_for(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0].new_empty(sum(_sizes(tensors)))


def _sizes(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def _store_all(tensors: Sequence[Tensor], joined: Tensor) -> None:
    for tensor, part in zip(tensors, joined.split(_sizes(tensors)), strict=True):
        store(tensor, part)


def _check_whole(engine: Engine, whole: Tensor, part: Tensor) -> None:
    if whole.dtype != part.dtype:
        raise TypeError(f"the tensors have the types {whole.dtype} and {part.dtype}")
    if whole.numel() != engine.size * part.numel():
        each = f"{part.numel()} for each of {engine.size} ranks"
        raise ValueError(f"a tensor has {whole.numel()} elements, and needs {each}")


def _check_list(engine: Engine, tensors: Sequence[Tensor], own: Tensor | None) -> None:
    """Checks a list with a tensor for each rank, of which this rank's is like `own`."""
    if len(tensors) != engine.size:
        raise ValueError(f"a list has {len(tensors)} tensors for {engine.size} ranks")
    dtype = (tensors[0] if own is None else own).dtype
    if other := next((each.dtype for each in tensors if each.dtype != dtype), None):
        raise TypeError(f"the tensors have the types {dtype} and {other}")
    if own is not None and tensors[engine.rank].numel() != own.numel():
        listed = tensors[engine.rank].numel()
        raise ValueError(f"this rank's tensor has {own.numel()} elements, and {listed} in the list")


def fold(
    engine: Engine, name: str, dst: Tensor | None, src: Tensor, op: Operator, *root: int
) -> None:
    """Reduces contiguous tensors, also of a type or with an operator that symheap lacks."""
    if not isinstance(op, str):
        src, op = src.detach() * op, "sum"
    if src.dtype in _FLOATS:
        engine.run(name, dst, src, op, *root)
    elif src.is_complex():
        if op not in ("sum", "avg"):
            raise TypeError(f"complex numbers have no reduction {op!r}")
        real = None if dst is None else torch.view_as_real(dst)
        fold(engine, name, real, torch.view_as_real(src), op, *root)
    elif src.is_floating_point():
        wide = None if dst is None else torch.empty_like(dst, dtype=torch.float32)
        engine.run(name, wide, src.detach().float(), op, *root)
        if dst is not None and wide is not None:
            store(dst, wide)
    elif op == "avg" and src.dtype != torch.bool:
        engine.run(name, dst, src, "sum", *root)
        if dst is not None:
            dst.div_(engine.size, rounding_mode="trunc")
    else:
        engine.run(name, dst, src, op, *root)


def all_reduce(engine: Engine, tensor: Tensor, op: Operator) -> None:
    if tensor.is_sparse:
        return _sum_sparse(engine, tensor, op)
    data = readable(tensor)
    fold(engine, "reduce", data, data, op)
    store(tensor, data)


def _sum_sparse(engine: Engine, tensor: Tensor, op: Operator) -> None:
    if op != "sum":
        raise TypeError("a sparse tensor can only be summed")
    own = tensor.detach().coalesce()
    count = torch.tensor([own._nnz()], device=tensor.device)
    engine.run("fcollect", counts := count.new_empty(engine.size), count)
    gathered = []
    for part in own.indices().T, own.values():
        gathered.append(part.new_empty(int(counts.sum()), *part.shape[1:]))
        all_gather(engine, gathered[-1].split(counts.tolist()), part)
    with torch.no_grad(), torch.sparse.check_sparse_tensor_invariants(False):
        tensor.copy_(torch.sparse_coo_tensor(gathered[0].T, gathered[1], own.shape).coalesce())


def reduce(engine: Engine, tensor: Tensor, op: Operator, root: int) -> None:
    data, is_root = readable(tensor), engine.rank == root
    fold(engine, "reduce_to", data if is_root else None, data, op, root)
    store(tensor, data if is_root else tensor)


def broadcast(engine: Engine, tensor: Tensor, root: int) -> None:
    data = readable(tensor)
    if engine.rank == root:
        return engine.run("broadcast", None, data, root)
    engine.run("broadcast", data, None, root)
    store(tensor, data)


def all_gather_tensor(engine: Engine, output: Tensor, tensor: Tensor) -> None:
    _check_whole(engine, output, tensor)
    engine.run("fcollect", result := readable(output), readable(tensor))
    store(output, result)


def all_gather(engine: Engine, outputs: Sequence[Tensor], tensor: Tensor) -> None:
    _check_list(engine, outputs, tensor)
    if len({*_sizes(outputs)}) == 1:
        all_gather_tensor(engine, joined := _room_for(outputs), tensor)
        return _store_all(outputs, joined)
    store(outputs[engine.rank], readable(tensor))
    for root, output in enumerate(outputs):
        broadcast(engine, output, root)


def reduce_scatter_tensor(engine: Engine, output: Tensor, tensor: Tensor, op: Operator) -> None:
    _check_whole(engine, tensor, output)
    fold(engine, "reducescatter", result := readable(output), readable(tensor), op)
    store(output, result)


def reduce_scatter(engine: Engine, output: Tensor, tensors: Sequence[Tensor], op: Operator) -> None:
    _check_list(engine, tensors, output)
    if len({*_sizes(tensors)}) == 1:
        return reduce_scatter_tensor(engine, output, _joined(tensors), op)
    result = readable(output)
    for root, tensor in enumerate(tensors):
        own = result if root == engine.rank else None
        fold(engine, "reduce_to", own, readable(tensor), op, root)
    store(output, result)


def gather(engine: Engine, outputs: Sequence[Tensor], tensor: Tensor, root: int) -> None:
    if engine.rank != root:
        return engine.run("gather", None, readable(tensor), root)
    _check_parts(engine, outputs, tensor)
    engine.run("gather", joined := _room_for(outputs), readable(tensor), root)
    _store_all(outputs, joined)


def scatter(engine: Engine, output: Tensor, tensors: Sequence[Tensor], root: int) -> None:
    if engine.rank == root:
        _check_parts(engine, tensors, output)
    joined = _joined(tensors) if engine.rank == root else None
    engine.run("scatter", result := readable(output), joined, root)
    store(output, result)


def _check_parts(engine: Engine, tensors: Sequence[Tensor], own: Tensor) -> None:
    _check_list(engine, tensors, own)
    if len({*_sizes(tensors)}) > 1:
        raise ValueError(f"the tensors of a list have the sizes {_sizes(tensors)}, and need one")


def _counts(engine: Engine, tensor: Tensor, rows: Sequence[int]) -> list[int]:
    """The elements for each rank, given the `rows` for each or none if the parts are equal."""
    length = len(tensor) if tensor.dim() else 1
    rows = rows or [length // engine.size] * engine.size
    if len(rows) != engine.size or sum(rows) != length or min(rows) < 0:
        raise ValueError(f"{length} rows cannot be split into {[*rows]} for {engine.size} ranks")
    return [count * tensor.shape[1:].numel() for count in rows]


def all_to_all_single(
    engine: Engine, output: Tensor, tensor: Tensor, recv: Sequence[int], send: Sequence[int]
) -> None:
    if output.dtype != tensor.dtype:
        raise TypeError(f"the tensors have the types {output.dtype} and {tensor.dtype}")
    counts, result = (
        (_counts(engine, output, recv), _counts(engine, tensor, send)),
        readable(output),
    )
    if recv or send:
        engine.alltoallv(result, readable(tensor), *counts)
    elif counts[0] != counts[1]:
        raise ValueError(f"the tensors have {output.numel()} and {tensor.numel()} elements")
    else:
        engine.run("alltoall", result, readable(tensor))
    store(output, result)


def all_to_all(engine: Engine, outputs: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
    _check_list(engine, tensors, None)
    _check_list(engine, outputs, tensors[engine.rank])
    joined = _room_for(outputs)
    engine.alltoallv(joined, _joined(tensors), _sizes(outputs), _sizes(tensors))
    _store_all(outputs, joined)
