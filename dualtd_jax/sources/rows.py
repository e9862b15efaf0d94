"""Turning a log's raw rows into transitions: ordering them, marking gaps and dropping non-steps."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dualtd_jax.core import checks
from dualtd_jax.core.transition import Transition
from dualtd_jax.problems.labels import distinct_texts
from dualtd_jax.sources.autoreset import checked_autoreset, reset_rows
from dualtd_jax.sources.moves import Moves, fingerprints, following_rows, terminal_rows
from dualtd_jax.sources.time_limits import terminations_at_the_limit

MOST_STATES = 10**8
# The reasons for dropping a row, with their wording in the warning.
REASONS = {
    "missing": "with a missing value",
    "no next state": "whose next state is unknown",
    "reset": "where a vector environment reset (autoreset='disabled' keeps them)",
    "reset next state": "truncated into a reset state (autoreset='disabled' keeps them)",
    "time limit": "terminated at a time limit, where truncated ones lack a next state",
    "terminal": "in a terminal state (autoreset='disabled' keeps them)",
    "last state": "naming only a last state",
}


class Rows(NamedTuple):
    """The fields of a `Log` that follow from its rows."""

    steps: Transition
    rows: np.ndarray
    states: int | None
    labels: np.ndarray | None
    starts: np.ndarray
    omitted: dict[str, np.ndarray]


def read_rows(
    state: ArrayLike,
    reward: ArrayLike,
    next_state: ArrayLike | None = None,
    terminated: ArrayLike | None = None,
    truncated: ArrayLike | None = None,
    episode: ArrayLike | None = None,
    step: ArrayLike | None = None,
    action: ArrayLike | None = None,
    ratio: ArrayLike = 1.0,
    states: ArrayLike | None = None,
    autoreset: object = None,
    numbers: np.ndarray | None = None,
) -> Rows:
    """Do the work of `Log.from_arrays`. `numbers` are the row numbers to report."""
    if episode is not None and all(x is None for x in (next_state, terminated, truncated)):
        raise ValueError(
            "each episode's last reward would be lost, as nothing says how it ends; "
            "add terminated, truncated or next_state"
        )
    autoreset, has_next = checked_autoreset(autoreset), next_state is not None
    state, next_state, states = _by_label(state, next_state, states)
    state = _observations("state", state)
    count = len(state)
    reward, ratio = _column("reward", reward, count), _column("ratio", ratio, count)
    checks.require(~(ratio < 0), "ratio", ratio, "π/μ must not be negative")
    terminated = _flags("terminated", terminated, count)
    truncated = _flags("truncated", truncated, count)
    step = None if step is None else _column("step", step, count)
    rows, follows = in_episode_order(episode, step, count, can_tell=has_next)
    next_state = _next_states(state, next_state, terminated)
    total, labels = _state_count(states, state, next_state)

    ended = terminated | truncated
    here, there = fingerprints(state), fingerprints(next_state)
    following = following_rows(here, there, ended, rows)
    moves = Moves(here, reward, there, terminated, ended, following)
    no_steps = _no_steps(moves, autoreset, (state, next_state) if total is None else None)
    starts = _starts(moves, ended | no_steps["reset"] | no_steps["terminal"], episode, step, rows)

    last_state = np.zeros(count, bool)
    if not has_next:
        _refuse_rewards_on_arrival(reward, starts)
        continuing = np.flatnonzero(follows & ~ended[rows])
        next_state[rows[continuing]] = state[rows[continuing + 1]]
        # An episode's last row may do nothing but name the terminal state that it ended in.
        no_reward = np.isnan(reward)
        last_state = terminated & no_reward & ~np.isin(here, here[~no_reward])
        terminated[rows[continuing]] |= last_state[rows[continuing + 1]]
        last_state |= no_reward & ~terminated & ~np.isnan(here) & _is_missing(next_state)
        last_state[rows[-1]] |= not terminated[rows[-1]]
    unused = terminated & _is_missing(next_state)
    next_state[unused] = state[unused]

    reasons = no_steps | {
        "last state": last_state,
        "missing": np.isnan(here + reward + ratio),
        "no next state": _is_missing(next_state),
    }
    lost = reasons["reset next state"] | (reasons["no next state"] & ~np.isnan(reward))
    if lost.any():
        alike = here if total else np.zeros(count)  # observations seldom recur
        in_order = (x[rows] for x in (alike, starts, terminated, truncated, lost))
        reasons["time limit"] = terminations_at_the_limit(*in_order)[np.argsort(rows)]
    numbers = np.arange(count) if numbers is None else numbers
    kept, omitted = np.ones(count, bool), {}
    for reason, chosen in reasons.items():
        if (chosen := chosen & kept).any():
            kept, omitted[reason] = kept & ~chosen, numbers[chosen]
    if not kept.any():
        raise ValueError(
            "every row is next to a gap: check that state and reward are filled in, and "
            "that step counts up by one within each episode"
        )
    joined = (next_state[rows] == state[np.roll(rows, -1)]).reshape(count, -1).all(1)
    cut = ~(follows & joined & np.roll(kept[rows], -1))[kept[rows]]
    rows, kind = rows[kept[rows]], float if total is None else np.int32
    steps = Transition(
        state[rows].astype(kind),
        reward[rows],
        next_state[rows].astype(kind),
        terminated[rows],
        (truncated[rows] | cut) & ~terminated[rows],
        action=None if action is None else _actions(action, count)[rows],
        ratio=1.0 if (ratio[rows] == 1).all() else ratio[rows],
    )
    return Rows(steps, numbers[rows], total, labels, starts[rows], omitted)


def _no_steps(
    moves: Moves, autoreset: str | None, observations: tuple[np.ndarray, np.ndarray] | None
) -> dict[str, np.ndarray]:
    """Masks of the rows at the ends of episodes that are not real transitions, by reason."""
    terminal = resets = cut = np.zeros(len(moves.state), bool)
    if autoreset is None:
        terminal = terminal_rows(moves)
    if autoreset != "disabled" and not terminal.any():
        resets, cut = reset_rows(moves, autoreset, observations)
    return {"terminal": terminal, "reset": resets, "reset next state": cut}


def _starts(
    moves: Moves,
    last: np.ndarray,
    episode: ArrayLike | None,
    step: np.ndarray | None,
    rows: np.ndarray,
) -> np.ndarray:
    """The mask of rows that start an episode, given the `last` rows. A gap starts none."""
    starts = moves.after(last)
    if episode is not None:
        names = np.asarray(episode)[rows]
        starts[rows[1:]] |= names[1:] != names[:-1]
    if step is not None and (at_first := step == np.nanmin(step, initial=np.inf)).sum() > 1:
        counts_on = moves.after(step[moves.following] == step + 1)
        return at_first | (starts & counts_on)
    if not (last.any() or starts.any()):  # then only a jump can show a new episode
        starts = moves.after(~moves.joined() & ~np.isnan(moves.next_state))
    starts[moves.first_rows] = last.any() or starts.any()
    return starts


def _refuse_rewards_on_arrival(reward: np.ndarray, starts: np.ndarray) -> None:
    if starts.sum() > 1 and np.array_equal(np.isnan(reward), starts) and not starts.all():
        raise ValueError(
            "only each episode's first row has no reward, so rewards seem to be logged with the "
            "state that they lead to; move each up a row, to the state that its step leaves"
        )


def _next_states(state: np.ndarray, given: ArrayLike | None, terminated: np.ndarray) -> np.ndarray:
    if given is None:
        return np.full(state.shape, np.nan)
    next_state = _observations("next_state", given)
    checks.require_shape("next_state", next_state, state.shape, "like state")
    # Some logs use −1 for the terminal state.
    if state.ndim == 1 and np.nanmin(state, initial=0) >= 0:
        next_state[terminated & (next_state < 0)] = np.nan
    return next_state


def _flags(name: str, given: ArrayLike | None, count: int) -> np.ndarray:
    flags = np.nan_to_num(_column(name, 0 if given is None else given, count))
    return checks.mask(name, flags, (count,), "")


def _by_label(
    state: ArrayLike, next_state: ArrayLike | None, states: ArrayLike | None
) -> tuple[Any, Any, Any]:
    """Convert labelled states and next states to indices. Also returns the list of labels.

    States count as labels if they are strings, or if `states` is a list of numbers.
    """
    lists_numbers = _is_list(states) and not _is_text(states)
    if np.ndim(state) != 1 or not (_is_text(state) or lists_numbers):
        return state, next_state, states
    import pandas  # slow to import

    columns = [
        pandas.Series(np.asarray(x, object), dtype=object)
        for x in (state, next_state)
        if x is not None
    ]
    if not _is_list(states):
        states = sorted(pandas.concat(columns).dropna().unique(), key=str)
    distinct_texts("states", states)
    indices = []
    for name, column in zip(["state", "next_state"], columns, strict=False):
        places = pandas.Index(states, object).get_indexer(column)
        known = (places >= 0) | column.isna().to_numpy()
        checks.require(known, name, column, "it is not in states")
        indices.append(np.where(places < 0, np.nan, places))
    return indices[0], None if next_state is None else indices[1], states


def _is_list(states: ArrayLike | None) -> bool:
    return states is not None and np.ndim(states) > 0


def _is_text(column: ArrayLike | None) -> bool:
    array = np.asarray(column)
    return array.dtype.kind in "UO" and any(isinstance(x, str) for x in array)


def _real(name: str, given: ArrayLike) -> np.ndarray:
    array = checks.real_array(name, given)
    return np.where(np.ma.getmask(given), np.nan, array) if np.ma.is_masked(given) else array


def _observations(name: str, given: ArrayLike) -> np.ndarray:
    array = _real(name, given)
    if not array.ndim or not array.size:
        raise ValueError(f"{name} has shape {array.shape}; pass a row for each of some steps")
    checks.require(~np.isinf(array), name, array, "pass a finite number, or NaN for a gap")
    return array


def _column(name: str, given: ArrayLike, count: int) -> np.ndarray:
    array = _real(name, given)
    if array.ndim:
        checks.require_shape(name, array, (count,), "an entry per step")
    checks.require(~np.isinf(array), name, array, "pass a finite number")
    return np.broadcast_to(array, count)


def _actions(action: ArrayLike, count: int) -> np.ndarray:
    actions = checks.real_view("action", action)
    checks.require_shape("action", actions, (count, *actions.shape[1:]), "an entry per step")
    return actions


def _is_missing(observations: np.ndarray) -> np.ndarray:
    return np.isnan(observations).reshape(len(observations), -1).any(1)


def in_episode_order(
    episode: ArrayLike | None, step: np.ndarray | None, count: int, can_tell: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The order of the rows by episode and step, and whether the next row can continue each."""
    numbers = np.zeros(count, int)
    if episode is not None:
        import pandas  # slow to import

        checks.require_shape("episode", episode, (count,), "an entry per step")
        numbers = pandas.factorize(np.asarray(episode), use_na_sentinel=False)[0]
    rows = np.argsort(numbers, kind="stable")
    follows = np.diff(numbers[rows]) == 0
    if step is not None:
        by_step = np.lexsort((step, numbers))
        if (np.diff(step[by_step]) > 0)[follows].all():  # otherwise step numbers repeat
            rows = by_step
        follows &= np.diff(step[rows]) == 1
    elif not can_tell and (follows & (np.diff(rows) != 1)).any():
        raise ValueError(
            "an episode's rows are not together, and it may be interleaved or a name used "
            "twice; add next_state or step, or give each episode its own block of rows"
        )
    return rows, np.append(follows, False)


def _state_count(
    states: ArrayLike | None, state: np.ndarray, next_state: np.ndarray
) -> tuple[int | None, Any]:
    """The number of states and their labels, or (None, None) if the states are observations."""
    labels = distinct_texts("states", states) if _is_list(states) else None
    if states is not None:
        states = checks.whole_number("states", states if labels is None else len(labels))
        checks.require_shape("state", state, state.shape[:1], "an index per step")
    most = states or MOST_STATES
    for name, index in ("state", state), ("next_state", next_state):
        known = np.isnan(index) | ((index >= 0) & (index < most) & (index == np.floor(index)))
        if states is None and (index.ndim > 1 or not known.all()):
            return None, None
        checks.require(known, name, index, f"states are whole numbers from 0 to {most - 1}")
    return states or int(np.fmax.reduce([state, next_state], None, initial=0)) + 1, labels
