"""The constants, under nvshmem4py's names. Kernels can use them too."""

from enum import EnumMeta, IntEnum, IntFlag
from typing import Any

#: The teams that `symheap.core` has made, by name.
NAMED_TEAMS: dict[str, int] = {}


class _WithNamedTeams(EnumMeta):
    def __getattr__(cls, name: str) -> Any:
        # Before Python 3.12, members may be looked up here too.
        found = NAMED_TEAMS.get(name, cls.__dict__.get("_member_map_", {}).get(name))
        if found is None:
            raise AttributeError(name)
        return found

    def __getitem__(cls, name: str) -> Any:
        return NAMED_TEAMS[name] if name in NAMED_TEAMS else super().__getitem__(name)

    def __contains__(cls, team: object) -> bool:
        teams = {**cls.__members__, **NAMED_TEAMS}
        return team in teams or team in teams.values()


class Teams(IntEnum, metaclass=_WithNamedTeams):
    """The predefined teams. Any other team is an `int` from a split."""

    TEAM_INVALID = -1
    TEAM_WORLD = 0
    TEAM_SHARED = 1
    TEAM_NODE = 2
    TEAM_SAME_MYPE_NODE = 3
    TEAM_SAME_GPU = 4
    TEAM_GPU_LEADERS = 5
    TEAM_GPU = 16
    TEAM_GPU_SHARED = 17
    TEAM_GPU_ATOMIC = 18
    TEAMS_MIN = 7
    TEAM_INDEX_MAX = 2**31 - 1


class ComparisonType(IntEnum):
    """How a wait or a test compares a word, on the left, with a value."""

    CMP_EQ = 0
    CMP_NE = 1
    CMP_GT = 2
    CMP_LE = 3
    CMP_LT = 4
    CMP_GE = 5
    CMP_SENTINEL = 2**31 - 1


class SignalOp(IntEnum):
    """How a signal is updated."""

    SIGNAL_SET = 9
    SIGNAL_ADD = 10


class Capabilities(IntFlag):
    """What a space offers this PE."""

    RMA = 1
    COLLECTIVES = 2
    ATOMICS = 4
    DIRECT_ACCESS = 8
    WORLD_ACCESS = 16
    IDENT_ADDR = 32
