"""Logged trajectories from CSV, and a learner's state between one log and the next."""

import unicodedata
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dualtd_jax import checks
from dualtd_jax.files.labels import listed, numbered
from dualtd_jax.files.reading import read_arrays
from dualtd_jax.files.sheets import Sheet
from dualtd_jax.learners.adapter import as_learner
from dualtd_jax.problems.labels import distinct_texts
from dualtd_jax.results import storage
from dualtd_jax.sampling.log import Log

_OPTIONAL = "next_state", "terminated", "truncated", "episode", "step", "action", "ratio"
_MISSING = "", "na", "n/a", "#n/a", "nan", "null", "none"
_MOST_UNVISITED = 10**5
_LABELS, _VERSION = "state_labels", "format_version"


def load_log(path: str | PathLike[str], states: Any = None) -> Log:
    """A log from a CSV with a row per step.

    The columns are `state` and `reward`, and any of `next_state`, `terminated`, `truncated`,
    `episode`, `step`, `action` and `ratio`, as in `Log.from_arrays`. An empty cell is a gap.

    Args:
      states: how to number the states: as a problem, another log or a saved state's file does, or
        by a list of labels or a count. Default: whole numbers stand for themselves, and other
        labels are sorted.
    """
    labels = None if states is None else _labels_of(states)
    with checks.naming(path := Path(path)):
        sheet = Sheet(path, ["state", "reward"], _OPTIONAL)
        places = [name for name in ("state", "next_state") if name in sheet]
        labels = _require_one_spelling(_own_labels(sheet, places)) if labels is None else labels
        columns: dict[str, Any] = {name: numbered(sheet, name, labels) for name in places}
        columns = {name: np.where(x < 0, np.nan, x) for name, x in columns.items()}
        reals = [name for name in ("reward", "ratio", "step") if name in sheet]
        columns |= zip(reals, sheet.numbers(reals, _MISSING), strict=True)
        columns |= {name: sheet.flags(name) for name in ("terminated", "truncated")}
        if "ratio" in sheet:
            sheet.require(~(columns["ratio"] < 0), "ratio", "π/μ must not be negative")
        if "action" in sheet:
            columns["action"] = numbered(sheet, "action", _own_labels(sheet, ["action"]))
        if "episode" in sheet:  # a spreadsheet may name it only in its first row
            names = sheet.text("episode")
            columns["episode"] = names[np.maximum.accumulate(np.arange(len(names)) * (names != ""))]
        numbers = labels.dtype.kind == "i"
        count = getattr(states, "states", len(labels))  # a problem may have a hidden state
        log = Log.from_arrays(**columns, states=count)
    return Log(log.steps, sheet.rows[log.rows], count, None if numbers else labels)


def save_state(path: str | PathLike[str], state: Any, log: Log | None = None) -> None:
    """Store a learner's state as .npz, with the labels of the `log` that it has learned from."""
    arrays: dict[str, Any] = {_VERSION: storage.FORMAT_VERSION} | _by_name(state)
    if log is not None and log.states is not None:
        arrays[_LABELS] = log.state_labels.astype(str)
    with storage.replacing(Path(path)) as draft, draft.open("wb") as file:
        np.savez(file, **arrays)


def load_state(path: str | PathLike[str], learner: Any, log: Log | None = None) -> Any:
    """A state from `save_state`, checked against the learner and the `log` that is to come.

    Function features need the log, to show their size.
    """
    learner = as_learner(learner)
    like = learner.init() if log is None else learner.init_for(log.steps.state[0])
    with checks.naming(path := Path(path)):
        arrays = read_arrays(path)
        if arrays.pop(_VERSION, None) != storage.FORMAT_VERSION:
            raise ValueError("it was not written by save_state, or by a newer one than this")
        labels = arrays.pop(_LABELS, None)
        if labels is not None and log is not None and log.states is not None:
            common = min(len(labels), len(log.state_labels))
            if not np.array_equal(labels[:common], log.state_labels[:common].astype(str)):
                raise ValueError(
                    "the log numbers its states in another way; "
                    f"read it with load_log(..., states={str(path)!r})"
                )
        expected = _by_name(like)
        # Only float32 has a residue, and a state may be saved in one precision and used in another.
        residue = arrays.pop(".residue", np.zeros_like(arrays.get(".weights", 0)))
        if ".residue" in expected:
            arrays[".residue"] = residue
        shapes = [{name: np.shape(x) for name, x in both.items()} for both in (arrays, expected)]
        for name, _ in sorted(shapes[0].items() ^ shapes[1].items(), reverse=True)[:1]:
            raise ValueError(
                f"its state{name} has shape {shapes[0].get(name)} and this learner's has "
                f"{shapes[1].get(name)}; pass the learner that it was saved from"
            )
    leaves = [jax.numpy.asarray(arrays[name], x.dtype) for name, x in expected.items()]
    return learner.checked_state(jax.tree.unflatten(jax.tree.structure(like), leaves))


def _by_name(state: Any) -> dict[str, np.ndarray]:
    pairs = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path) or ".": np.asarray(leaf) for path, leaf in pairs}


def _labels_of(states: Any) -> np.ndarray:
    if isinstance(states, str | PathLike):
        with checks.naming(states):
            if (labels := read_arrays(Path(states)).get(_LABELS)) is None:
                raise ValueError("it has no labels; pass the log to save_state")
        return labels.astype(object)
    if hasattr(states, _LABELS):
        return states.state_labels
    if np.ndim(states):
        return distinct_texts("states", states)
    return np.arange(checks.whole_number("states", states, most=10**8))


def _own_labels(sheet: Sheet, columns: list[str]) -> np.ndarray:
    """An order that does not depend on which label happens to come first."""
    labels = listed(*map(sheet.text, columns), as_spelled=False)
    if labels.dtype.kind != "i":
        return np.sort(labels)
    largest = labels.max(initial=0)
    are_indices = labels.min(initial=0) >= 0 and largest < len(labels) + _MOST_UNVISITED
    return np.arange(largest + 1) if are_indices else labels.astype(str).astype(object)


def _require_one_spelling(labels: np.ndarray) -> np.ndarray:
    """A problem's sums would show a slip of the pen. In a log it would pass for a new state."""
    seen: dict[str, str] = {}
    for label in labels if labels.dtype.kind != "i" else ():
        if (
            other := seen.setdefault(unicodedata.normalize("NFKC", label).casefold(), label)
        ) != label:
            raise ValueError(
                f"the states {other!r} and {label!r} may be one; spell them alike, "
                "or list every state's label as states="
            )
    return labels
