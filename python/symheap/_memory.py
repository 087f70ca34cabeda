"""Symmetric arrays, and the spaces that they are in."""

import operator
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal

from . import _native
from ._constants import Capabilities, Teams
from ._errors import InvalidError
from ._foreign import as_numpy, dtype_name
from ._native import Array
from ._refusal import DEVICE, HOST, SPACE_INVALID, collective

Shape = int | Sequence[int]


@dataclass(frozen=True)
class Space:
    """A memory space that `space_create` has made."""

    handle: int
    #: The team that was created with the space.
    team: int
    #: The default space, host or device, that its memory was taken from.
    kind: Literal["host", "device"]


Where = Literal["host", "device"] | Space


def _handle(space: Where) -> int:
    if isinstance(space, Space):
        return space.handle
    if space not in ("host", "device"):
        raise InvalidError(f'`space` is {space!r}, and not "host", "device" or a Space')
    return int(space == "device")


def _sides(shape: Shape) -> list[int]:
    sides = [*map(operator.index, shape if isinstance(shape, Sequence) else [shape])]
    if any(side < 0 for side in sides):
        raise InvalidError(f"`shape` has a negative side: {shape}")
    return sides


def _team(team: int | None) -> int:
    return Teams.TEAM_INVALID if team is None else team


def _owner(space: Where | None, team: int | None) -> tuple[int, int]:
    if space is None and _team(team) != Teams.TEAM_INVALID:
        return SPACE_INVALID, _team(team)
    return _handle("host" if space is None else space), _team(team)


def allocation(name: str, space: Where | None, team: int | None) -> AbstractContextManager[None]:
    """The `collective` block of an allocation. A `space` that is not valid counts as the host."""
    handle = space.handle if isinstance(space, Space) else DEVICE if space == "device" else HOST
    return collective(name, "alloc", _team(team), handle)


def empty(
    shape: Shape,
    dtype: Any = "float32",
    *,
    space: Where | None = None,
    team: int | None = None,
    align: int = 256,
) -> Array:
    """Collective over `team`, or all PEs that have the space. Allocates an uninitialised array.

    `dtype` is a name, or a type of NumPy, PyTorch or CuTe. Without a `space` the array is in the
    team's own space, and without a `team` either it is on the host.
    """
    with allocation("empty", space, team):
        return _native.allocate(_sides(shape), dtype, *_owner(space, team), align, False)


def zeros(
    shape: Shape,
    dtype: Any = "float32",
    *,
    space: Where | None = None,
    team: int | None = None,
    align: int = 256,
) -> Array:
    """Like `empty`, but the array is filled with zeros."""
    with allocation("zeros", space, team):
        return _native.allocate(_sides(shape), dtype, *_owner(space, team), align, True)


def array(
    values: Any,
    dtype: Any = None,
    *,
    space: Where | None = None,
    team: int | None = None,
    align: int = 256,
) -> Array:
    """Like `empty`, but filled from this PE's array-like `values` before any PE returns."""
    import numpy

    with allocation("array", space, team):
        given = numpy.asarray(values)
        name = dtype_name(given.dtype if dtype is None else dtype)
        values = as_numpy("array", given if dtype is None else values, given.shape, name)
        made = empty(given.shape, name, space=space, team=team, align=align)
    made.copy_from(values.reshape(given.shape))
    _native.barrier(_team(space_get_team(space or "host") if team is None else team))
    return made


def realloc(array: Array, shape: Shape, *, team: int | None = None, align: int = 256) -> Array:
    """Collective over the `team` that made `array`. Returns a new array of its type and space.

    The new array begins with the same elements, and the rest are zero. `array` is unchanged.
    """
    space = DEVICE if getattr(array, "space", None) == "device" else HOST
    with collective("realloc", "realloc", _team(team), space):
        return _native.reallocate(array, _sides(shape), _team(team), align)


def trim() -> int:
    """Collective over all PEs. Releases the heaps' unused memory, and returns its size in bytes."""
    with collective("trim", "trim", Teams.TEAM_WORLD):
        return _native.trim()


def asarray(array: Any) -> Array:
    """Converts another library's view of a symmetric array back to an `Array`."""
    if isinstance(array, Array):
        return array
    row = _native.adopt(array)
    return row.reshape(getattr(array, "shape", -1))


def get_peer_array(array: Any, pe: int) -> Array:
    """A view of PE `pe`'s part of a symmetric array of any library."""
    return asarray(array).peer(pe)


def space_create(
    kind: Literal["host", "device"], size: int, *, numa_node: int | None = None
) -> Space | None:
    """Collective over all PEs. Creates a space of `size` bytes each, or None on PEs without it."""
    with collective("space_create", "alloc", Teams.TEAM_WORLD):
        made = _native.space_create(_handle(kind) == 1, size, numa_node)
    return made and Space(*made, kind)


def space_destroy(space: Space) -> None:
    """Collective. Destroys a space that has no teams left. Its memory lasts until its arrays go."""
    members = DEVICE if getattr(space, "kind", None) == "device" else HOST
    with collective("space_destroy", "destroy", space=members):
        _native.check_collective("space_destroy", Teams.TEAM_INVALID, space.handle, True)
        _native.space_destroy(space.handle)


def space_get_team(space: Where) -> int | None:
    """The team of all PEs that have the space, or None if this PE is not one."""
    return _native.space_get_team(_handle(space))


def space_get_caps(space: Where) -> Capabilities:
    """What the space offers this PE."""
    return Capabilities(_native.space_get_caps(_handle(space)))


def space_get_device_type(space: Where) -> Literal["host", "device"]:
    """Whether the space is in host or in device memory."""
    _handle(space)
    return space.kind if isinstance(space, Space) else space
