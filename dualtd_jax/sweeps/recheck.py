"""Computing stored runs again, where hashes cannot show that new runs may join them.

That is so for runs from an earlier revision of the hashes, whose numbers a fix may have changed,
and for a learner with a callback, whose code no program shows.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from dualtd_jax.results.assembly import Assembly
from dualtd_jax.results.frame import Frame, Labels, Piece
from dualtd_jax.sweeps import identity
from dualtd_jax.sweeps.work import Work

if TYPE_CHECKING:
    from dualtd_jax.results.folder import Folder

Hashes = dict[str, str]
Compute = Callable[[Work, Frame, np.ndarray, Callable[[Piece], None]], None]
_ROUNDING = 1e-3  # of an error, between two machines


def recheck(work: Work, folder: "Folder", hashes: Hashes, stored: Hashes, compute: Compute) -> bool:
    """Refuse the sweep if doubtful runs now give other numbers. Returns whether older ones passed.

    All of a learner's older runs are checked, as the new hashes will then stand for them all.
    """
    keys = {name: identity.keys_of(name) for name in work.grid.entries}
    old_keys = {name: own.older_than_ours(stored) for name, own in keys.items()}
    opaque = {name for name, own in keys.items() if own.callback in hashes and own.code in stored}
    if not (opaque or any(old_keys.values())):
        return False
    frame = work.frame()
    contents = folder.contents(frame, hashes)
    growing = contents.unmerged or not contents.done[frame.wanted].all()
    # Earlier hashes of users' code do not compare with ours, so it may be other code.
    unknown = any(not old <= hashes.keys() for old in old_keys.values())
    older = {name for name, old in old_keys.items() if old and (growing or unknown)}

    for name in sorted(older | opaque):
        for axes, seeds in _stored_grids(name, contents.labels()):
            part = work.for_learner(name, axes, seeds)
            frame = part.frame()
            before, now = _Summary(frame), _Summary(frame)
            done = folder.contents(frame, hashes, before.add).done
            compute(part, frame, done if name in older else done & (done.cumsum(1) == 1), now.add)
            if (wrong := now.differs_from(before, hashes.get("the error") == "regret")).any():
                raise ValueError(
                    f"{folder.path} holds {wrong.sum():,} runs that now give other numbers, such "
                    f"as {_first_run(frame, wrong)}. Its code has changed, or a fix in the "
                    "changelog has; choose another folder"
                )
    return bool(older)


def _stored_grids(name: str, stored: Sequence[Labels]) -> Iterator[tuple[Labels, np.ndarray]]:
    """Axes and seeds that cover a learner's runs. Those at the default step size need their own."""
    import pandas  # slow to import

    settings = pandas.concat(
        pandas.DataFrame({axis: x for axis, x in labels.items() if axis != "seed"})
        for labels in stored
    )
    settings = settings[settings.pop("learner") == name]
    seeds = np.unique(np.concatenate([labels["seed"] for labels in stored]))
    for _, alike in settings.groupby(settings["step_size"].isna()):
        yield {axis: x.unique() for axis, x in alike.dropna(axis=1).items()}, seeds


def _first_run(frame: Frame, runs: np.ndarray) -> str:
    labels = frame.labels(*np.divmod(np.flatnonzero(runs)[:1], len(frame.seeds)))
    return ", ".join(f"{axis}={x[0]}" for axis, x in labels.items() if str(x[0]) != "nan")


class _Summary:
    """The numbers of each run that are compared. Threads may add pieces side by side."""

    def __init__(self, frame: Frame) -> None:
        self._ends = np.zeros((np.prod(frame.size), 2))
        self._assembly = Assembly(frame, {"error": self._keep_ends})

    def add(self, piece: Piece) -> None:
        self._assembly.add(piece._replace(runs=piece.runs._replace(weights=None)))

    def differs_from(self, stored: "_Summary", is_regret: bool) -> np.ndarray:
        """A flat mask of the runs that both have, and that differ by more than rounding."""
        new, old = self._assembly.per_run, stored._assembly.per_run
        both = new["ran"] & old["ran"]

        def differ(name: str) -> np.ndarray:
            return ~np.isclose(new[name], old[name], _ROUNDING, 0)

        least = _ROUNDING / 10 * np.nan_to_num(np.abs(new["initial_error"]), posinf=0)
        first, last = both & ~np.isclose(self._ends.T, stored._ends.T, _ROUNDING, least)
        wrong = differ("initial_error") | (new["diverged"] != old["diverged"])
        if "optimal_value" not in new:
            return both & (wrong | first | last)
        # Rounding can change a choice and with it the rest of a run, though seldom early.
        wrong |= differ("optimal_value") | (first & (2 * first.sum() > both.sum()))
        return both & (wrong | (is_regret & last & ~differ("greedy_value")))

    def _keep_ends(self, rows: np.ndarray, errors: np.ndarray) -> None:
        self._ends[rows] = errors[..., [0, -1]]
