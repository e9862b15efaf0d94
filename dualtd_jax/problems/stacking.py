"""Padding problems to one shape, so that `jax.vmap` can map over them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import jax
import numpy as np

if TYPE_CHECKING:
    from dualtd_jax.problems.problem import Problem


def stacked(problems: Sequence["Problem"]) -> "Problem":
    kinds = {(problem.states, problem.actions, problem.hidden) for problem in problems}
    if len(kinds) != 1:
        listed = ", ".join(sorted({f"{x}{' with a hidden state' * x.hidden}" for x in problems}))
        raise ValueError(f"problems has {listed or 'none'}; pass some that are all of one kind")
    outcomes = max(len(problem.outcomes.state) for problem in problems)
    off_policy = any(problem.behavior is not None for problem in problems)

    def padded(problem: "Problem") -> "Problem":
        """Pad the outcomes with copies of the last one that have probability 0."""
        more = 0, outcomes - len(problem.outcomes.state)
        listed = jax.tree.map(lambda column: np.pad(column, more, "edge"), problem.outcomes)
        listed = listed._replace(probability=np.pad(problem.outcomes.probability, more))
        behavior = problem.policy if off_policy and problem.behavior is None else problem.behavior
        return replace(problem, outcomes=listed, behavior=behavior)

    def joined(*arrays: np.ndarray) -> np.ndarray:
        """Stack the leaves, of which only the samplers' cells still differ in length."""
        most = max(map(len, arrays))
        return np.stack([np.resize(array, (most, *array.shape[1:])) for array in arrays])

    return jax.tree.map(joined, *map(padded, problems))
