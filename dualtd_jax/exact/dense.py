"""Solving x = b + Px in JAX, for a dense matrix P whose rows sum to 1 or less."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import lu_factor, lu_solve

from dualtd_jax.exact.linear import tilt


@partial(jax.jit, static_argnames="refined")
def solve(matrix: jax.Array, rhs: jax.Array, refined: bool = False) -> jax.Array:
    """Solve for x, (S, n), with each column of `rhs` as b.

    A state's x is unaffected, even through rounding, by the b of states that it never reaches.
    `refined` adds a step of iterative refinement, so that whole numbers come out exactly.
    """
    system, scales = jnp.eye(len(matrix)) - matrix, tilt(len(matrix))[:, None]
    tilted = system * scales.T
    factors = lu_factor(lax.stop_gradient(tilted).T)

    def solved(rhs: jax.Array) -> jax.Array:
        return scales * lax.custom_linear_solve(
            partial(jnp.matmul, tilted, precision="highest"),
            rhs,
            solve=lambda _, rhs: lu_solve(factors, rhs, trans=1),
            transpose_solve=lambda _, rhs: lu_solve(factors, rhs),
        )

    x = solved(rhs)
    if not refined:
        return x
    return x + lax.stop_gradient(solved(rhs - jnp.matmul(system, x, precision="highest")))
