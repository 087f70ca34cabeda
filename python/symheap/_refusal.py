"""A collective that raises on one member must fail on all.

Otherwise that member's next call would pair with the one that the others are in.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from . import _native
from ._constants import Teams

#: The library's handles of the predefined spaces.
SPACE_INVALID, HOST, DEVICE = -1, 0, 1


@contextmanager
def collective(
    name: str,
    kind: str,
    team: int = Teams.TEAM_INVALID,
    space: int = SPACE_INVALID,
    *,
    is_capturable: bool = False,
) -> Iterator[None]:
    """Wraps the argument checks and the call of the collective `name`, and shares their errors.

    The members are those of `team`, or else the PEs that have `space`. `kind` names the
    collective's first synchronisation, which a refusal must match.
    """
    try:
        _native.check_collective(name, team, space, is_capturable)
        yield
    except Exception as error:
        _native.refuse(error, name, kind, team, space)
        raise
