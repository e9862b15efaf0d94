"""The equilibrium of the ODE ẇ = Aw + b, projected onto the probability simplex."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Carry = tuple[jax.Array, jax.Array, int]  # the weights, the time step and the number of steps


def rest_point(matrix: jax.Array, offset: jax.Array, start: jax.Array) -> jax.Array:
    """The w with ⟨Aw + b, u − w⟩ ≤ 0 for all u on the simplex, or NaN if the ODE never settles.

    There may be several if A is singular or unstable, so the ODE is integrated from `start`.
    """
    size = lax.stop_gradient(jnp.maximum(jnp.abs(matrix).sum(1).max(), jnp.abs(offset).max()))
    matrix, offset = (x / jnp.where(size > 0, size, 1) for x in (matrix, offset))
    weights, converged = _follow(*lax.stop_gradient((matrix, offset, start)))

    # One Newton step within the face removes the remaining error, and carries the derivative.
    face = _onto_face(weights > 0, matrix.dtype)
    least = 10 * jnp.finfo(matrix.dtype).eps
    inverse = jnp.linalg.pinv(
        lax.stop_gradient(face @ matrix @ face + jnp.eye(len(face)) - face), least
    )
    step = -face @ inverse @ face @ (matrix @ weights + offset)
    feasible = (weights + step >= 0).all()
    weights = weights + step - jnp.where(feasible, 0, lax.stop_gradient(step))
    return jnp.where(converged, weights, jnp.nan)


def _onto_face(free: jax.Array, dtype: np.dtype) -> jax.Array:
    """The projection onto changes of the `free` weights that keep their sum."""
    mask = free.astype(dtype)
    return jnp.diag(mask) - jnp.outer(mask, mask) / mask.sum()


def _follow(matrix: jax.Array, offset: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Integrate by implicit Euler steps of growing size, each confined to one face."""
    count, rounding = len(start), jnp.finfo(matrix.dtype).eps

    def velocity_at(weights: jax.Array) -> jax.Array:
        slope, positive = matrix @ weights + offset, weights > 0
        velocity = slope - slope.mean(where=positive)
        return jnp.where(positive, velocity, jnp.maximum(velocity, 0))

    def at_rest(weights: jax.Array) -> jax.Array:
        return jnp.abs(velocity_at(weights)).max() <= 4 * rounding

    def advance(carry: Carry) -> Carry:
        weights, time, rounds = carry
        velocity = velocity_at(weights)
        entering = jnp.where(weights > 0, 0, velocity)
        free = (weights > 0) | ((jnp.arange(count) == entering.argmax()) & (entering > 0))
        face = _onto_face(free, matrix.dtype)
        within = face @ matrix @ face
        # A longer implicit step could converge to an unstable equilibrium.
        growth = jnp.linalg.eigvalsh(within + within.T)[-1]
        time = jnp.minimum(time, 1 / jnp.maximum(growth, 30 * rounding))
        step = face @ jnp.linalg.solve(jnp.eye(count) / time - within, face @ velocity)
        room = jnp.where(step < 0, weights / jnp.where(step < 0, -step, 1), jnp.inf)
        taken = jnp.minimum(room.min(), 1)
        weights = jnp.where(room <= taken, 0, jnp.maximum(weights + taken * step, 0))
        # If a weight that just entered the face leaves it again, the step was too long.
        time *= jnp.where(taken == 1, 1.5, jnp.where(taken == 0, 0.5, 1))
        return weights / weights.sum(), time, rounds + 1

    def continues(carry: Carry) -> jax.Array:
        return ~at_rest(carry[0]) & jnp.isfinite(carry[0]).all() & (carry[2] < 5000 + 50 * count)

    weights, *_ = lax.while_loop(continues, advance, (start, jnp.full((), 0.1, matrix.dtype), 0))
    return weights, jnp.abs(velocity_at(weights)).max() <= 100 * rounding
