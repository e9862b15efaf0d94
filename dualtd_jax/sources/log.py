"""`Log`: recorded trajectories, with gaps marked so that no trace or return crosses one."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import cast

import jax
import numpy as np
from numpy.typing import ArrayLike

from dualtd_jax.core import checks
from dualtd_jax.core.labelled import in_other_order, labels_of
from dualtd_jax.core.transition import Transition
from dualtd_jax.problems.problem import Problem
from dualtd_jax.sources.rows import REASONS, read_rows

Labels = np.ndarray | Sequence[object] | None

LIKE_THE_LEARNER = "load it with states=, and whatever the learner was built from"


@dataclass(frozen=True, eq=False, repr=False)
class Log:
    """Recorded transitions for offline learning. Build one with `from_arrays` or `load_log`.

    A stretch is a run of consecutive steps, which ends at the end of an episode or at a gap.
    """

    steps: Transition  # a step before a gap is `truncated`, and so is an unfinished last one
    rows: np.ndarray  # each step's row number in the input
    states: int | None  # the number of states, or None if they are observations, not indices
    labels: np.ndarray | None = None
    action_labels: np.ndarray | None = None
    starts: np.ndarray | None = None  # whether each step is known to begin an episode
    omitted: dict[str, np.ndarray] = field(default_factory=dict)  # the dropped rows, by reason
    numbers_may_be_labels: bool = False  # as in a file that was read without states=

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        sizes = f"steps={len(self)}, stretches={self.ended.sum()}, states={self.states}"
        return f"Log({sizes}, left_out={self.left_out})" if self.omitted else f"Log({sizes})"

    @property
    def left_out(self) -> int:
        """The number of input rows that were dropped. `omitted` lists them by reason."""
        return sum(map(len, self.omitted.values()))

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
        """The mask of states that no step leaves or bootstraps from, so that need no value."""
        needed = np.r_[self.steps.state, self.steps.next_state[~self.steps.terminated]]
        return np.bincount(needed, minlength=len(self.state_labels)) == 0

    def require_labels(self, labels: Labels) -> None:
        """Raise a ValueError if a learner with these state labels numbers states differently."""
        named = self.labels is not None
        if self.numbers_may_be_labels and labels is not None:
            left = np.flatnonzero(np.bincount(self.steps.state))
            named = {*map(str, left)} <= {*map(str, labels)}
        if named:
            self.require_numbered_like(labels, "the learner", LIKE_THE_LEARNER)

    def require_action_labels(
        self, labels: Labels, other: str, cure: str, complete: bool = True
    ) -> None:
        """Raise a ValueError if `other`, with these labels, numbers the actions differently.

        A log may give action numbers instead of labels. Unless the labels are `complete`, the log
        may also have further actions after them.
        """
        own = self.action_labels
        if labels is None or own is None or are_numbers_for(own, labels):
            return
        ours, theirs = (list(map(str, x)) for x in (own, labels))
        taken = [ours[number] for number in np.unique(self.steps.action) if number >= 0]
        if complete:
            checks.require_known("action", taken, theirs)
        theirs += [label for label in ours if label not in theirs]
        if any(ours.index(label) != theirs.index(label) for label in taken):
            raise ValueError(f"the log numbers its actions in another way than {other}; {cure}")

    def require_numbered_like(self, labels: Labels, other: str, cure: str) -> None:
        """Raise a ValueError if `labels` number the states differently. None always passes."""
        if self.states is not None and in_other_order(self.state_labels, labels):
            raise ValueError(f"the log numbers its states in another way than {other}; {cure}")

    @classmethod
    def from_steps(
        cls,
        steps: Transition,
        states: Problem | ArrayLike | None = None,
        *,
        autoreset: object = None,
    ) -> "Log":
        """Build a log from the valid `steps`, such as `sample` gives. `states` may be a problem."""
        steps = Transition(*(None if x is None else np.asarray(x) for x in steps))
        times = np.flatnonzero(np.broadcast_to(steps.valid, len(steps.state)))
        if len(times) < len(steps.state):
            steps = jax.tree.map(lambda x: x[times] if x.ndim else x, steps)
        rows = read_rows(
            *(steps.state, steps.reward, steps.next_state, steps.terminated, steps.truncated),
            step=times,  # so that padding between steps is a gap
            action=steps.action,
            ratio=steps.ratio,
            states=cast(ArrayLike | None, getattr(states, "states", states)),
            autoreset=autoreset,
            numbers=times,
        )
        if getattr(states, "states", None):
            rows = rows._replace(labels=labels_of(states))
        return announced(cls(**rows._asdict()), "The log")

    @classmethod
    def from_arrays(
        cls,
        state: ArrayLike,
        reward: ArrayLike,
        next_state: ArrayLike | None = None,
        terminated: ArrayLike | None = None,
        truncated: ArrayLike | None = None,
        *,
        episode: ArrayLike | None = None,
        step: ArrayLike | None = None,
        action: ArrayLike | None = None,
        ratio: ArrayLike = 1.0,
        states: ArrayLike | None = None,
        autoreset: object = None,
    ) -> "Log":
        """Build a log from arrays with one row per step. NaN marks a missing value.

        A gap is a row with something missing, a next state that the following row does not start
        from, a change of `episode`, or a `step` that does not count up by one. The step before a
        gap is marked as truncated.

        Args:
          state: indices from 0, labels, or observations for function features.
          reward: the reward of the step that leaves `state`.
          next_state: default: the state of the following row.
          terminated, truncated, action, ratio: as in `Transition`. The flags default to False.
          episode: a name for each row's episode. Episodes may be interleaved.
          step: each row's number within its episode.
          states: how many states there are, or their labels. Default: up to the largest index.
          autoreset: Gymnasium's autoreset mode. "next_step" drops the reset rows, "same_step"
            drops the truncated rows, and "disabled" keeps all. Default: inferred from the rows.

        >>> log = Log.from_arrays(state=[0, 1, 5], reward=[1, 1, 1], next_state=[1, 2, 0])
        >>> log.steps.truncated.tolist()
        [False, True, True]
        """
        columns = state, reward, next_state, terminated, truncated, episode, step, action, ratio
        return announced(cls(**read_rows(*columns, states, autoreset)._asdict()), "The log")


def announced(log: Log, name: object) -> Log:
    """Log a warning about dropped rows, unless they only name a last state, and return `log`."""
    if log.omitted.keys() - {"last state"}:
        parts = ", ".join(f"{len(x):,} {REASONS[reason]}" for reason, x in log.omitted.items())
        first = min(rows[0] for rows in log.omitted.values())
        total = len(log) + log.left_out
        logging.getLogger("dualtd_jax").warning(
            f"{name}: left out {log.left_out:,} of {total:,} rows, from row {first} on: {parts}"
        )
    return log


def are_numbers_for(own: np.ndarray, labels: Iterable[object]) -> bool:
    """Whether a log's own labels are integers, while none of `labels` is a number."""
    return own.dtype.kind == "i" and not any(str(label).isdecimal() for label in labels)
