"""Exact solutions by dynamic programming and linear algebra, and the paper's theory.

Results are returned in JAX's current precision.
"""

from dualtd_jax.exact.control import (
    action_values,
    pair_occupancy,
    policy_iteration,
    start_value,
    value_iteration,
)
from dualtd_jax.exact.iteration import Solution
from dualtd_jax.exact.limits import expected_update, fixed_point
from dualtd_jax.exact.solutions import (
    chain,
    discounted_sum,
    occupancy,
    state_distribution,
    successor_representation,
    values,
)
from dualtd_jax.exact.theory import (
    contraction,
    error_bound,
    projection,
    pseudo_norm,
    simplex_error_bound,
    td_operator,
)

__all__ = [
    "Solution",
    "action_values",
    "chain",
    "contraction",
    "discounted_sum",
    "error_bound",
    "expected_update",
    "fixed_point",
    "occupancy",
    "pair_occupancy",
    "policy_iteration",
    "projection",
    "pseudo_norm",
    "simplex_error_bound",
    "start_value",
    "state_distribution",
    "successor_representation",
    "td_operator",
    "value_iteration",
    "values",
]
