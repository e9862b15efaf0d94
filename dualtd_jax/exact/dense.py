"""Solving x = b + Px in JAX, for a dense matrix P whose rows sum to 1 or less."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import lu_factor, lu_solve

from dualtd_jax.exact.linear import tilt


@partial(jax.jit, static_argnames="refined")
def solve(moves: jax.Array, sides: jax.Array, refined: bool = False) -> jax.Array:
    """x for each column b of `sides`, (S, n). No state sees the b of one that it never reaches.

    A `refined` x takes a second pass for its last digits, so that a whole number comes out whole.
    """
    system, scales = jnp.eye(len(moves)) - moves, tilt(len(moves))[:, None]
    tilted = system * scales.T
    factors = lu_factor(lax.stop_gradient(tilted).T)

    def solved(sides: jax.Array) -> jax.Array:
        return scales * lax.custom_linear_solve(
            partial(jnp.matmul, tilted, precision="highest"),
            sides,
            solve=lambda _, sides: lu_solve(factors, sides, trans=1),
            transpose_solve=lambda _, sides: lu_solve(factors, sides),
        )

    x = solved(sides)
    if not refined:
        return x
    return x + lax.stop_gradient(solved(sides - jnp.matmul(system, x, precision="highest")))
