"""Making and destroying teams."""

from collections.abc import Sequence

from . import _native
from ._refusal import collective


def team_split_strided(
    parent: int, start: int, stride: int, size: int, *, num_contexts: int = 0
) -> int | None:
    """Collective over `parent`. Returns a team of `size` members, or None on the other PEs."""
    with collective("team_split_strided", "split", parent):
        return _native.team_split_strided(parent, start, stride, size, num_contexts)


def team_split_2d(
    parent: int, width: int, *, num_contexts: tuple[int, int] = (0, 0)
) -> tuple[int, int]:
    """Collective over `parent`. Returns this PE's row and column teams, for rows of `width`."""
    with collective("team_split_2d", "split", parent):
        return _native.team_split_2d(parent, width, num_contexts)


def team_create(pes: Sequence[int]) -> int:
    """Collective over `pes` alone. Returns the team in which they have this order."""
    return _native.team_create([*pes])


def team_destroy(team: int) -> None:
    """Collective. Destroys the team and its contexts. No other thread may be using it."""
    with collective("team_destroy", "destroy", team):
        _native.team_destroy(team)
