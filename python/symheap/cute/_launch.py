"""Collective launches, in which all blocks of all PEs are resident at the same time."""

import functools
import math
from typing import Any

from cuda.bindings import driver
from cutlass import Int32, cute

from .. import _native
from .._errors import Error, InvalidError
from .._refusal import DEVICE, collective

Sides = int | tuple[int, ...]


def _three(name: str, sides: Sides) -> tuple[int, ...]:
    given = (sides,) if isinstance(sides, int) else sides
    if not 1 <= len(given) <= 3 or min(given) < 1:
        raise InvalidError(f"`{name}` is {sides}, and not one to three sides of 1 or more")
    return (*given, 1, 1)[:3]


def _ask(function: Any, *args: Any) -> Any:
    status, answer = function(*args)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise Error(f"PE {_native.my_pe()}: {function.__name__} failed with {status.name}")
    return answer


class CollectiveKernel:
    """A `cute.kernel`, compiled for collective launches with `block` and arguments like `args`.

    `shared_bytes` is the kernel's total dynamic shared memory, and `options` go to `cute.compile`.
    Bind a `Constexpr` parameter with `functools.partial`.
    """

    def __init__(
        self, kernel: Any, block: Sides, *args: Any, shared_bytes: int = 0, options: str = ""
    ) -> None:
        sides = _three("block", block)

        @cute.jit
        def launch(x: Int32, y: Int32, z: Int32, stream: driver.CUstream, given: Any) -> None:
            kernel(*given).launch(
                grid=(x, y, z), block=sides, smem=shared_bytes, stream=stream, cooperative=True
            )

        self._threads, self._shared_bytes = math.prod(sides), shared_bytes
        #: The result of `cute.compile`. It has the PTX or the cubin if `options` keep them.
        self.compiled = cute.compile(launch, 1, 1, 1, driver.CUstream(0), args, options=options)

    @functools.cached_property
    def _resident_blocks(self) -> int:
        gpu = _ask(driver.cuDeviceGet, _native.open_gpu(None))
        library = driver.CUlibrary(int(self.compiled.library))
        (kernel,) = _ask(driver.cuLibraryEnumerateKernels, 1, library)
        shape = _ask(driver.cuKernelGetFunction, kernel), self._threads, self._shared_bytes
        count = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
        each: int = _ask(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor, *shape)
        return each * int(_ask(driver.cuDeviceGetAttribute, count, gpu))

    def max_collective_blocks(self) -> int:
        """The largest grid that `collective_launch` takes. The first call loads the kernel."""
        return _native.share_of_gpu(self._resident_blocks)

    def collective_launch(self, grid: Sides, *args: Any, stream: Any = None) -> None:
        """Collective. Launches on a stream of any library, by default the current one.

        If one PE's grid is too large, every PE gets a `LimitError` that names the largest allowed.
        """
        with collective("collective_launch", "launch", space=DEVICE, is_capturable=True):
            sides, handle = _three("grid", grid), _native.stream_handle(stream)
            _native.agree_launch(math.prod(sides), self.max_collective_blocks())
        self.compiled(*sides, driver.CUstream(handle), args)
