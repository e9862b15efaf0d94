"""Problems, policies and features from files."""

import inspect
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from dualtd_jax import checks
from dualtd_jax.files.labels import examples, listed, numbered, places_of
from dualtd_jax.files.reading import read_arrays
from dualtd_jax.files.sheets import Sheet
from dualtd_jax.problems.outcomes import Outcomes
from dualtd_jax.problems.problem import Problem, require_problem

_LABELS = {"state_labels": "states", "action_labels": "actions", "positions": "positions"}


def load_problem(
    path: str | PathLike[str],
    policy: Any = None,
    *,
    behavior: Any = None,
    initial: Any = None,
    terminal: Any = None,
) -> Problem:
    """A problem from a CSV or an .npz file.

    A CSV has a row per outcome, with the columns `state`, `action`, `next_state`, `probability`,
    `reward` and optionally `terminated`. An .npz file has arrays that are named like the arguments
    of `Problem.from_arrays` or of `Problem.from_outcomes`.

    Args:
      policy, behavior: arrays, or files as for `load_policy`.
      initial: an array, or a file with the columns `state` and `probability`.
      terminal: for a CSV, the labels of states that are terminal whatever its rows say.
    """
    with checks.naming(path := Path(path)):
        if not _holds_arrays(path):
            problem = _from_sheet(path, initial, terminal)
        elif terminal is None:
            problem = _from_arrays(read_arrays(path), initial)
        else:
            raise ValueError("terminal is for CSV; give an .npz file an array of that name")
    return with_files(problem, policy, behavior)


def with_files(
    problem: Problem, policy: Any = None, behavior: Any = None, initial: Any = None
) -> Problem:
    """`Problem.with_policy`, for arrays or files."""
    if policy is None and behavior is None and initial is None:
        return problem
    policies = (load_policy(x, problem) if _is_path(x) else x for x in (policy, behavior))
    return problem.with_policy(*policies, initial=_initial(initial, problem.state_labels))  # type: ignore[misc]


def load_policy(path: str | PathLike[str], problem: Problem) -> np.ndarray:
    """A policy, (S, A), from an .npy file or from a CSV with the problem's labels.

    The CSV has the columns `state`, `action` and, unless the policy is deterministic,
    `probability`; or `state` and a column of probabilities per action.
    """
    require_problem(problem)
    with checks.naming(path := Path(path)):
        if _holds_arrays(path):
            return problem.with_policy(one_array(path), one_array(path)).policy
        sheet, actions = Sheet(path, ["state"], ["action", "probability"]), problem.action_labels
        sheet.keep(~problem.terminal[_known(sheet, "state", problem.state_labels)])
        state, policy = _known(sheet, "state", problem.state_labels), np.zeros(problem.policy.shape)
        if "action" in sheet:
            columns: list[Any] = ["probability"] * ("probability" in sheet)
            action = _known(sheet, "action", actions)[None]
        else:
            columns = sheet.others("state")
            spelled = {str(label).casefold(): str(label) for label in actions}
            if len(spelled) < len(actions):  # then case matters
                spelled = {}
            names = [spelled.get(sheet.header[x].casefold(), sheet.header[x]) for x in columns]
            action = places_of(names, actions)[:, None]
            for at in np.flatnonzero(action < 0)[:1]:
                name = sheet.header[columns[at]]
                raise ValueError(
                    f"the column {name!r} is not one of the actions {examples(actions)}"
                )
        np.add.at(policy, (state, action), _probabilities(sheet, columns) if columns else 1)
        policy[problem.terminal] = 1 / problem.actions
        sums = policy.sum(1)
        for wrong in np.flatnonzero(np.abs(sums - 1) > checks.ROW_SUM_TOLERANCE)[:1]:
            raise ValueError(
                f"the probabilities in state {str(problem.state_labels[wrong])!r} sum to "
                f"{sums[wrong]:.8g}; list every state that is not terminal, with a sum of 1"
            )
        return policy


def load_features(path: str | PathLike[str], problem: Any) -> np.ndarray:
    """Features, (S, k), for the states of a problem or a log.

    The file is an .npy array, or a CSV with the column `state` and a column per feature. Terminal
    states may be left out of the CSV, and then get zeros.
    """
    if not hasattr(problem, "state_labels"):
        require_problem(problem)
    with checks.naming(path := Path(path)):
        if _holds_arrays(path):
            features = checks.finite_array("features", one_array(path))
            if features.shape[:1] == (len(problem.state_labels),) and features.ndim == 2:
                features = np.pad(features, ((0, problem.states - len(features)), (0, 0)))
            shape = problem.states, features.shape[-1] if features.ndim > 1 else 1
            checks.require_shape("features", features, shape, "a row per state")
            return features
        sheet, labels = Sheet(path, ["state"]), problem.state_labels
        # A log need not visit every state that the file has.
        in_problem = isinstance(problem, Problem)
        state = (
            _known(sheet, "state", labels)
            if in_problem
            else places_of(sheet.labels("state"), labels)
        )
        used = state >= 0
        first = np.isin(np.arange(len(state)), np.unique(state, return_index=True)[1])
        sheet.require(first | ~used, "state", "it has a row already, so remove one")
        absent = ~np.isin(np.arange(problem.states), state) & ~problem.terminal
        for at in np.flatnonzero(absent)[:1]:
            raise ValueError(f"state {str(labels[at])!r} has no row; add one")
        if not (columns := sheet.others("state")):
            raise ValueError("it has no features; add a named column for each")
        features = np.zeros((problem.states, len(columns)))
        features[state[used]] = sheet.numbers(columns).T[used]
        return features


def _from_sheet(path: Path, initial: Any, terminal: Any) -> Problem:
    sheet = Sheet(path, Outcomes._fields[:5], ["terminated"])
    states = listed(sheet.labels("state"), sheet.labels("next_state"))
    actions = listed(sheet.labels("action"))
    probability, reward = sheet.numbers(["probability", "reward"])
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
    """A table may end its episodes with a step back to its start, which then looks like a goal."""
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


def _from_arrays(arrays: dict[str, Any], initial: Any) -> Problem:
    build: Any = Problem.from_outcomes if "next_state" in arrays else Problem.from_arrays
    parameters = inspect.signature(build).parameters
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in arrays:
            raise ValueError(f"it has the arrays {', '.join(arrays)} and no {name}; save that too")
    checks.require_known("array", arrays, [*parameters, *_LABELS])
    if _is_path(initial) and not _holds_arrays(Path(initial)):  # it needs the states' labels
        initial = _initial(initial, _from_arrays(dict(arrays), None).state_labels)
    if initial is not None:  # which states are terminal depends on it
        arrays["initial"] = _initial(initial, np.arange(0))
    if "layout" in arrays:
        arrays["layout"] = str(arrays["layout"].astype(str))
    problem = build(**{name: arrays[name] for name in arrays if name in parameters})
    return problem.with_labels(**{key: arrays.get(name) for name, key in _LABELS.items()})


def _initial(initial: Any, labels: np.ndarray) -> Any:
    if not _is_path(initial):
        return initial
    with checks.naming(path := Path(initial)):
        if _holds_arrays(path):
            return one_array(path)
        sheet = Sheet(path, ["state", "probability"])
        (probability,) = _probabilities(sheet, ["probability"])
        return np.bincount(_known(sheet, "state", labels), probability, len(labels))


def _known(sheet: Sheet, column: str, labels: np.ndarray) -> np.ndarray:
    sheet.labels(column)
    return numbered(sheet, column, labels)


def _probabilities(sheet: Sheet, columns: list[Any]) -> np.ndarray:
    """(columns, rows). As they must sum to 1, an empty cell can safely be 0."""
    table = np.nan_to_num(sheet.numbers(columns, missing=[""]))
    for column, numbers in zip(columns, table, strict=True):
        _require_probabilities(sheet, column, numbers)
    return table


def _require_probabilities(sheet: Sheet, column: Any, numbers: np.ndarray) -> None:
    within = (numbers >= 0) & (numbers <= 1 + checks.ROW_SUM_TOLERANCE)
    sheet.require(within, column, "write a probability from 0 to 1")


def one_array(path: Path) -> np.ndarray:
    arrays = read_arrays(path)
    if len(arrays) != 1:
        raise ValueError(f"it holds {len(arrays)} arrays; save the one array with numpy.save")
    return next(iter(arrays.values()))


def _holds_arrays(path: Path) -> bool:
    return path.suffix.lower() in (".npz", ".npy")


def _is_path(value: Any) -> bool:
    return isinstance(value, str | PathLike)
