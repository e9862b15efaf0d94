"""Logged trajectories from CSV, and a learner's state between one log and the next."""

import re
import unicodedata
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from dualtd_jax.core import checks
from dualtd_jax.files.columns import Columns, refuse_column
from dualtd_jax.files.contents import Contents, are_names, filled_down
from dualtd_jax.files.labels import MISSING, examples, listed, numbered, own_labels, places_of
from dualtd_jax.files.reading import read_arrays
from dualtd_jax.files.sheets import Sheet
from dualtd_jax.learners.adapter import as_given, as_learner
from dualtd_jax.learners.state import LearnerState, step_shape
from dualtd_jax.problems import Problem
from dualtd_jax.problems.labels import distinct_texts
from dualtd_jax.results import storage
from dualtd_jax.sources.log import Log, announced, are_numbers_for
from dualtd_jax.sources.rows import read_rows

_OPTIONAL = "next_state", "terminated", "truncated", "episode", "step", "action", "ratio", "done"
_SHORT = "a", "at", "ep", "sp", "ns", "s1", "s2", "to", "next"
_DECIMAL = re.compile(r"[+-]?[0-9]*[.,]?[0-9]+(e[+-]?[0-9]+)?")
_LABELS, _VERSION, _STREAMS = "state_labels", "format_version", "streams"
_ACTIONS = "action_labels"
_STATE_FORMAT = 1

States = Problem | Log | PathLike[str] | ArrayLike  # anything that says how to number the states


def load_log(
    path: str | PathLike[str],
    states: States | None = None,
    *,
    columns: Columns | None = None,
    autoreset: object = None,
) -> Log:
    """Load a log from a CSV file with one row per step.

    The columns are `state` and `reward`, and any of `next_state`, `terminated`, `truncated`,
    `episode`, `step`, `action` and `ratio`, as in `Log.from_arrays`, or their usual other names.
    An empty cell is a gap.

    Args:
      states: how to number the states. A problem, another log or the path of a saved state gives
        its own numbering of both states and actions. A list of labels or a count also works.
        Default: whole numbers stand for themselves, and other labels are sorted.
      columns: maps the file's column names to those above, or to "ignore", as in
        `{"to_room": "next_state"}`.
      autoreset: as in `Log.from_arrays`.
    """
    labels = None if states is None else _labels_of(states)
    with checks.naming(path := Path(path)):
        sheet = Sheet(path, ["state", "reward"], _OPTIONAL, columns)
        read = _read_columns(sheet)
        places = [name for name in ("state", "next_state") if name in sheet]
        labels = _state_labels(sheet, places) if labels is None else labels
        for name in places:
            read[name] = np.where((x := numbered(sheet, name, labels, MISSING)) < 0, np.nan, x)
        if "done" in sheet and not {"terminated", "truncated"} & read.keys():
            read["terminated"] = _done_as_terminated(sheet, read)
        actions = None
        if "action" in sheet:
            actions = _action_labels(sheet.text("action"), states)
            read["action"] = numbered(sheet, "action", actions, MISSING)
        if "next_state" not in sheet and "step" not in sheet:
            _refuse_empty_rows(sheet, read)
        count = getattr(states, "states", len(labels))  # a problem may have a hidden state
        rows = read_rows(**read, states=count, autoreset=autoreset, numbers=sheet.rows)
    numbers = np.array_equal(labels.astype(str), np.arange(len(labels)).astype(str))
    fields = rows._replace(labels=None if numbers else labels)._asdict()
    log = Log(**fields, action_labels=actions, numbers_may_be_labels=numbers and states is None)
    return announced(log, path)


def _read_columns(sheet: Sheet) -> dict[str, Any]:
    """Settle which column has which role, and read all but the states and actions."""
    for role in "action", "episode":
        if _has_a_short_name(sheet, role) and not are_names(sheet.text(role)):
            sheet.release(role)
    reals = [name for name in ("reward", "ratio", "step") if name in sheet]
    read = dict(zip(reals, sheet.numbers(reals, MISSING), strict=True))
    if "ratio" in sheet:
        sheet.require(~(read["ratio"] < 0), "ratio", "π/μ must not be negative")
    if "episode" in sheet:
        read["episode"] = filled_down(sheet.text("episode"))
    read |= _endings(sheet)
    _check_guesses(sheet, read)
    if not (sheet.unread() or _has_a_short_name(sheet, "next_state")):
        return read

    done = {"terminated": sheet.flags("done")} if "done" in sheet else {}
    contents = Contents(sheet, done | read)
    if sheet.is_guess("next_state") and not contents.holds_next_states("next_state", by_name=True):
        is_short = _has_a_short_name(sheet, "next_state")
        if is_short and not contents.may_hold_states("next_state"):
            sheet.release("next_state")
        elif is_short or sheet.has_another("state"):
            finding = "may hold the next states, but the rows do not follow on from it"
            refuse_column(sheet.name("next_state"), finding, "next_state")
    contents.refuse_hidden_columns()
    return read


def _check_guesses(sheet: Sheet, read: dict[str, Any]) -> None:
    """Require that a column which was matched by an alias has contents that fit its role."""
    if sheet.is_guess("step"):
        gaps = np.diff(np.unique(read["step"]))
        if 2 * (gaps > 1).sum() > len(gaps) or ((gaps > 0) & (gaps < 1)).any():
            refuse_column(sheet.name("step"), "may count the steps, but not by one", "step")
    if sheet.is_guess("ratio") and len(ratios := read["ratio"][~np.isnan(read["ratio"])]):
        noise = (1 + 4 * ratios.std()) / np.sqrt(len(ratios))
        if abs(ratios.mean() - 1) > 0.1 + noise:
            refuse_column(sheet.name("ratio"), "may hold π/μ, but its mean is not 1", "ratio")
    if sheet.is_guess("episode") and "next_state" in sheet:
        names, state = read["episode"], sheet.text("state")
        changes = names[1:] != names[:-1]
        goes_on = sheet.text("next_state")[:-1] == state[1:]
        recur = changes.sum() > 10 + 2 * len({*names})
        if recur and goes_on[changes].mean() > 0.7 and len({*state}) > 2:
            sheet.release("episode")  # trajectories run on across these names
            del read["episode"]


def _has_a_short_name(sheet: Sheet, role: str) -> bool:
    """Whether a role's alias is so short that it may be unrelated, like `sp` for a set point."""
    spells_out_state = not sheet.is_guess("state")
    return sheet.is_guess(role) and spells_out_state and sheet.name(role).lower() in _SHORT


def _endings(sheet: Sheet) -> dict[str, np.ndarray]:
    """Read the end flags. `done` covers both kinds, so with one kind it implies the other."""
    flags = {name: sheet.flags(name) for name in ("terminated", "truncated") if name in sheet}
    if "done" in sheet and len(flags) == 1:
        done, (known,) = sheet.flags("done"), flags.values()
        # If a truncated row is not done, as after `obs, r, done, truncated, _ = env.step(a)`, then
        # done means only termination.
        other = done if "truncated" in flags and (known & ~done).any() else done & ~known
        flags = {"terminated": other, "truncated": other} | flags
    return flags


def _done_as_terminated(sheet: Sheet, read: dict[str, Any]) -> np.ndarray:
    """Accept a lone `done` as termination only if it leads to states that no step leaves."""
    done, name = sheet.flags("done"), sheet.name("done")
    last = read.get("next_state", read["state"])[done]
    if done.any() and (
        "next_state" not in read or np.isin(last, read["state"]).any() or np.isnan(last).any()
    ):
        raise ValueError(
            f"the column {name!r} may mark terminations, time limits or both; if no time limit "
            f"cut an episode, call it 'terminated' or pass columns={ {name: 'terminated'} }, and "
            "otherwise add a column 'truncated' that marks those that one did"
        )
    return done


def save_state(path: str | PathLike[str], state: Any, log: Log | None = None) -> None:
    """Store a learner's state as .npz, with the labels of the `log` that it has learned from."""
    if not hasattr(state, "weights"):
        raise ValueError(f"state is a {type(state).__name__}; pass a learner's state")
    checks.writable_folder("the folder of path", Path(path).parent)
    arrays: dict[str, Any] = {_VERSION: _STATE_FORMAT} | _by_name(state)
    if shape := step_shape(state):
        arrays[_STREAMS] = shape[0]
    if log is not None and log.states is not None:
        arrays[_LABELS] = log.state_labels.astype(str)
    if log is not None and log.action_labels is not None:
        arrays[_ACTIONS] = log.action_labels.astype(str)
    with storage.replacing(Path(path)) as draft, draft.open("wb") as file:
        np.savez(file, **arrays)


def load_state(
    path: str | PathLike[str], learner: Any, log: Log | None = None, *, observation: Any = None
) -> Any:
    """A state from `save_state`, checked against the learner and the `log` that is to come.

    Function features need the log or one `observation`, to show their size.
    """
    learner = as_learner(learner)
    if observation is None and log is not None:
        observation = log.steps.state[0]
    like = learner.init() if observation is None else learner.init_for(observation)
    with checks.naming(path := Path(path)):
        arrays = read_arrays(path)
        if arrays.pop(_VERSION, None) != _STATE_FORMAT:
            raise ValueError("it was not written by save_state, or by a newer one than this")
        labels, cure = arrays.pop(_LABELS, None), f"load it with states={str(path)!r}"
        if log is not None:
            log.require_numbered_like(labels, "the saved state", cure)
        actions = arrays.pop(_ACTIONS, None)
        if log is not None and learner.acts:
            log.require_action_labels(actions, "the saved state", cure, complete=False)
        if (streams := arrays.pop(_STREAMS, None)) is not None and isinstance(like, LearnerState):
            own = as_given(learner)
            like = own.init(observation=observation, streams=int(streams))
        expected = _by_name(like)
        # Only float32 has a residue, and a state may be saved in one precision and used in another.
        if ".residue" in expected:
            arrays.setdefault(".residue", expected[".residue"])
        else:
            arrays.pop(".residue", None)
        if ".statistics[0]" in arrays and ".statistics.steps" in expected:
            # The rule was saved with the generic default step size, and now inherits that of TD(λ).
            arrays = {name: x for name, x in arrays.items() if not name.startswith(".statistics")}
            arrays |= {name: x for name, x in expected.items() if name.startswith(".statistics")}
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


def _labels_of(states: States) -> np.ndarray:
    if isinstance(states, str | PathLike):
        with checks.naming(states):
            if (labels := read_arrays(Path(states)).get(_LABELS)) is None:
                raise ValueError("it has no labels; pass the log to save_state")
        return labels.astype(object)
    if hasattr(states, "state_labels"):
        return states.state_labels
    if np.ndim(states):
        return distinct_texts("states", states)
    return np.arange(checks.whole_number("states", states, most=10**8))


def _action_labels(cells: np.ndarray, source: States | None) -> np.ndarray:
    """The actions of a problem, log or saved state, followed by any new ones in the cells."""
    if isinstance(source, str | PathLike):
        known = read_arrays(Path(source)).get(_ACTIONS)
    elif isinstance(source, Problem):
        known = source.labels.actions
    else:
        known = getattr(source, _ACTIONS, None)
    if known is None:
        return own_labels([cells])
    known, own = known.astype(str).astype(object), listed(cells)
    gaps = {*MISSING} - {"none"}
    others = [x for x in own[places_of(own, known) < 0] if x.casefold() not in gaps]
    if others and are_numbers_for(own_labels([cells]), known):
        return own_labels([cells])
    return np.concatenate([known, np.array(others, object)])


def _state_labels(sheet: Sheet, columns: list[str]) -> np.ndarray:
    """The states' labels. Likely typos are rejected, as they would pass for new states."""
    labels, seen = own_labels(list(map(sheet.text, columns))), dict[str, str]()
    cure = "or list every state's label as states="
    for label in labels if labels.dtype.kind != "i" else ():
        key = unicodedata.normalize("NFKC", label).casefold()
        if (other := seen.setdefault(key, label)) != label:
            raise ValueError(
                f"the states {other!r} and {label!r} may be one; spell them alike, {cure}"
            )
        if key in MISSING and key != "none":
            raise ValueError(f"{label!r} may be a state or a gap; empty its cells, {cure}")
    if seen and all(map(_DECIMAL.fullmatch, seen)) and any("." in x or "," in x for x in seen):
        raise ValueError(
            f"states such as {examples(labels)} may be observations; "
            f"pass those to Log.from_arrays, {cure}"
        )
    return labels


def _refuse_empty_rows(sheet: Sheet, columns: dict[str, Any]) -> None:
    """Reject an empty row within an episode, since it may or may not mark a gap."""
    goes_on = np.arange(len(sheet.rows)) < len(sheet.rows) - 1
    for name in {"terminated", "truncated"} & columns.keys():
        goes_on &= ~columns[name]
    if "episode" in columns:
        goes_on &= columns["episode"] == np.roll(columns["episode"], -1)
    for row in sheet.empty_rows[goes_on[np.searchsorted(sheet.rows, sheet.empty_rows) - 1]][:1]:
        raise ValueError(
            f"row {row} is empty, and may be a gap or nothing; remove it, "
            "or add a column next_state, step or episode"
        )
