"""The operators in `torch.ops.symheap`.

None of them declares that it writes an argument, because the compiler would then pass a copy, which
is not symmetric. They have an ordered effect instead, so they are neither dropped nor reordered.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType

from .. import _native
from .._constants import ComparisonType, SignalOp
from . import _collectives as calls
from ._engines import Engine, OnStream, Staged
from ._host import run_steps


def _operator(result: Callable[..., Tensor | None]) -> Callable[[Any], None]:
    """Registers a function. `result` makes its uninitialised result from the same arguments."""

    def register(function: Any) -> None:
        def trace(*args: Any, **kwargs: Any) -> Tensor | None:
            _keep_order(getattr(torch.ops.symheap, function.__name__).default)
            return result(*args, **kwargs)

        name = f"symheap::{function.__name__}"
        operator = torch.library.custom_op(name, function, mutates_args=())
        operator.register_fake(trace)
        operator.register_effect(EffectType.ORDERED)

    return register


def _keep_order(operator: Any) -> None:
    """Makes Inductor schedule `operator` after the previous one with an ordered effect.

    PyTorch 2.11 files that dependency under a name that its scheduler does not look up.
    """
    lowering = sys.modules.get("torch._inductor.lowering")
    if not lowering or operator in lowering.lowerings:
        return

    def lower(*args: Any, **kwargs: Any) -> Any:
        graph = lowering.V.graph
        first, previous = len(graph.operations), graph.effectful_ops.get(EffectType.ORDERED)
        result = lowering.fallback_handler(operator)(*args, **kwargs)
        for operation in graph.operations[first:] if previous else ():
            graph.additional_star_deps[operation.get_operation_name()].add(previous.get_name())
        return result

    lowering.lowerings[operator] = lower


def _stream(tensor: Tensor) -> int | None:
    """The current stream for a CUDA tensor. Calls on CPU tensors run at once."""
    return torch._C._cuda_getCurrentRawStream(tensor.device.index) if tensor.is_cuda else None


def _run(name: str, team: int, output: Tensor, steps: Callable[[Engine], None]) -> Tensor:
    stream = _stream(output)
    run_steps(Staged(team) if stream is None else OnStream(team, stream), name, steps)
    return output


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _like(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return tensor.new_empty(tensor.shape)


def _gathered(tensor: Tensor, team: int = 0) -> Tensor:
    rows, *rest = tensor.shape or [1]
    return tensor.new_empty(rows * _native.team_n_pes(team), *rest)


def _scattered(tensor: Tensor, op: str = "sum", team: int = 0) -> Tensor:
    return tensor.new_empty(tensor.shape[0] // _native.team_n_pes(team), *tensor.shape[1:])


@_operator(_like)
def all_reduce(tensor: Tensor, op: str = "sum", team: int = 0) -> Tensor:
    """The reduction of the members' tensors."""
    to, source = _like(tensor), calls.readable(tensor)
    return _run("all_reduce", team, to, lambda it: calls.fold(it, "reduce", to, source, op))


@_operator(_gathered)
def all_gather(tensor: Tensor, team: int = 0) -> Tensor:
    """The members' tensors, concatenated along their first dimension."""
    to = _gathered(tensor, team)
    return _run("all_gather", team, to, lambda it: calls.all_gather_tensor(it, to, tensor))


@_operator(_scattered)
def reduce_scatter(tensor: Tensor, op: str = "sum", team: int = 0) -> Tensor:
    """This member's rows of the reduction of the members' tensors."""
    to, call = _scattered(tensor, op, team), calls.reduce_scatter_tensor
    return _run("reduce_scatter", team, to, lambda it: call(it, to, tensor, op))


@_operator(_like)
def all_to_all(tensor: Tensor, team: int = 0) -> Tensor:
    """This member's rows of each member's tensor."""
    to = _like(tensor)
    return _run("all_to_all", team, to, lambda it: calls.all_to_all_single(it, to, tensor, (), ()))


@_operator(_like)
def broadcast(tensor: Tensor, root: int = 0, team: int = 0) -> Tensor:
    """A copy of the tensor of member `root`."""
    to, source = _like(tensor), calls.readable(tensor)
    return _run("broadcast", team, to, lambda it: it.run("broadcast", to, source, root))


@_operator(_nothing)
def barrier(tensor: Tensor, team: int = 0) -> None:
    """Completes this PE's puts, and waits for the members. `tensor` only selects the device."""
    _native.barrier(team, stream=_stream(tensor))


@_operator(_nothing)
def put(dst: Tensor, src: Tensor, pe: int) -> None:
    """Copies `src` to the symmetric `dst` on PE `pe`."""
    _native.put(dst, calls.readable(src), pe, stream=_stream(dst))


@_operator(_like)
def get(src: Tensor, pe: int) -> Tensor:
    """A copy of the symmetric `src` of PE `pe`."""
    _native.get(result := _like(src), src, pe, stream=_stream(src))
    return result


def _update(add: bool) -> SignalOp:
    return SignalOp.SIGNAL_ADD if add else SignalOp.SIGNAL_SET


@_operator(_nothing)
def put_signal(
    dst: Tensor, src: Tensor, signal: Tensor, value: int, pe: int, add: bool = False
) -> None:
    """Does a `put`, and then sets `signal` on the same PE to `value`, or adds that."""
    source = calls.readable(src)
    _native.put_signal(dst, source, signal, value, _update(add), pe, stream=_stream(dst))


@_operator(_nothing)
def signal(signal: Tensor, value: int, pe: int, add: bool = False) -> None:
    """Sets the symmetric `signal` on PE `pe` to `value`, or adds that."""
    _native.signal_op(signal, value, _update(add), pe, stream=_stream(signal))


@_operator(_like)
def wait(data: Tensor, signal: Tensor, value: int) -> Tensor:
    """Waits until this PE's `signal` is at least `value`, and returns a copy of `data` then."""
    _native.signal_wait_until(signal, ComparisonType.CMP_GE, value, stream=_stream(signal))
    return data.clone(memory_format=torch.contiguous_format)
