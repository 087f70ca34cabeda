"""Making and destroying teams."""

from dataclasses import dataclass

from symheap import _native, _teams
from symheap._constants import NAMED_TEAMS, Teams
from symheap._refusal import collective

__all__ = [
    "TeamConfig",
    "TeamUniqueId",
    "get_team_unique_id",
    "team_destroy",
    "team_get_config",
    "team_init",
    "team_split_2d",
    "team_split_strided",
    "team_translate_pe",
]


@dataclass
class TeamUniqueId:
    """The number by which the members of a new team find each other."""

    value: int = 0

    def __index__(self) -> int:
        return self.value


@dataclass
class TeamConfig:
    """A team's configuration. `num_contexts` does not limit the team's contexts."""

    version: int = 0
    num_contexts: int = 0
    #: Only `team_init` reads this.
    uniqueid: int | TeamUniqueId = 0


def _named(team: int | None, name: str) -> int | None:
    if team is not None:
        NAMED_TEAMS[name] = team
    return team


def _num_contexts(config: TeamConfig | None, mask: int) -> int:
    return config.num_contexts if config and mask & 1 else 0


def team_split_strided(
    parent_team: int,
    start: int,
    stride: int,
    size: int,
    config: TeamConfig | None = None,
    config_mask: int = 0,
    new_team_name: str | None = None,
) -> int | None:
    """Collective. Returns the new team and adds it to `Teams`. Other PEs get None."""
    with collective("team_split_strided", "split", parent_team):
        contexts = _num_contexts(config, config_mask)
        team = _native.team_split_strided(parent_team, start, stride, size, contexts)
    return _named(team, new_team_name or f"TEAM_{team}")


def team_split_2d(
    parent_team: int,
    xrange: int,
    xaxis_config: TeamConfig | None = None,
    xaxis_mask: int = 0,
    yaxis_config: TeamConfig | None = None,
    yaxis_mask: int = 0,
    new_team_name: str | None = None,
) -> tuple[int, int]:
    """Collective. Returns this PE's row and column teams, and adds them to `Teams` by name."""
    with collective("team_split_2d", "split", parent_team):
        contexts = _num_contexts(xaxis_config, xaxis_mask), _num_contexts(yaxis_config, yaxis_mask)
        x, y = _native.team_split_2d(parent_team, xrange, contexts)
    for axis, team in ("X", x), ("Y", y):
        _named(team, f"{new_team_name}_{axis}" if new_team_name else f"TEAM_{axis}_{team}")
    return x, y


def get_team_unique_id() -> TeamUniqueId:
    """Makes an id for `team_init`. One PE calls this, and passes the id to the team's members."""
    return TeamUniqueId(_native.team_unique_id())


def team_init(
    team_config: TeamConfig,
    config_mask: int,
    npes: int,
    pe_idx_in_team: int,
    new_team_name: str | None = None,
) -> int:
    """Collective over the `npes` PEs that pass one `uniqueid`. Adds the new team to `Teams`."""
    contexts = _num_contexts(team_config, config_mask)
    team = _native.team_init(int(team_config.uniqueid), contexts, npes, pe_idx_in_team)
    _named(team, new_team_name or f"TEAM_{team}")
    return team


def team_destroy(team: int | str) -> None:
    """Collective. Destroys a team, which is given by its handle or its name."""
    handle = Teams[team] if isinstance(team, str) else team
    _teams.team_destroy(handle)
    for name in [name for name, known in NAMED_TEAMS.items() if known == handle]:
        del NAMED_TEAMS[name]


def team_translate_pe(src_team: int, src_pe: int, dest_team: int) -> int:
    """Translates member `src_pe` of `src_team` to its number in `dest_team`, or -1."""
    return _native.team_translate_pe(src_team, src_pe, dest_team)


def team_get_config(team: int) -> TeamConfig:
    """Returns the configuration that the team was created with."""
    return TeamConfig(num_contexts=_native.team_num_contexts(team))
