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
    product = partial(jnp.matmul, system, precision="highest")
    factors = lu_factor(scales * lax.stop_gradient(system).T)

    def forward(product: partial[jax.Array], sides: jax.Array) -> jax.Array:
        x = scales * lu_solve(factors, sides, trans=1)
        return x + scales * lu_solve(factors, sides - product(x), trans=1) if refined else x

    return lax.custom_linear_solve(
        product, sides, forward, lambda _, sides: lu_solve(factors, scales * sides)
    )
