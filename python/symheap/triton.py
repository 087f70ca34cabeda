"""Device calls for Triton kernels. A whole program makes each call, with scalar arguments."""

import hashlib
import inspect
import re
from pathlib import Path
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ._constants import ComparisonType, SignalOp, Teams
from ._device import CALLS, intrinsics
from ._device.intrinsics import Assembly
from ._device.kernel import NUMBERS, View, Word
from ._device.table import Call

__all__ = ["ComparisonType", "SignalOp", "Teams"]

_TYPES = {name: getattr(tl, name) for name in NUMBERS}
_NAMES = {kind: name for name, kind in _TYPES.items()}
#: The length of an array whose end the call need not know.
_UNBOUNDED = 2**62
#: For each call that takes a `count`: the arrays that have so many elements. It follows the last.
_COUNTED = {
    **dict.fromkeys(("put", "get", "put_signal", "reduce", "broadcast"), ("dst", "src")),
    **dict.fromkeys(("fcollect", "alltoall"), ("src",)),
    "reducescatter": ("dst",),
}
_ARRAYS = "dst", "src", "ivars"
#: Makes earlier writes visible to loads through tensor descriptors, which take another path.
_PROXY_FENCE = Assembly("fence.proxy.async.global;", returns=False, is_pure=False)


def _digest() -> str:
    files = [Path(__file__), *Path(intrinsics.__file__).parent.glob("*.py")]
    texts = (file.read_bytes() for file in sorted([*files, *intrinsics.FOLDER.glob("*")]))
    return hashlib.sha256(b"".join(texts)).hexdigest()


_DIGEST = tl.constexpr(_digest())


@triton.jit
def _version():  # type: ignore[no-untyped-def]  # noqa: ANN202
    """Triton's cache key ignores the text of assembly, but has the constants that this names."""
    return _DIGEST


@triton.jit
def _of_first_thread(word, threads: tl.constexpr):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    """Shared memory of our own would corrupt Triton's, so its reduction hands the word round."""
    return tl.sum(tl.where(tl.arange(0, threads) == 0, word, 0))


class _Pointer(NamedTuple):
    value: Any
    size: Word


class _Emitter:
    # Triton's own assembler is older than PTX 9.
    ptx_9 = False

    def __init__(self, semantic: Any, generator: Any, by_one_thread: bool) -> None:
        self.semantic, self.generator, self.by_one_thread = semantic, generator, by_one_thread
        self.options = semantic.builder.options
        self.sm_90 = int(self.options.arch.removeprefix("sm")) >= 90
        #: Whether the call has had an effect so far.
        self.has_effect = False

    def assemble(self, assembly: Assembly, *operands: Word) -> Word:
        text = assembly.text
        if not assembly.is_pure and not self.has_effect:
            # This joins the threads, and keeps the pipeliner from moving loads across the call.
            self.semantic.debug_barrier()
            self.has_effect = True
        if not assembly.returns:
            # Triton's assembly always has a result, which is operand 0.
            text = re.sub(r"(?<!\$)\$(\d+)", lambda found: f"${int(found[1]) + 1}", text)
        if self.by_one_thread and not assembly.is_pure:
            first = ".reg .pred other; .reg .b32 id; mov.u32 id,%tid.x; setp.ne.u32 other,id,0;"
            text = f"{{{first} @other bra skip;{text} skip:}}"
        values = [self._word(word) if isinstance(word, int) else word for word in operands]
        constraints = assembly._replace(returns=True).constraints(len(values))
        return tl.inline_asm_elementwise(
            text, constraints, values, tl.int64, assembly.is_pure, 1, _semantic=self.semantic
        )

    assemble_once = assemble

    def _word(self, number: int) -> Any:
        return self.semantic.scalar_constant((number + 2**63) % 2**64 - 2**63, tl.int64)

    def view(self, value: Any) -> View | None:
        if not isinstance(value, _Pointer):
            return None
        kind = value.value.dtype.element_ty
        name, size = _NAMES.get(kind, str(kind)), max(kind.primitive_bitwidth // 8, 1)
        return View(self.semantic.cast(value.value, tl.int64), value.size, name, size, 1)

    def text(self, value: Any) -> str | None:
        return value if isinstance(value, str) else None

    def bits(self, value: Any, dtype: str) -> Word | None:
        cast, kind = self.semantic.cast, _TYPES[dtype]
        if isinstance(value, int | float):
            if kind.is_int():
                return int(value)
            value = self.semantic.scalar_constant(float(value), tl.float64)
        if not isinstance(value, tl.tensor) or value.shape or value.dtype.is_ptr():
            return None
        unsigned = _TYPES[f"uint{kind.primitive_bitwidth}"]
        return cast(self.semantic.bitcast(cast(value, kind), unsigned), tl.int64)

    def number(self, bits: Word, dtype: str) -> Any:
        if self.by_one_thread and self.has_effect:
            threads = tl.constexpr(32 * self.options.num_warps)
            bits = self.generator.call_JitFunction(_of_first_thread, [bits, threads], {})
        if dtype == "bool":
            return self.semantic.cast(bits, tl.int1)
        kind = _TYPES[dtype]
        narrow = self.semantic.cast(bits, _TYPES[f"uint{kind.primitive_bitwidth}"])
        return self.semantic.bitcast(narrow, kind)

    def moved(self, array: Any, address: Word) -> Any:
        """Adds the distance, a multiple of 4 GiB, so that Triton still knows the alignment."""
        semantic, view = self.semantic, self.view(array)
        assert view
        distance = semantic.sub(address, view.address, False)
        elements = semantic.floordiv(distance, self._word(view.itemsize))
        return semantic.add(array.value, semantic.multiple_of(elements, [4096]), False)


def _argument(value: Any, size: Word) -> Any:
    is_pointer = isinstance(value, tl.tensor) and value.dtype.is_ptr() and not value.shape
    return _Pointer(value, size) if is_pointer else value


def _builtin(name: str, call: Call) -> Any:
    """Wraps the block's form of a call, or else has one thread make it."""
    parameters = [*call.signature.parameters.values()]
    arrays = [i for i, parameter in enumerate(parameters) if parameter.name in _ARRAYS]
    counted = _COUNTED.get(name.removesuffix("_nbi"), ())
    if "ivars" in call.signature.parameters:
        counted = ("ivars",)
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    if counted:
        parameters.insert(arrays[-1] + 1, inspect.Parameter("count", kind))
    sized = ("dst", "src") if name == "alltoallv" else ()
    parameters += [inspect.Parameter(f"{array}_count", kind) for array in sized]
    signature = inspect.Signature(parameters)

    def emit(*args: Any, _semantic: Any, _generator: Any, **kwargs: Any) -> Any:
        emitter = _Emitter(_semantic, _generator, by_one_thread=call.scope == 0)
        if emitter.options.num_ctas != 1:
            raise RuntimeError(f"symheap: {name}: a program of several CTAs cannot make the call")
        try:
            bound = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"symheap: {name}: {error}") from None
        given = {key: tl.core._unwrap_if_constexpr(value) for key, value in bound.items()}
        kernel = call.kernel(emitter)
        sizes = {key: kernel.scalar(f"{key}_count", given.pop(f"{key}_count")) for key in sized}
        if counted:
            count = kernel.scalar("count", given.pop("count"))
            if name == "alltoall":
                members = kernel.intrinsic("team_n_pes", kernel.scalar("team", given["team"]))
                count = kernel.compute("mul.lo", members, count)
            sizes = dict.fromkeys(counted, count)
        arguments = {key: _argument(it, sizes.get(key, _UNBOUNDED)) for key, it in given.items()}
        if name == "ptr":
            address = _semantic.cast(call.body(kernel, **arguments), tl.int64)
            return emitter.moved(arguments["array"], address)
        result = call.body(kernel, **arguments)
        if emitter.has_effect and emitter.by_one_thread:
            _semantic.debug_barrier()
        if emitter.sm_90 and (call.is_collective or name.startswith(_RECEIVING)):
            emitter.by_one_thread = False
            emitter.assemble(_PROXY_FENCE)
        return result

    keyword = inspect.Parameter.KEYWORD_ONLY
    hidden = [inspect.Parameter(key, keyword, default=None) for key in ("_semantic", "_generator")]
    builtin = tl.core.builtin(emit)
    vars(builtin).update(
        __signature__=inspect.Signature([*parameters, *hidden]),
        __triton_aggregate__=True,
        hash_attrs=[_version],
    )
    builtin.__name__ = builtin.__qualname__ = name
    builtin.__doc__ = call.body.__doc__
    return builtin


#: How the names begin of the calls after which a program reads what others have written.
_RECEIVING = "wait", "test", "signal_wait", "signal_fetch", "get", "iget", "quiet"

for _name, _call in CALLS.items():
    if _call.scope == 0 and not _name.startswith("get_peer"):
        globals()[_name] = _builtin(_name, CALLS.get(f"{_name}_block", _call))
        __all__ += [_name]
for _member in (*ComparisonType, *SignalOp, *Teams):
    globals()[_member.name] = tl.constexpr(_member.value)


def __getattr__(name: str) -> Any:
    """Declares the generated device calls and the constants to type checkers."""
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
