"""Where the flow ẇ = Aw + b comes to rest when it is kept on the simplex."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def rest_point(matrix: jax.Array, offset: jax.Array, start: jax.Array) -> jax.Array:
    """The w with ⟨Aw + b, u − w⟩ ≤ 0 for every u on the simplex, or NaN if the flow never rests.

    There may be several if A is singular or not stable, so the flow is followed from `start`.
    """
    size = lax.stop_gradient(jnp.maximum(jnp.abs(matrix).sum(1).max(), jnp.abs(offset).max()))
    matrix, offset = (x / jnp.where(size > 0, size, 1) for x in (matrix, offset))
    weights, rested = _follow(*lax.stop_gradient((matrix, offset, start)))

    # One step of Newton's method within the face removes the last error, and has the derivative.
    face = _onto_face(weights > 0, matrix.dtype)
    least = 10 * jnp.finfo(matrix.dtype).eps
    inverse = jnp.linalg.pinv(
        lax.stop_gradient(face @ matrix @ face + jnp.eye(len(face)) - face), least
    )
    step = -face @ inverse @ face @ (matrix @ weights + offset)
    feasible = (weights + step >= 0).all()
    weights = weights + step - jnp.where(feasible, 0, lax.stop_gradient(step))
    return jnp.where(rested, weights, jnp.nan)


def _onto_face(free: jax.Array, dtype: Any) -> jax.Array:
    """The projection onto changes of the `free` weights that keep their sum."""
    mask = free.astype(dtype)
    return jnp.diag(mask) - jnp.outer(mask, mask) / mask.sum()


def _follow(matrix: jax.Array, offset: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Implicit Euler steps that keep growing, each within one face and as far as its edge."""
    count, rounding = len(start), jnp.finfo(matrix.dtype).eps

    def pushes(weights: jax.Array) -> jax.Array:
        slope, positive = matrix @ weights + offset, weights > 0
        push = slope - slope.mean(where=positive)
        return jnp.where(positive, push, jnp.maximum(push, 0))

    def rests(weights: jax.Array) -> jax.Array:
        return jnp.abs(pushes(weights)).max() <= 4 * rounding

    def advance(carry: Any) -> Any:
        weights, time, rounds = carry
        push = pushes(weights)
        entering = jnp.where(weights > 0, 0, push)
        free = (weights > 0) | ((jnp.arange(count) == entering.argmax()) & (entering > 0))
        face = _onto_face(free, matrix.dtype)
        within = face @ matrix @ face
        # A longer step than this could be drawn to a point that the flow runs away from.
        growth = jnp.linalg.eigvalsh(within + within.T)[-1]
        time = jnp.minimum(time, 1 / jnp.maximum(growth, 30 * rounding))
        step = face @ jnp.linalg.solve(jnp.eye(count) / time - within, face @ push)
        room = jnp.where(step < 0, weights / jnp.where(step < 0, -step, 1), jnp.inf)
        taken = jnp.minimum(room.min(), 1)
        weights = jnp.where(room <= taken, 0, jnp.maximum(weights + taken * step, 0))
        # A weight that was let in and turns back shows that the step was too long for this face.
        time *= jnp.where(taken == 1, 1.5, jnp.where(taken == 0, 0.5, 1))
        return weights / weights.sum(), time, rounds + 1

    def goes_on(carry: Any) -> jax.Array:
        return ~rests(carry[0]) & jnp.isfinite(carry[0]).all() & (carry[2] < 5000 + 50 * count)

    weights, *_ = lax.while_loop(goes_on, advance, (start, jnp.full((), 0.1, matrix.dtype), 0))
    return weights, jnp.abs(pushes(weights)).max() <= 100 * rounding
