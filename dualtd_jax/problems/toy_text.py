"""Reading the transition table of a Gymnasium toy-text environment."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

_START_NAMES = "initial_state_distrib", "isd"  # the second is from Gym's DiscreteEnv
Table = Mapping[int, Any] | Sequence[Any]  # P[state][action] is a list of outcomes


def read_model(env: object) -> tuple[np.ndarray, np.ndarray | None]:
    """The columns of `Outcomes`, and the states' positions on a map or None."""
    layers = _layers(env)
    owners = [layer for layer in layers if hasattr(layer, "P")]
    if not owners:
        raise ValueError(
            f"env is {env!r}, which has no table of outcomes; pass an environment with "
            "the table P, such as gymnasium.make('FrozenLake-v1')"
        )
    inner, rows = layers[-1], _rows(owners[0].P)
    if getattr(inner, "fickle_passenger", False):
        raise ValueError("env has a fickle_passenger, which its table leaves out; make it without")
    # A table describes its owner and everything inside that. A wrapper that only forwards the table
    # is not its owner.
    owner = [x for x in owners if x is owners[0] or np.array_equal(_rows(x.P), rows)][-1]
    _refuse_wrappers(layers[: layers.index(owner)])
    # FrozenLake has nrow and ncol, and CliffWalking has a shape. Taxi's states are not on a map.
    shape = (inner.nrow, inner.ncol) if hasattr(inner, "nrow") else getattr(inner, "shape", ())
    on_map = len(shape) == 2 and np.prod(shape) == len(owner.P)
    return rows.T, np.argwhere(np.ones(shape)) if on_map else None


def read_start(env: object) -> Any:
    """The start distribution of the outermost wrapper or environment that has one."""
    for layer in _layers(env):
        found = [x for name in _START_NAMES if (x := getattr(layer, name, None)) is not None]
        if found and not np.array_equal(found[0], found[-1]):
            raise ValueError(
                "env has an initial_state_distrib and an isd that differ; "
                "pass the right one as initial="
            )
        if found:
            return found[0]
    raise ValueError(
        "env has no initial_state_distrib or isd, so its start distribution is not known; "
        "pass initial=, a probability per state"
    )


def _layers(env: object) -> list[Any]:
    """The wrappers from the outside in, and then the environment itself."""
    layers, inner = [], getattr(env, "unwrapped", env)
    while env is not inner:
        layers.append(env)
        env = getattr(env, "env", inner)
    return [*layers, inner]


def _rows(table: Table) -> np.ndarray:
    rows = [
        (state, action, next_state, probability, reward, terminated)
        for state, choices in _numbered(table)
        for action, outcomes in _numbered(choices)
        for probability, next_state, reward, terminated in outcomes
    ]
    return np.array(rows, float)


def _numbered(table: Table) -> Iterable[tuple[int, Any]]:
    return table.items() if hasattr(table, "items") else enumerate(table)


def _refuse_wrappers(wrappers: list[object]) -> None:
    """Reject wrappers that change rewards or actions, since the table does not include that."""
    for wrapper in wrappers:
        kinds = type(wrapper).mro()
        if any(word in kind.__name__ for kind in kinds for word in ("Reward", "Action")):
            raise ValueError(
                f"env is wrapped in {type(wrapper).__name__}, whose changes are not in its table; "
                "remove the wrapper, or give it a table P of its own"
            )
