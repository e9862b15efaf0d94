"""Exact solutions and the paper's theory, in JAX's current precision."""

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
    "chain",
    "contraction",
    "discounted_sum",
    "error_bound",
    "expected_update",
    "fixed_point",
    "occupancy",
    "projection",
    "pseudo_norm",
    "simplex_error_bound",
    "state_distribution",
    "successor_representation",
    "td_operator",
    "values",
]
