"""Features for the primal form."""

from typing import Any

import numpy as np

from dualtd_jax import checks
from dualtd_jax.problems.problem import Problem, require_problem


def random(problem: Problem, k: int = 5, seed: int = 0) -> Any:
    """The paper's φ, (S, k): N(0, 1) entries, and zeros for terminal states."""
    require_problem(problem)
    # A stream of its own: the same seed also draws the problem's rewards.
    (rng,) = np.random.default_rng(checks.seed_number("seed", seed)).spawn(1)
    features = rng.standard_normal((problem.states, checks.whole_number("k", k)))
    return features * ~problem.terminal[:, None]
