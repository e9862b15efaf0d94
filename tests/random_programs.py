"""Seeded random JAX programs, from the operations that the manual says are translated.

All that they compute is exact in float64, so that rounding cannot flip a comparison.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax


def tame(x):
    return jnp.round(jnp.clip(x, -8, 8) * 4) / 4


def index(x):
    """An index that may be negative or out of range."""
    return jnp.ravel(x)[-1].astype(jnp.int32)


def fitted(x, like):
    return (
        x
        if x.shape == like.shape
        else jnp.ravel(x)[jnp.arange(like.size) % x.size].reshape(like.shape)
    )


def halved_until_small(x, y):
    def halve(carry):
        return carry[0] + 1, carry[1] / 2, carry[2]

    count, small, _ = lax.while_loop(lambda c: abs(c[1]).max() > 1, halve, (0, x, y))
    return small + count


# Each takes a matrix or a vector x, another y of its shape, and any third array z.
OPERATIONS = [
    lambda x, y, z: x + y,
    lambda x, y, z: tame(x * y - z.sum()),
    lambda x, y, z: tame(x * z.ravel()[0]),
    lambda x, y, z: (x > y) * y + (z.max() > 0) * x,
    lambda x, y, z: jnp.where((x > 0) ^ ~(y <= 1), x, z.min()),
    lambda x, y, z: jnp.maximum(x, y) - jnp.sign(y),
    lambda x, y, z: tame(x / jnp.where(y > 0, 2, -4)),
    lambda x, y, z: x % 3 + y // 2,
    lambda x, y, z: (x.astype(int) // y.astype(int) + (x.astype(int) >> 1)).astype(float),
    lambda x, y, z: (x > 0).sum(0, keepdims=True) + (y != 0).all(-1, keepdims=True) + 0.0,
    lambda x, y, z: x * np.arange(x.shape[-1]),
    lambda x, y, z: x.T,
    lambda x, y, z: x[::-1] + y[..., ::-1],
    lambda x, y, z: x[..., ::2],
    lambda x, y, z: x.reshape(x.shape[::-1]),
    lambda x, y, z: jnp.roll(jnp.stack([x, y]), 1, 0)[0] - y[::-1],
    lambda x, y, z: jnp.concatenate([x[:2], y[-2:]]),
    lambda x, y, z: jnp.stack([x.ravel()[:9], y.ravel()[:9]], 1),
    lambda x, y, z: tame(jnp.outer(x.ravel()[:3], z.ravel()[-20:])),
    lambda x, y, z: tame(jnp.atleast_1d(x @ y.T)),
    lambda x, y, z: jnp.atleast_1d(x.sum(0) + y.max(0)),
    lambda x, y, z: x - x.min(-1, keepdims=True),
    lambda x, y, z: x[index(z)] + y,
    lambda x, y, z: x[..., y.ravel()[:5].astype(int)],
    lambda x, y, z: jnp.take(x, y.ravel()[:3].astype(int), 0, fill_value=1),
    lambda x, y, z: x.at[index(z)].set(y[index(y)]),
    lambda x, y, z: x.at[..., index(z)].add(z.sum()),
    lambda x, y, z: x.at[z.ravel()[:3].astype(int)].add(y[0]),
    lambda x, y, z: x.at[index(z)].multiply(2, mode="clip").at[0].set(x[-1]),
    lambda x, y, z: lax.dynamic_update_slice_in_dim(x, y[:2], index(z), 0),
    lambda x, y, z: lax.dynamic_slice_in_dim(x, index(z), min(2, len(x))),
    lambda x, y, z: lax.cond(z.sum() > 0, lambda: x.at[0].add(1), lambda: y),
    lambda x, y, z: lax.cond(z.sum() > 0, lambda x: x, lambda x: x, x),
    lambda x, y, z: lax.switch(index(z), [jnp.negative, lambda x: x, lambda x: x - y], x),
    lambda x, y, z: halved_until_small(x, y),
    lambda x, y, z: x.argmax(-1, keepdims=True) + y.argmin(0, keepdims=True) + 0.0,
    lambda x, y, z: tame(x.cumsum(-1) - lax.cummax(y, 0, reverse=True)),
    lambda x, y, z: lax.pad(x, z.min(), [(1, -1, 0)] * x.ndim),
    lambda x, y, z: lax.scan(lambda c, row: (tame(c + row), c - z.max()), y[0], x)[1],
    lambda x, y, z: lax.fori_loop(0, 3, lambda i, x: x.at[i].add(y[i])[::-1], x),
]


def random_program(seed, length=12):
    """A function from arrays to others of their shapes, and those shapes."""
    draw = np.random.default_rng(seed)
    rows, columns = draw.choice([1, 2, 3, 8, 17, 40], 2)
    shapes = [(rows, columns), (columns,), (rows,)]
    choices = draw.integers(2**30, size=(length, 4))
    captured = [x[0] for x in arguments_for(shapes[:2], 1, seed)]  # the same in every lane
    unchanged = draw.random(len(shapes)) < 0.2

    def program(*arguments):
        made = [*map(jnp.asarray, captured), *arguments]
        for operation, *picks in choices:
            x, y, z = (made[pick % len(made)] for pick in picks)
            made.append(OPERATIONS[operation % len(OPERATIONS)](x, fitted(y, x), z))
        results = []
        for argument, keep in zip(arguments, unchanged, strict=True):
            alike = [x for x in made if x.shape == argument.shape]
            results.append(
                alike[-1] if keep else alike[-1] + fitted(made[-1 - len(results)], argument)
            )
        return tuple(results)

    return program, shapes


def arguments_for(shapes, runs, seed):
    draw = np.random.default_rng(seed)
    return [draw.integers(-16, 17, (runs, *shape)) / 4 for shape in shapes]
