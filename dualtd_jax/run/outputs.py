"""The arrays that runs fill, whichever path they take."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from dualtd_jax.core.types import Array, PyTree
from dualtd_jax.results.frame import EPISODE_METRICS
from dualtd_jax.run.divergence import with_divergence
from dualtd_jax.sources.budget import Budget

# These marks stand in place of the record from which a run has diverged.
BAD_ACTION, BAD_STEP, BAD_POLICY = -1, -2, -3
_FAULTS = {
    BAD_STEP: "the source gave a reward or an observation that is not finite, or a state that the "
    "learner has no row for; find that step with dtd.sample",
    BAD_POLICY: "the policy's or the behavior's probabilities were negative or did not sum to 1, "
    "or the behavior lacked an action of the policy; in dtd.sample, that step's ratio is NaN",
    BAD_ACTION: "act chose an action that its state does not offer, or the policy's probabilities "
    "were negative, all zero or not finite. Before exp, subtract the largest value",
}


class Ending(NamedTuple):
    """What a run leaves behind. A field that is not wanted is None."""

    diverged_from: Any = None  # a record's number, `NEVER`, or the mark of a fault
    greedy_actions: Any = None  # (S,), of a learner that acts
    weights: Any = None  # finalized, flat and padded with NaN
    learned: PyTree = None  # the learner's whole state


class Outputs(NamedTuple):
    """Each array has a row for each run. Runs are numbered by setting, and then by seed."""

    series: dict[str, Any]  # by name, (runs × records, ...), so that any budget fits one kernel
    ending: Ending
    initial_error: Any = None  # None for runs that continue earlier ones
    updates: Any = None
    td_errors: Any = None  # one for each step of a log

    def put(self, rows: np.ndarray, found: "Outputs") -> None:
        """Copy in the outputs of some runs, which belong in these rows."""

        def copy(ours: np.ndarray, theirs: Array) -> None:
            ours.reshape(len(self.updates), -1)[rows] = np.asarray(theirs).reshape(len(rows), -1)

        jax.tree.map(copy, self, found)


class Recording(NamedTuple):
    """What is to be kept of some sampled runs."""

    budget: Budget
    dtype: np.dtype
    series: Mapping[str, tuple[int, ...]]  # by name, the shape of one record
    greedy_states: int = 0  # how many states' greedy actions are kept
    weights: int = 0  # how many final weights
    continued: PyTree = None  # for runs that continue, a state like those that they keep

    @property
    def run_bytes(self) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self.outputs(1)))

    def outputs(self, runs: int) -> Outputs:
        def rows(dtype: np.dtype | type, *shape: int, count: int = runs) -> np.ndarray | None:
            return np.zeros((count, *shape), dtype) if all(shape) else None

        records = runs * self.budget.records
        return Outputs(
            {name: rows(self.dtype, *shape, count=records) for name, shape in self.series.items()},
            Ending(
                rows(np.int32),
                rows(np.int32, self.greedy_states),
                rows(self.dtype, self.weights),
                jax.tree.map(lambda x: np.zeros((runs, *x.shape), x.dtype), self.continued),
            ),
            rows(self.dtype) if self.continued is None else None,
            rows(np.int64),
        )


def as_reported(series: Mapping[str, Array], diverged_from: Array) -> dict[str, Any]:
    """The series with +inf from where each run diverged. Episodes' returns stay what they were."""
    return {
        name: x if name in EPISODE_METRICS else with_divergence(x, diverged_from)
        for name, x in series.items()
    }


def require_good_steps(diverged_from: np.ndarray, seeds: np.ndarray | None = None) -> None:
    """Compiled code cannot raise, so it marks the runs in which users' code went wrong.

    Args:
      seeds: those along the last axis, if the runs are a sweep's.
    """
    for mark, fault in _FAULTS.items():
        if (marked := diverged_from == mark).any():
            where = "" if seeds is None else f"at seed {seeds[marked.any(0)][0]}, "
            raise ValueError(where + fault)
