"""Matching a file's columns to roles: by name, by a common alias, or by the user's mapping."""

import difflib
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NoReturn

from dualtd_jax.core import checks

IGNORE = "ignore"  # as TOML has no None
Columns = Mapping[str, str | None]

_STATES = "s", "state", "obs", "observation"
_NEXT = "next{} next{}s {}next new{} {}' {}prime {}t+1 {}tp1 to{} {}to"
_DONE = "done dones isdone islast"
# Each role's aliases, as `key` normalises them. Only logs have the role `done`.
OTHER_NAMES = {
    "state": "s st states statet stateid obs obst observation observations currentstate "
    "from fromstate statefrom idstatefrom",
    "next_state": "sp ns s1 s2 obs2 to next nextstateid successor idstateto "
    + " ".join(_NEXT.replace("{}", name) for name in _STATES),
    "action": "a at act actions actionid idaction",
    "reward": "r rt rt+1 rew rewards",
    "probability": "p pr prob probs probabilities transitionprob transitionprobability",
    "terminated": f"terminal terminals termination terminations isterminal isterminated {_DONE}",
    "truncated": "trunc truncation truncations istruncated timeout timeouts timelimittruncated",
    "episode": "ep epid epsid episodes episodeid episodeidx episodeindex episodenumber "
    "traj trajid trajectory trajectoryid",
    "step": "timestep stepid stepidx stepindex",
    "ratio": "rho ρ ratios isratio importanceratio importancesamplingratio importanceweight",
    "done": _DONE,
}
# Patterns of names that may mean an optional column, and so must not be ignored silently.
_VAGUE_NAMES = {
    "terminated": r"(?<!de)termin|dones?$|^(is|episode)?(end|ended|finished|last|final)$",
    "truncated": "trunc|timeout",
    "next_state": "^(statenext|snext|nextobs|newstate)",
    "probability": "^chance$",
}


def key(name: str) -> str:
    """Normalise a column's name by removing case and punctuation."""
    return re.sub(r"[\s_.#?\-{}]", "", re.sub("[′’]", "'", name)).casefold()


class Naming:
    """Finds which of a header's columns has each of the `roles`.

    Args:
      columns: the role of some of the file's names, or None for those to ignore.
      labels: names that stand for something else in this file, and so for no role.
    """

    def __init__(
        self, roles: Sequence[str], columns: Columns | None, labels: Collection[str] = ()
    ) -> None:
        self.roles, self.given = roles, _checked(columns, roles)
        others = {x: role for role in roles for x in OTHER_NAMES[role].split()}
        self._others = {x: others[x] for x in others.keys() - {*map(key, labels)}}

    def mapped(self, names: Sequence[str], name: str) -> list[int]:
        """The columns that a name in the user's mapping refers to."""
        spelled = (lambda x: x) if name in names else key
        return [at for at, x in enumerate(names) if spelled(x) == spelled(name)]

    def claims(self, names: Sequence[str]) -> dict[str | None, list[int]]:
        """The best matching columns for each role, and under None the columns to ignore."""
        found: dict[str | None, list[int]] = {}
        for name, role in self.given.items():
            found.setdefault(role, []).extend(self.mapped(names, name))
        mapped = {*itertools.chain(*found.values())}
        free = {at: key(name) for at, name in enumerate(names) if at not in mapped}
        for role in self.roles:
            own = [at for at in free if free[at] == key(role)]
            found.setdefault(role, own or [at for at in free if self._others.get(free[at]) == role])
        return {role: columns for role, columns in found.items() if columns}

    def is_guess(self, role: str, name: str) -> bool:
        """Whether a column has its role only because its name is an alias."""
        return key(name) != key(role) and role not in self.given.values()

    def may_mean(self, role: str, name: str) -> bool:
        return self._others.get(key(name)) == role

    def require_mapped(self, names: Sequence[str]) -> None:
        for name in self.given:
            if not self.mapped(names, name):
                raise ValueError(
                    f"columns names {name!r}, and the file's columns are {shown(names)}; "
                    "map one of those to what it holds"
                )


def refuse_near_miss(name: str, absent: Sequence[str]) -> None:
    """Reject a column that would be ignored, if its name is close to an `absent` role's."""
    alike = {key(role): role for role in absent if role[0] == key(name)[0] and role != "done"}
    vague = [role for role in absent if re.search(_VAGUE_NAMES.get(role, "^$"), key(name))]
    close = difflib.get_close_matches(key(name), alike, cutoff=0.75)
    for role in [*vague, *map(alike.__getitem__, close)][:1]:
        refuse_column(name, "would be ignored", role)


def refuse_column(name: str, finding: str, role: str) -> NoReturn:
    raise ValueError(
        f"the column {name!r} {finding}; if it means that, call it {role!r} or pass "
        f"columns={ {name: role} }, and otherwise pass columns={ {name: IGNORE} }"
    )


def shown(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:12]))


def _checked(columns: Columns | None, roles: Sequence[str]) -> dict[str, str | None]:
    """Validate a mapping from names to roles, and invert it if it is clearly backwards."""
    columns = {} if columns is None else columns
    if not isinstance(columns, Mapping) or not all(
        isinstance(name, str) and isinstance(role, str | None) for name, role in columns.items()
    ):
        raise ValueError(
            f"columns is {columns!r}; map the file's names to ours or to {IGNORE!r}, "
            f"as in {{'from': {roles[0]!r}}}"
        )
    used = {name: role for name, role in columns.items() if role is not None and role != IGNORE}
    ignored = dict.fromkeys(columns.keys() - used.keys())
    if not {*used.values()} <= {*roles} and used.keys() <= {*roles}:
        if len({*used.values()}) < len(used):
            raise ValueError("columns gives one of the file's columns two meanings; keep one")
        used = {name: role for role, name in used.items()}
    with checks.naming("columns"):
        checks.require_known("kind of column", used.values(), [*roles, IGNORE])
    return {**ignored, **used}
