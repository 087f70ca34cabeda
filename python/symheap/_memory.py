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
    """A further space, from `space_create`."""

    handle: int
    #: The team that came with it.
    team: int
    #: The memory that it was taken from.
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
    """Collective over `team`, or over all PEs that have the space. An array of unknown values.

    `dtype` is a name, or a type of NumPy, PyTorch or CuTe. With no `space` it is in the team's own,
    and with neither on the host.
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
    """Like `empty`, with zeros."""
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
    """Like `empty`, with each PE's own `values`, which NumPy can read. All have them on return."""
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
    """Collective over the `team` that made `array`. A new one of its type, in its space.

    It begins with the same elements, and any further ones are zero. `array` stays as it is.
    """
    space = DEVICE if getattr(array, "space", None) == "device" else HOST
    with collective("realloc", "realloc", _team(team), space):
        return _native.reallocate(array, _sides(shape), _team(team), align)


def trim() -> int:
    """Collective over all PEs. Gives the system the heaps' unused memory, and returns its size."""
    with collective("trim", "trim", Teams.TEAM_WORLD):
        return _native.trim()


def asarray(array: Any) -> Array:
    """Another library's view of a symmetric array, as an `Array` again."""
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
    """Collective over all PEs. A space of `size` bytes on each, or None on those with no GPU."""
    with collective("space_create", "alloc", Teams.TEAM_WORLD):
        made = _native.space_create(_handle(kind) == 1, size, numa_node)
    return made and Space(*made, kind)


def space_destroy(space: Space) -> None:
    """Collective, once its teams are destroyed. Its memory goes when its arrays have gone."""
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
    """Whose memory the space is."""
    _handle(space)
    return space.kind if isinstance(space, Space) else space
