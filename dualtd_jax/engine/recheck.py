"""Computing stored runs again, where hashes cannot show that new runs may join them.

That is so for runs from an earlier revision of the hashes, whose numbers a fix may have changed,
and for a learner with a callback, whose code no program shows.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from dualtd_jax.engine import identity
from dualtd_jax.results.assembly import Assembly
from dualtd_jax.results.frame import Frame, Piece

Hashes = dict[str, str]
_ROUNDING = 1e-3  # of an error, between two machines


class Doubts:
    """The learners of a request whose stored runs are in doubt."""

    def __init__(self, frame: Frame, hashes: Hashes, stored: Sequence[Hashes]) -> None:
        self._names = frame.settings["learner"]
        keys = [identity.keys_of(str(name)) for name in self._names]
        older = [
            [key for old in stored if x.code not in old for key in old if key.endswith(x.kind)]
            for x in keys
        ]
        self._older = np.array(list(map(bool, older)))
        self._opaque = np.array([x.callback in hashes for x in keys]) & bool(stored)
        # Earlier hashes of users' code do not compare with ours, so it may be other code.
        self._unknown = self._opaque | [not hashes.keys() >= set(own) for own in older]

    def __bool__(self) -> bool:
        return bool((self._older | self._opaque).any())

    @property
    def has_older(self) -> bool:
        return bool(self._older.any())

    def runs(self, done: np.ndarray, growing: bool, folder: Path) -> np.ndarray:
        """Which of the runs that are `done`, (places, seeds), to compute again."""
        if not (growing or self._unknown.any()):
            return np.zeros_like(done)
        by_learner = done.reshape(len(self._names), -1, done.shape[1])
        for name in self._names[self._older & self._unknown & ~by_learner.any((1, 2))]:
            raise ValueError(
                f"{folder} holds runs of learner {str(name)!r} from an earlier version, which only "
                "computing them again can tell from another's; ask for some of those runs too"
            )
        first_seed = by_learner.cumsum(-1) == 1
        chosen = self._older[:, None, None] | (self._opaque[:, None, None] & first_seed)
        return (by_learner & chosen).reshape(done.shape)


class Summary:
    """The numbers of each run that are compared. Threads may add pieces side by side."""

    def __init__(self, frame: Frame) -> None:
        self._frame, self._ends = frame, np.zeros((np.prod(frame.size), 2))

        def keep_ends(rows: np.ndarray, errors: np.ndarray) -> None:
            self._ends[rows] = errors[..., [0, -1]]

        self._assembly = Assembly(frame, keep_ends)
        self.add: Callable[[Piece], None] = self._assembly.add

    def require_like(self, stored: "Summary", folder: Path, is_regret: bool) -> None:
        new, old = self._assembly.per_run, stored._assembly.per_run
        both = new["ran"] & old["ran"]
        allowed = _ROUNDING / 10 * np.nan_to_num(np.abs(new["initial_error"]), posinf=0)

        def differ(
            ours: np.ndarray, theirs: np.ndarray, least: np.ndarray | float = 0
        ) -> np.ndarray:
            return both & ~np.isclose(ours, theirs, _ROUNDING, least)

        wrong = differ(new["initial_error"], old["initial_error"])
        first, last = (differ(self._ends[:, i], stored._ends[:, i], allowed) for i in range(2))
        if "optimal_value" in new:
            # Rounding can change a choice and with it the rest of a run, though seldom early.
            learners = len(self._frame.settings["learner"])
            counts, totals = (x.reshape(learners, -1).sum(1) for x in (first, both))
            wrong |= first & (2 * counts > totals).repeat(len(both) // learners)
            wrong |= differ(new["optimal_value"], old["optimal_value"])
            wrong |= is_regret & last & ~differ(new["greedy_value"], old["greedy_value"])
        else:
            wrong |= first | last
        if (wrong := wrong | (both & (new["diverged"] != old["diverged"]))).any():
            place, seed = np.divmod(np.flatnonzero(wrong)[:1], len(self._frame.seeds))
            labels = self._frame.labels(place, seed)
            run = ", ".join(f"{axis}={x[0]}" for axis, x in labels.items() if x[0] == x[0])
            raise ValueError(
                f"{folder} holds {wrong.sum():,} runs that now give other numbers, such as {run}. "
                "Its code has changed, or a fix in the changelog has; choose another folder"
            )
