"""Loading problems, policies and features from CSV, .npy and .npz files."""

import inspect
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dualtd_jax.core import checks
from dualtd_jax.core.labelled import labelled, labels_of
from dualtd_jax.files.columns import Columns
from dualtd_jax.files.labels import examples, listed, numbered, places_of
from dualtd_jax.files.reading import read_arrays
from dualtd_jax.files.sheets import Sheet
from dualtd_jax.problems.outcomes import Outcomes
from dualtd_jax.problems.problem import Problem, require_problem
from dualtd_jax.sources.log import Log

# An array, the path of a file, or a mapping with the keys "file" and "columns".
ArrayOrFile = ArrayLike | PathLike[str] | Mapping[str, object] | None

_LABELS = {"state_labels": "states", "action_labels": "actions", "positions": "positions"}


def load_problem(
    path: str | PathLike[str],
    policy: ArrayOrFile = None,
    *,
    behavior: ArrayOrFile = None,
    initial: ArrayOrFile = None,
    terminal: ArrayLike | None = None,
    columns: Columns | None = None,
) -> Problem:
    """Load a problem from a CSV or an .npz file.

    A CSV has a row per outcome, with the columns `state`, `action`, `next_state`, `probability`,
    `reward` and optionally `terminated`, or their usual other names. An .npz file has arrays that
    are named like the arguments of `Problem.from_arrays` or of `Problem.from_outcomes`.

    Args:
      policy, behavior: arrays, or files as for `load_policy`.
      initial: an array, or a file with the columns `state` and `probability`.
      terminal: for a CSV, the labels of states that are terminal whatever its rows say.
      columns: maps the file's column names to those above, or to "ignore", as in
        `{"payoff": "reward"}`. For the other files, pass `policy={"file": path, "columns": ...}`.
    """
    with checks.naming(path := Path(path)):
        if not _holds_arrays(path, columns):
            problem = _from_sheet(path, initial, terminal, columns)
        elif terminal is None:
            problem = _from_arrays(read_arrays(path), initial)
        else:
            raise ValueError("terminal is for CSV; give an .npz file an array of that name")
    return with_files(problem, policy, behavior)


def with_files(
    problem: Problem,
    policy: ArrayOrFile = None,
    behavior: ArrayOrFile = None,
    initial: ArrayOrFile = None,
) -> Problem:
    """Like `Problem.with_policy`, but each argument may also be a file."""
    if policy is None and behavior is None and initial is None:
        return problem
    target, sampled = _policy(policy, problem), _policy(behavior, problem)
    return problem.with_policy(target, sampled, _initial(initial, problem.state_labels))


def load_policy(
    path: str | PathLike[str], problem: Problem, *, columns: Columns | None = None
) -> np.ndarray:
    """Load a policy, (S, A), from an .npy file or from a CSV that uses the problem's labels.

    The CSV has the columns `state`, `action` and, unless the policy is deterministic,
    `probability`; or `state` and a column of probabilities per action. `columns` is as in
    `load_problem`.
    """
    require_problem(problem)
    with checks.naming(path := Path(path)):
        if _holds_arrays(path, columns):
            return problem.with_policy(one_array(path), one_array(path)).policy
        actions = problem.action_labels
        sheet = Sheet(path, ["state"], ["action", "probability"], columns, actions.astype(str))
        sheet.keep(~problem.terminal[_known(sheet, "state", problem.state_labels)])
        state, policy = _known(sheet, "state", problem.state_labels), np.zeros(problem.policy.shape)
        if "action" in sheet:
            read: list[Any] = ["probability"] * ("probability" in sheet)
            action = _known(sheet, "action", actions)[None]
        else:
            if "probability" in sheet:
                sheet.release("probability")
            read = sheet.others()
            by_folded_name = {str(label).casefold(): str(label) for label in actions}
            if len(by_folded_name) < len(actions):  # two actions differ only in case
                by_folded_name = {}
            names = [by_folded_name.get(sheet.header[x].casefold(), sheet.header[x]) for x in read]
            action = places_of(names, actions)[:, None]
            for at in np.flatnonzero(action < 0)[:1]:
                name, known = sheet.header[read[at]], examples(actions)
                raise ValueError(f"the column {name!r} is not one of the actions {known}")
        np.add.at(policy, (state, action), _probabilities(sheet, read) if read else 1)
        policy[problem.terminal] = 1 / problem.actions
        sums = policy.sum(1)
        for wrong in np.flatnonzero(np.abs(sums - 1) > checks.ROW_SUM_TOLERANCE)[:1]:
            raise ValueError(
                f"the probabilities in state {str(problem.state_labels[wrong])!r} sum to "
                f"{sums[wrong]:.8g}; list every state that is not terminal, with a sum of 1"
            )
        return policy


def load_features(
    path: str | PathLike[str], problem: Problem | Log, *, columns: Columns | None = None
) -> np.ndarray:
    """Load features, (S, k), for the states of a problem or a log.

    The file is an .npy array, or a CSV with the column `state` and a column per feature. Terminal
    states may be left out of the CSV, and then get zeros. `columns` is as in `load_problem`.
    """
    if not hasattr(problem, "state_labels"):
        require_problem(problem)
    with checks.naming(path := Path(path)):
        states = problem.states or len(problem.state_labels)
        if _holds_arrays(path, columns):
            features = checks.finite_array("features", one_array(path))
            if features.shape[:1] == (len(problem.state_labels),) and features.ndim == 2:
                features = np.pad(features, ((0, states - len(features)), (0, 0)))
            shape = states, features.shape[-1] if features.ndim > 1 else 1
            checks.require_shape("features", features, shape, "a row per state")
            return labelled(features, labels_of(problem))
        sheet, labels = Sheet(path, ["state"], (), columns), problem.state_labels
        if isinstance(problem, Problem):
            state = _known(sheet, "state", labels)
        else:  # a log need not visit every state in the file
            state = places_of(sheet.labels("state"), labels)
        used = state >= 0
        first = np.isin(np.arange(len(state)), np.unique(state, return_index=True)[1])
        sheet.require(first | ~used, "state", "it has a row already, so remove one")
        absent = ~np.isin(np.arange(states), state) & ~problem.terminal
        for at in np.flatnonzero(absent)[:1]:
            raise ValueError(f"state {str(labels[at])!r} has no row; add one")
        if not (named := sheet.others()):
            raise ValueError("it has no features; add a named column for each")
        features = np.zeros((states, len(named)))
        features[state[used]] = sheet.numbers(named).T[used]
        return labelled(features, labels_of(problem))


def _from_sheet(
    path: Path, initial: ArrayOrFile, terminal: ArrayLike | None, columns: Columns | None
) -> Problem:
    sheet = Sheet(path, Outcomes._fields[:5], ["terminated"], columns)
    states = listed(sheet.labels("state"), sheet.labels("next_state"))
    actions = listed(sheet.labels("action"))
    probability, reward = sheet.numbers(["probability", "reward"], unbounded=["reward"])
    _require_probabilities(sheet, "probability", probability)
    if terminal is not None:
        names = [str(label) for label in np.atleast_1d(terminal)]
        places = places_of(names, states)
        checks.require(places >= 0, "terminal", names, f"pass labels such as {examples(states)}")
        terminal = np.isin(np.arange(len(states)), places)
    problem = Problem.from_outcomes(
        numbered(sheet, "state", states),
        numbered(sheet, "action", actions),
        numbered(sheet, "next_state", states),
        *(probability, reward, sheet.flags("terminated")),
        initial=_initial(initial, states),
        terminal=terminal,
        state_labels=states,
        action_labels=actions,
    )
    if initial is None and terminal is None:
        _refuse_a_terminal_start(sheet, problem)
    return problem


def _refuse_a_terminal_start(sheet: Sheet, problem: Problem) -> None:
    """Reject a table whose episodes end by returning to the start, which then looks terminal."""
    labels, outcomes = problem.state_labels, problem.outcomes
    first = places_of(sheet.text("state")[:1], labels)[0]
    if problem.terminal[first]:
        own = sheet.text("state") == sheet.text("state")[0]
        following = places_of(sheet.text("next_state")[own & ~sheet.flags("terminated")], labels)
        entered = outcomes.next_state[outcomes.next_state != outcomes.state]
        if len(np.setdiff1d(following[following != first], entered)):
            raise ValueError(
                f"state {labels[first]!r} comes first, but outcomes terminate into it; if episodes "
                "start there, give an initial distribution, and otherwise remove its rows"
            )


def _from_arrays(arrays: dict[str, Any], initial: ArrayOrFile) -> Problem:
    build: Any = Problem.from_outcomes if "next_state" in arrays else Problem.from_arrays
    parameters = inspect.signature(build).parameters
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in arrays:
            raise ValueError(f"it has the arrays {', '.join(arrays)} and no {name}; save that too")
    checks.require_known("array", arrays, [*parameters, *_LABELS])
    if (file := _file(initial)) and not _holds_arrays(*file):  # it needs the states' labels
        initial = _initial(initial, _from_arrays(dict(arrays), None).state_labels)
    if initial is not None:  # it affects which states are terminal
        arrays["initial"] = _initial(initial, np.arange(0))
    if "layout" in arrays:
        arrays["layout"] = str(arrays["layout"].astype(str))
    problem = build(**{name: arrays[name] for name in arrays if name in parameters})
    return problem.with_labels(**{key: arrays.get(name) for name, key in _LABELS.items()})


def _policy(policy: ArrayOrFile, problem: Problem) -> Any:
    return load_policy(file[0], problem, columns=file[1]) if (file := _file(policy)) else policy


def _initial(initial: ArrayOrFile, labels: np.ndarray) -> Any:
    if not (file := _file(initial)):
        return initial
    path, columns = file
    with checks.naming(path):
        if _holds_arrays(path, columns):
            return one_array(path)
        sheet = Sheet(path, ["state", "probability"], (), columns)
        (probability,) = _probabilities(sheet, ["probability"])
        return np.bincount(_known(sheet, "state", labels), probability, len(labels))


def _known(sheet: Sheet, column: str, labels: np.ndarray) -> np.ndarray:
    sheet.labels(column)
    return numbered(sheet, column, labels)


def _probabilities(sheet: Sheet, columns: Sequence[str | int]) -> np.ndarray:
    """Read probabilities, (columns, rows). An empty cell is 0, since sums are checked later."""
    table = np.nan_to_num(sheet.numbers(columns, missing=[""]))
    for column, numbers in zip(columns, table, strict=True):
        _require_probabilities(sheet, column, numbers)
    return table


def _require_probabilities(sheet: Sheet, column: str | int, numbers: np.ndarray) -> None:
    within = (numbers >= 0) & (numbers <= 1 + checks.ROW_SUM_TOLERANCE)
    sheet.require(within, column, "write a probability from 0 to 1")


def one_array(path: Path) -> np.ndarray:
    arrays = read_arrays(path)
    if len(arrays) != 1:
        raise ValueError(f"it holds {len(arrays)} arrays; save the one array with numpy.save")
    return next(iter(arrays.values()))


def _holds_arrays(path: Path, columns: Columns | None) -> bool:
    if (holds := path.suffix.lower() in (".npz", ".npy")) and columns:
        raise ValueError("columns is for CSV; remove it")
    return holds


def _file(given: object) -> tuple[Path, Columns | None] | None:
    """The path and column mapping if `given` names a file, or None if it is an array."""
    if isinstance(given, Mapping) and "file" in given:
        checks.require_known("key", given, ["file", "columns"])
        return Path(given["file"]), given.get("columns")
    return (Path(given), None) if isinstance(given, str | PathLike) else None
