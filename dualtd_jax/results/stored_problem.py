"""Storing the problem as a group of `results.nc`, so that a report needs no other file."""

from pathlib import Path

import numpy as np
import xarray

from dualtd_jax.problems import Outcomes, Problem
from dualtd_jax.problems.labels import Labels
from dualtd_jax.results import storage

GROUP = "/problem"
MOST_OUTCOMES = 10**6
_DIMS = {
    "policy": ("states", "actions"),
    "behavior": ("states", "actions"),
    "initial": ("states",),
    "terminal": ("states",),
    "state_labels": ("labelled_states",),
    "action_labels": ("actions",),
    "positions": ("labelled_states", "row_and_column"),
}


def as_dataset(problem: Problem | None) -> xarray.Dataset | None:
    if problem is None or max(len(problem.outcomes.state), problem.policy.size) > MOST_OUTCOMES:
        return None
    arrays = {name: ("outcomes", column) for name, column in problem.outcomes._asdict().items()}
    given = {name: getattr(problem, name) for name in _DIMS}
    return xarray.Dataset(
        arrays | {name: (_DIMS[name], np.asarray(x)) for name, x in given.items() if x is not None}
    )


def load(path: Path, group: str = GROUP) -> xarray.Dataset | None:
    """The problem in a file's group, if it is there."""
    if not path.exists() or group not in ("/", *storage.groups(path)):
        return None
    with storage.opened(path, group) as stored:
        return stored.load() if all(x in stored for x in Outcomes._fields) else None


def as_problem(stored: xarray.Dataset) -> Problem:
    given = {x: stored[x].transpose(*_DIMS[x]).values if x in stored else None for x in _DIMS}
    names = [given["state_labels"], given["action_labels"]]
    texts = (None if x is None or x.dtype.kind == "i" else x for x in names)
    return Problem._assemble(
        Outcomes._make(stored[name].values for name in Outcomes._fields),
        stored["terminal"].values,
        stored.sizes["actions"],
        *(given["policy"], given["behavior"], given["initial"]),
        hidden=stored.sizes["states"] > stored.sizes["labelled_states"],
        labels=Labels.of(*texts, positions=given["positions"]),  # type: ignore[misc]
    )
