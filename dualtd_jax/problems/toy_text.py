"""Reading the table of one of Gymnasium's toy-text environments."""

from typing import Any

import numpy as np


def read_model(env: Any) -> tuple[Any, Any, Any]:
    """The columns of `Outcomes`, the start distribution, and the states' positions or None."""
    inner = getattr(env, "unwrapped", None)
    if inner is None or not hasattr(inner, "P"):
        raise ValueError(
            f"env is {env!r}, which has no table of outcomes; pass an environment with "
            "env.unwrapped.P, such as gymnasium.make('FrozenLake-v1')"
        )
    if getattr(inner, "fickle_passenger", False):
        raise ValueError("env has a fickle_passenger, which its table leaves out; make it without")
    _refuse_wrappers(env, inner)
    rows = [
        (state, action, next_state, probability, reward, terminated)
        for state, choices in _numbered(inner.P)
        for action, outcomes in _numbered(choices)
        for probability, next_state, reward, terminated in outcomes
    ]
    # FrozenLake has nrow and ncol, and CliffWalking a shape. Taxi has four numbers to a state.
    shape = (inner.nrow, inner.ncol) if hasattr(inner, "nrow") else getattr(inner, "shape", ())
    on_map = len(shape) == 2 and np.prod(shape) == len(inner.P)
    positions = np.argwhere(np.ones(shape)) if on_map else None
    return np.array(rows, float).T, getattr(inner, "initial_state_distrib", None), positions


def _numbered(table: Any) -> Any:
    return table.items() if hasattr(table, "items") else enumerate(table)


def _refuse_wrappers(env: Any, inner: Any) -> None:
    """The table says nothing of what a wrapper does to rewards or actions."""
    while env is not inner and hasattr(env, "env"):
        if any(word in kind.__name__ for kind in type(env).mro() for word in ("Reward", "Action")):
            raise ValueError(
                f"env is wrapped in {type(env).__name__}, whose changes are not in its table; "
                "remove the wrapper, or change the table and use Problem.from_outcomes"
            )
        env = env.env
