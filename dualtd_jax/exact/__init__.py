"""Exact solutions, in JAX's current precision."""

from dualtd_jax.exact.solutions import chain, discounted_sum, occupancy, state_distribution, values

__all__ = ["chain", "discounted_sum", "occupancy", "state_distribution", "values"]
