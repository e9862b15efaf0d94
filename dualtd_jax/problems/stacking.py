"""Padding problems to one shape, so that `jax.vmap` can map over them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np


def stacked(problems: Sequence[Any]) -> Any:
    kinds = {(problem.states, problem.actions, problem.hidden) for problem in problems}
    if len(kinds) != 1:
        listed = ", ".join(sorted({f"{x}{' with a hidden state' * x.hidden}" for x in problems}))
        raise ValueError(f"problems has {listed or 'none'}; pass some that are all of one kind")
    outcomes = max(len(problem.outcomes.state) for problem in problems)
    off_policy = any(problem.behavior is not None for problem in problems)

    def padded(problem: Any) -> Any:
        """Further outcomes repeat the last, and never happen."""
        more = 0, outcomes - len(problem.outcomes.state)
        listed = jax.tree.map(lambda column: np.pad(column, more, "edge"), problem.outcomes)
        listed = listed._replace(probability=np.pad(problem.outcomes.probability, more))
        behavior = problem.policy if off_policy and problem.behavior is None else problem.behavior
        return replace(problem, outcomes=listed, behavior=behavior)

    def joined(*arrays: np.ndarray) -> np.ndarray:
        """Only the samplers' cells still differ in number."""
        most = max(map(len, arrays))
        return np.stack([np.resize(array, (most, *array.shape[1:])) for array in arrays])

    return jax.tree.map(joined, *map(padded, problems))
