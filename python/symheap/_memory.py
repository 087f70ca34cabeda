"""Symmetric arrays, and the spaces that they are in."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from . import _native
from ._constants import Capabilities, Teams
from ._errors import InvalidError
from ._native import Array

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


def empty(
    shape: Shape,
    dtype: Any = "float32",
    *,
    space: Where = "host",
    team: int | None = None,
    align: int = 256,
) -> Array:
    """Collective over `team`, or over all PEs that have the space. An array of unknown values.

    `dtype` is a name, or a type of NumPy, PyTorch or CuTe.
    """
    return _native.allocate(_sides(shape), dtype, _handle(space), _team(team), align, False)


def zeros(
    shape: Shape,
    dtype: Any = "float32",
    *,
    space: Where = "host",
    team: int | None = None,
    align: int = 256,
) -> Array:
    """Like `empty`, with zeros."""
    return _native.allocate(_sides(shape), dtype, _handle(space), _team(team), align, True)


def array(
    values: Any, dtype: Any = None, *, space: Where = "host", team: int | None = None
) -> Array:
    """Like `empty`, with each PE's own `values`, which NumPy can read. All have them on return."""
    import numpy

    values = numpy.asarray(values)
    made = empty(values.shape, values.dtype if dtype is None else dtype, space=space, team=team)
    made.copy_from(values)
    _native.barrier(_team(space_get_team(space) if team is None else team))
    return made


def realloc(array: Array, shape: Shape, *, team: int | None = None, align: int = 256) -> Array:
    """Collective over the `team` that made `array`. A new one of its type, in its space.

    It begins with the same elements, and any further ones are zero. `array` stays as it is.
    """
    return _native.reallocate(array, _sides(shape), _team(team), align)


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
    made = _native.space_create(_handle(kind) == 1, size, numa_node)
    return made and Space(*made, kind)


def space_destroy(space: Space) -> None:
    """Collective, once its teams are destroyed. Its memory goes when its arrays have gone."""
    _native.space_destroy(space.handle)


def space_get_team(space: Where) -> int | None:
    """The team of all PEs that have the space, or None if this PE is not one."""
    return _native.space_get_team(_handle(space))


def space_get_caps(space: Where) -> Capabilities:
    """What the space offers this PE."""
    return Capabilities(_native.space_get_caps(_handle(space)))
