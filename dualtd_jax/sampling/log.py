"""Logged trajectories, with every gap marked so that no trace or return crosses one."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from dualtd_jax import checks
from dualtd_jax.problems.labels import distinct_texts
from dualtd_jax.problems.problem import Problem
from dualtd_jax.sampling.transition import Transition

MOST_STATES = 10**8
LIKE_THE_LEARNER = "load it with states=, and whatever the learner was built from"


@dataclass(frozen=True, eq=False, repr=False)
class Log:
    """Steps to learn from, without a model. Build one with `from_arrays` or `load_log`."""

    steps: Transition  # a step before a gap is `truncated`, and so is an unfinished last one
    rows: np.ndarray  # where each step was in the input; incomplete rows are left out
    states: int | None  # or None if they are observations and not indices
    labels: np.ndarray | None = None
    action_labels: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"Log(steps={len(self)}, stretches={self.ended.sum()}, states={self.states})"

    @property
    def ended(self) -> np.ndarray:
        return self.steps.terminated | self.steps.truncated

    @property
    def state_labels(self) -> np.ndarray:
        if self.states is None:
            raise ValueError("the log holds observations, and no list of states; use a function")
        return np.arange(self.states) if self.labels is None else self.labels

    @property
    def terminal(self) -> np.ndarray:
        """The states whose values no step needs: it neither leaves nor bootstraps from them."""
        needed = np.r_[self.steps.state, self.steps.next_state[~self.steps.terminated]]
        return np.bincount(needed, minlength=len(self.state_labels)) == 0

    def require_labels(self, labels: Any) -> None:
        """Refuse the labels of a learner that numbers the log's states in another way."""
        if self.labels is not None:
            self.require_numbered_like(labels, "the learner", LIKE_THE_LEARNER)

    def require_action_labels(
        self, labels: Any, other: str, cure: str, complete: bool = True
    ) -> None:
        """Likewise for the actions. A log may also give their numbers in place of their labels.

        Unless the labels are `complete`, it may have further actions after them.
        """
        if (
            labels is None
            or self.action_labels is None
            or are_numbers_for(self.action_labels, labels)
        ):
            return
        ours, theirs = (list(map(str, x)) for x in (self.action_labels, labels))
        taken = [ours[number] for number in np.unique(self.steps.action) if number >= 0]
        if complete:
            checks.require_known("action", taken, theirs)
        theirs += [label for label in ours if label not in theirs]
        if any(ours.index(label) != theirs.index(label) for label in taken):
            raise ValueError(f"the log numbers its actions in another way than {other}; {cure}")

    def require_numbered_like(self, labels: Any, other: str, cure: str) -> None:
        """Refuse labels that give the log's states other numbers. None has nothing to compare."""
        if labels is not None and self.states is not None:
            common = min(len(labels), len(self.state_labels))
            ours, theirs = (np.asarray(x[:common]).astype(str) for x in (self.state_labels, labels))
            if (ours != theirs).any():
                raise ValueError(f"the log numbers its states in another way than {other}; {cure}")

    @classmethod
    def from_steps(cls, steps: Transition, states: Any = None) -> "Log":
        """A log of the valid steps, such as those of `sample`. `states` may be a problem."""
        steps = jax.tree.map(np.asarray, steps)
        reward = np.where(steps.valid, steps.reward, np.nan)
        ended = steps.terminated & steps.valid, steps.truncated
        given = {
            "action": steps.action,
            "ratio": steps.ratio,
            "states": getattr(states, "states", states),
        }
        log = cls.from_arrays(steps.state, reward, steps.next_state, *ended, **given)
        return replace(log, labels=states.labels.states) if isinstance(states, Problem) else log

    @classmethod
    def from_arrays(
        cls,
        state: Any,
        reward: Any,
        next_state: Any = None,
        terminated: Any = None,
        truncated: Any = None,
        *,
        episode: Any = None,
        step: Any = None,
        action: Any = None,
        ratio: Any = 1.0,
        states: Any = None,
    ) -> "Log":
        """A log from arrays with a row per step. NaN marks what is missing.

        A gap is a row with something missing, a next state that the following row does not start
        from, a change of `episode`, or a `step` that does not count up by one.

        Args:
          state: indices from 0, labels, or observations for function features.
          reward: what the step from `state` paid.
          next_state: default: the state of the following row.
          terminated, truncated, action, ratio: as in `Transition`. The flags default to False.
          episode: a name for each row's episode. Episodes may be interleaved.
          step: each row's number within its episode.
          states: how many states there are, or their labels. Default: up to the largest index.

        >>> log = Log.from_arrays(state=[0, 1, 5], reward=[1, 1, 1], next_state=[1, 2, 0])
        >>> log.steps.truncated.tolist()
        [False, True, True]
        """
        if episode is not None and all(x is None for x in (next_state, terminated, truncated)):
            raise ValueError(
                "each episode's last reward would be lost, as nothing says how it ends; "
                "add terminated, truncated or next_state"
            )
        state, next_state, states = _by_label(state, next_state, states)
        state = _observations("state", state)
        count = len(state)
        reward, ratio = _column("reward", reward, count), _column("ratio", ratio, count)
        checks.require(~(ratio < 0), "ratio", ratio, "π/μ must not be negative")
        terminated, truncated = (
            checks.mask(
                name,
                np.nan_to_num(_column(name, 0 if flags is None else flags, count)),
                (count,),
                "",
            )
            for name, flags in [("terminated", terminated), ("truncated", truncated)]
        )
        rows, follows = _order(episode, step, count, can_tell=next_state is not None)
        if next_state is None:
            next_state = np.full(state.shape, np.nan)
            going_on = np.flatnonzero(follows & ~(terminated | truncated)[rows])
            next_state[rows[going_on]] = state[rows[going_on + 1]]
            # A last row may only name the terminal state, which the step before it led to.
            only_named = (
                terminated
                & np.isnan(reward)
                & ~np.isin(state, state[~np.isnan(reward)]).reshape(count, -1).all(1)
            )
            terminated[rows[going_on]] |= only_named[rows[going_on + 1]]
        else:
            next_state = _observations("next_state", next_state)
            checks.require_shape("next_state", next_state, state.shape, "like state")
        if state.ndim == 1 and np.nanmin(state, initial=0) >= 0:  # some write −1 for the end
            next_state[terminated & (next_state < 0)] = np.nan
        total, labels = _state_count(states, state, next_state)
        unused = terminated & _is_missing(next_state)
        next_state[unused] = state[unused]

        complete = ~(_is_missing(state) | _is_missing(next_state) | np.isnan(reward + ratio))[rows]
        if not complete.any():
            raise ValueError(
                "every row is next to a gap: check that state and reward are filled in, and "
                "that step counts up by one within each episode"
            )
        joined = (next_state[rows] == state[np.roll(rows, -1)]).reshape(count, -1).all(1)
        cut = ~(follows & joined & np.roll(complete, -1))[complete]
        rows, kind = rows[complete], float if total is None else np.int32
        steps = Transition(
            state[rows].astype(kind),
            reward[rows],
            next_state[rows].astype(kind),
            terminated[rows],
            (truncated[rows] | cut) & ~terminated[rows],
            action=None if action is None else _actions(action, count)[rows],
            ratio=1.0 if (ratio[rows] == 1).all() else ratio[rows],
        )
        return cls(steps, rows, total, labels)


def _by_label(state: Any, next_state: Any, states: Any) -> tuple[Any, Any, Any]:
    """The two columns as indices, if they hold text or `states` lists numbers, and the labels."""
    if np.ndim(state) != 1 or not (_is_text(state) or (np.ndim(states) and not _is_text(states))):
        return state, next_state, states
    import pandas  # slow to import

    columns = [
        pandas.Series(np.asarray(x), dtype=object) for x in (state, next_state) if x is not None
    ]
    if not np.ndim(states):
        states = sorted(pandas.concat(columns).dropna().unique(), key=str)
    distinct_texts("states", states)
    indices = []
    for name, column in zip(["state", "next_state"], columns, strict=False):
        places = pandas.Index(states, object).get_indexer(column)
        checks.require(
            (places >= 0) | column.isna().to_numpy(), name, column, "it is not in states"
        )
        indices.append(np.where(places < 0, np.nan, places))
    return indices[0], None if next_state is None else indices[1], states


def _is_text(column: Any) -> bool:
    array = np.asarray(column)
    return array.dtype.kind in "UO" and any(isinstance(x, str) for x in array)


def _real(name: str, given: Any) -> np.ndarray:
    array = checks.real_array(name, given)
    return np.where(given.mask, np.nan, array) if np.ma.is_masked(given) else array


def _observations(name: str, given: Any) -> np.ndarray:
    array = _real(name, given)
    if not array.ndim or not array.size:
        raise ValueError(f"{name} has shape {array.shape}; pass a row for each of some steps")
    checks.require(~np.isinf(array), name, array, "pass a finite number, or NaN for a gap")
    return array


def _column(name: str, given: Any, count: int) -> np.ndarray:
    array = _real(name, given)
    if array.ndim:
        checks.require_shape(name, array, (count,), "an entry per step")
    checks.require(~np.isinf(array), name, array, "pass a finite number")
    return np.broadcast_to(array, count)


def are_numbers_for(own: np.ndarray, labels: Any) -> bool:
    """Whether a log has whole numbers where these labels are all words."""
    return own.dtype.kind == "i" and not any(str(label).isdecimal() for label in labels)


def _actions(action: Any, count: int) -> np.ndarray:
    actions = checks.real_view("action", action)
    checks.require_shape("action", actions, (count, *actions.shape[1:]), "an entry per step")
    return actions


def _is_missing(observations: np.ndarray) -> np.ndarray:
    return np.isnan(observations).reshape(len(observations), -1).any(1)


def _order(episode: Any, step: Any, count: int, can_tell: bool) -> tuple[np.ndarray, np.ndarray]:
    """The rows episode by episode, and whether the next of them may carry on from each."""
    numbers = np.zeros(count, int)
    if episode is not None:
        import pandas  # slow to import

        checks.require_shape("episode", episode, (count,), "an entry per step")
        numbers = pandas.factorize(np.asarray(episode), use_na_sentinel=False)[0]
    rows = np.argsort(numbers, kind="stable")
    follows = np.diff(numbers[rows]) == 0
    if step is not None:
        step = _column("step", step, count)
        by_step = np.lexsort((step, numbers))
        if (np.diff(step[by_step]) > 0)[follows].all():  # or else the numbers start again
            rows = by_step
        follows &= np.diff(step[rows]) == 1
    elif not can_tell and (follows & (np.diff(rows) != 1)).any():
        raise ValueError(
            "an episode's rows are not together, and it may be interleaved or a name used "
            "twice; add next_state or step, or give each episode its own block of rows"
        )
    return rows, np.append(follows, False)


def _state_count(states: Any, state: np.ndarray, next_state: np.ndarray) -> tuple[int | None, Any]:
    """How many states there are, and their labels. None if they are observations."""
    labels = distinct_texts("states", states) if np.ndim(states) else None
    if states is not None:
        states = checks.whole_number("states", states if labels is None else len(labels))
        checks.require_shape("state", state, state.shape[:1], "an index per step")
    most = states or MOST_STATES
    for name, index in ("state", state), ("next_state", next_state):
        known = np.isnan(index) | ((index >= 0) & (index < most) & (index == np.floor(index)))
        if states is None and (index.ndim > 1 or not known.all()):
            return None, None
        checks.require(known, name, index, f"states are whole numbers from 0 to {most - 1}")
    return states or int(np.nanmax([state, next_state], initial=0)) + 1, labels
