"""The primitives that a compiler supplies, and the checks and arithmetic built on them."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

from . import intrinsics
from .intrinsics import Assembly

#: A 64-bit integer: a Python `int`, or a value of the compiler.
Word = Any

#: The intrinsics' name for each type.
INTEGERS = {f"{u}int{bits}": f"{u or 'i'}{bits}" for bits in (8, 16, 32, 64) for u in ("", "u")}
FLOATS = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64"}
NUMBERS = INTEGERS | FLOATS
WORDS = "uint64", "int64"


@dataclass(frozen=True)
class View:
    """An array, with NumPy's name for its type."""

    address: Word
    size: Word
    dtype: str
    itemsize: int
    #: Non-zero if the elements are contiguous.
    is_contiguous: Word


class Compiler(Protocol):
    #: Whether the kernel may use the instructions of sm_90.
    sm_90: bool
    #: Whether it is compiled to PTX 9.0 or later, which takes hints on branches.
    ptx_9: bool

    def assemble(self, assembly: Assembly, *operands: Word) -> Word: ...

    def assemble_once(self, assembly: Assembly) -> Word:
        """Emits assembly whose result never changes, outside all loops."""

    def view(self, value: Any) -> View | None:
        """Describes an array argument, or returns None if it is not an array."""

    def text(self, value: Any) -> str | None:
        """Returns the value of a constant string, or None for any other argument."""

    def bits(self, value: Any, dtype: str) -> Word | None:
        """Casts a number to `dtype`, in a word's low bits. Returns None for a non-number."""

    def number(self, bits: Word, dtype: str) -> Any:
        """Converts a word's low bits to a number of the given type, which may be `bool`."""

    def moved(self, array: Any, address: Word) -> Any:
        """Returns an array of the same type and shape at another address."""


@dataclass(frozen=True)
class Kernel:
    """The state of one device call while its code is emitted."""

    compiler: Compiler
    name: str
    scope: int

    def refuse(self, why: str) -> NoReturn:
        raise RuntimeError(f"symheap: {self.name}: {why}")

    def intrinsic(self, name: str, *operands: Word) -> Word:
        handle = self.compiler.assemble_once(intrinsics.intrinsic("handle", False))
        return self.compiler.assemble(
            intrinsics.intrinsic(name, self.compiler.sm_90, self.compiler.ptx_9), handle, *operands
        )

    def compute(self, instruction: str, a: Word, b: Word) -> Word:
        """Emits a signed `min`, `add`, `mul.lo` or `div`."""
        if instruction == "mul.lo" and isinstance(b, int) and b == 1:
            return a
        return self.compiler.assemble(Assembly(f"{instruction}.s64 $0,$1,$2;"), a, b)

    def scalar(self, name: str, value: Any, dtype: str = "int64") -> Word:
        bits = self.compiler.bits(value, dtype)
        return self.refuse(f"`{name}` is not a number") if bits is None else bits

    def pe(self, pe: Any, ctx: Any) -> Word:
        """Translates a PE number of the context to the world team."""
        number = self.scalar("pe", pe)
        return (
            number if ctx is None else self.intrinsic("context_pe", self.scalar("ctx", ctx), number)
        )

    def _view(self, name: str, array: Any, types: Collection[str] | None) -> View:
        view = self.compiler.view(array) or self.refuse(f"`{name}` is not an array of plain data")
        if types is not None and view.dtype not in types:
            self.refuse(f"`{name}` has the type {view.dtype}, and needs {', '.join(types)}")
        return view

    def array(self, name: str, array: Any, types: Collection[str] | None = None) -> View:
        """Checks that an argument is a contiguous array of one of `types`."""
        view = self._view(name, array, types)
        self._require(view.is_contiguous, "not_contiguous", name)
        return view

    def pair(self, dst: Any, src: Any, types: Collection[str] | None = None) -> tuple[View, View]:
        to = self.array("dst", dst, types)
        return to, self.array("src", src, [to.dtype])

    def element(self, name: str, array: Any, types: Collection[str]) -> View:
        """Checks an array argument whose first element the call uses."""
        view = self._view(name, array, types)
        self.expect_size(name, view, 1)
        return view

    def signal(self, array: Any) -> Word:
        """The address of a signal, which may also be given as its bytes."""
        view = self._view("signal_var", array, [*WORDS, "uint8"])
        self.expect_size("signal_var", view, 8 // view.itemsize)
        return view.address

    def expect_size(self, name: str, view: View, needed: Word) -> None:
        if isinstance(view.size, int) and isinstance(needed, int):
            holds = int(view.size >= needed)
        else:
            holds = self._test("setp.ge.s64 p,$1,$2", view.size, needed)
        self._require(holds, "short_array", name, needed)

    def expect_global(self, name: str, view: View) -> None:
        self._require(self._test("isspacep.global p,$1", view.address), "not_global", name)

    def _test(self, instruction: str, *operands: Word) -> Word:
        text = f"{{.reg .pred p; {instruction}; selp.b64 $0,1,0,p;}}"
        return self.compiler.assemble(Assembly(text), *operands)

    def _require(self, holds: Word, fault: str, name: str, needed: Word = 0) -> None:
        """Rejects a call that is known to be wrong, or else emits a check that ends the job."""
        if isinstance(holds, int):
            if not holds:
                self.refuse(
                    f"`{name}` is {'too short' if fault == 'short_array' else 'not contiguous'}"
                )
            return
        letters = sum((ord(letter) & 31) << 5 * i for i, letter in enumerate(name))
        high, low = divmod(int.from_bytes(self.name.encode()[:16], "little"), 2**64)
        operands = holds, intrinsics.code("faults", fault), letters, needed, low, high
        self.compiler.assemble(intrinsics.intrinsic("check", self.compiler.sm_90), *operands)

    def units(self, view: View, count: Word) -> tuple[int, Word]:
        """Returns the size of the words that copy these elements, and how many `count` takes."""
        is_aligned = view.dtype in NUMBERS or view.dtype.startswith("complex")
        unit = min(view.itemsize // (2 if "complex" in view.dtype else 1), 8) if is_aligned else 1
        return unit, self.compute("mul.lo", count, view.itemsize // unit)
