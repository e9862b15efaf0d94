"""Four classic control tasks. Stored results know each by its name, so change that with its steps.

They draw with our own generator, whose numbers depend on neither JAX's version nor its precision.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.core import bits, checks
from dualtd_jax.sources.environment import Environment


def mountain_car() -> Environment:
    """Example 10.1 of Sutton and Barto (2018): rock an underpowered car out of a valley.

    It observes position and velocity, and starts at rest in [−0.6, −0.4]. The actions push left,
    not at all, and right. Each step pays −1, until the position reaches 0.5.

    >>> car = mountain_car()
    >>> world, observation = car.reset(jax.random.key(0))
    >>> world, observation, reward, terminated = car.step(jax.random.key(1), world, 2)
    >>> observation.shape, reward, bool(terminated)
    ((2,), -1.0, False)
    """

    def reset(key: jax.Array) -> tuple[Any, ...]:
        state = jnp.stack([0.2 * _uniform(key, 1)[0] - 0.6, 0.0])
        return state, state

    def step(key: jax.Array, state: jax.Array, action: jax.Array) -> tuple[Any, ...]:
        x, v = state
        v = jnp.clip(v + 0.001 * (action - 1) - 0.0025 * jnp.cos(3 * x), -0.07, 0.07)
        x = jnp.clip(x + v, -1.2, 0.5)
        state = jnp.stack([x, jnp.where(x <= -1.2, 0, v)])
        return state, state, -1.0, x >= 0.5

    return Environment(reset, step, 3, [-1.2, -0.07], [0.5, 0.07], name="mountain_car()")


def cart_pole() -> Environment:
    """Gymnasium's CartPole-v1, without its time limit: balance a pole by pushing left or right.

    It observes the cart's position and velocity, and the pole's angle and angular velocity. Each
    step pays 1, until the position passes ±2.4 or the angle ±12°. The velocities have no limits;
    `low` and `high` give them ±3 and ±3.5.
    """
    high = np.array([2.4, 3, np.radians(12), 3.5])

    def reset(key: jax.Array) -> tuple[Any, ...]:
        state = 0.1 * _uniform(key, 4) - 0.05
        return state, state

    def step(key: jax.Array, state: jax.Array, action: jax.Array) -> tuple[Any, ...]:
        _, v, angle, spin = state
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        # The cart weighs 1 and the pole 0.1. The pole's centre is 0.5 from its hinge.
        push = (20.0 * action - 10 + 0.05 * spin**2 * sin) / 1.1
        turn = (9.8 * sin - cos * push) / (2 / 3 - 0.05 / 1.1 * cos**2)
        state += 0.02 * jnp.stack([v, push - 0.05 / 1.1 * turn * cos, spin, turn])
        return state, state, 1.0, (abs(state[0]) > 2.4) | (abs(state[2]) > np.pi / 15)

    return Environment(reset, step, 2, -high, high, name="cart_pole()")


def acrobot(angles: bool = False) -> Environment:
    """Gymnasium's Acrobot-v1, without its time limit: swing a two-link arm up by its elbow.

    The actions are the torques −1, 0 and 1. Each step pays −1, except the last, which lifts the
    tip one link's length above the shoulder.

    Args:
      angles: whether it observes the two angles themselves, which suits tile coding, in place of
        the cosine and sine of each. The two angular velocities follow.
    """
    if angles not in (True, False):
        raise ValueError(f"angles is {angles!r}; pass true or false")
    fastest = 4 * np.pi, 9 * np.pi

    def observed(state: jax.Array) -> jax.Array:
        waves = [wave(angle) for angle in state[:2] for wave in (jnp.cos, jnp.sin)]
        return state if angles else jnp.stack([*waves, *state[2:]])

    def reset(key: jax.Array) -> tuple[Any, ...]:
        state = 0.2 * _uniform(key, 4) - 0.1
        return state, observed(state)

    def step(key: jax.Array, state: jax.Array, action: jax.Array) -> tuple[Any, ...]:
        slopes = [_acrobot_slope(state, action - 1)]
        for time in 0.1, 0.1, 0.2:  # the classic Runge–Kutta method, over 0.2 s
            slopes.append(_acrobot_slope(state + time * slopes[-1], action - 1))
        state += 0.2 / 6 * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3])
        shoulder, elbow = (x - 2 * np.pi * jnp.floor(x / (2 * np.pi) + 0.5) for x in state[:2])
        spins = (jnp.clip(x, -most, most) for x, most in zip(state[2:], fastest, strict=True))
        state = jnp.stack([shoulder, elbow, *spins])
        is_up = jnp.cos(shoulder) + jnp.cos(shoulder + elbow) < -1
        return state, observed(state), is_up - 1.0, is_up

    high = np.array([*([np.pi] * 2 if angles else [1] * 4), *fastest])
    return Environment(reset, step, 3, -high, high, name=f"acrobot(angles={bool(angles)})")


def _acrobot_slope(state: jax.Array, torque: jax.Array) -> jax.Array:
    """For two links of unit mass, length and inertia, whose centres of mass are halfway along."""
    shoulder, elbow, first, second = state
    sin, cos = jnp.sin(elbow), jnp.cos(elbow)
    inertia, coupling = 3.5 + cos, 1.25 + 0.5 * cos
    weight = 4.9 * jnp.sin(shoulder + elbow)
    on_shoulder = 14.7 * jnp.sin(shoulder) + weight - sin * second * (0.5 * second + first)
    on_elbow = torque - weight - 0.5 * sin * first**2
    turn = (inertia * on_elbow + coupling * on_shoulder) / (1.25 * inertia - coupling**2)
    return jnp.stack([first, second, -(coupling * turn + on_shoulder) / inertia, turn])


def puddle_world(noise: float = 0.01) -> Environment:
    """Cross the unit square to the corner where x + y ≥ 1.9, around two puddles.

    It starts anywhere else, uniformly. The actions move 0.05 left, right, down and up. A step pays
    −1, and −400 times how far it ends inside each puddle. The puddles reach 0.1 from the segments
    (0.1, 0.75)–(0.45, 0.75) and (0.45, 0.4)–(0.45, 0.8).

    Args:
      noise: the standard deviation of the Gaussian noise on both coordinates of each move.
    """
    noise = checks.finite_number("noise", noise)
    checks.require(noise >= 0, "noise", noise, "pass 0 or more")

    def reset(key: jax.Array) -> tuple[Any, ...]:
        tries = _uniform(key, 8).reshape(4, 2)  # All four fall in the goal once in 10⁹ episodes.
        state = tries[0]
        for other in tries[1:]:
            state = jnp.where(state.sum() >= 1.9, other, state)
        return state, state

    def step(key: jax.Array, state: jax.Array, action: jax.Array) -> tuple[Any, ...]:
        move = 0.1 * (action & 1) - 0.05
        state += jnp.where(jnp.arange(2) == action >> 1, move, 0)
        if noise:  # the Box–Muller transform
            size, turn = _uniform(key, 2)
            direction = jnp.stack([jnp.cos(2 * np.pi * turn), jnp.sin(2 * np.pi * turn)])
            state += noise * jnp.sqrt(-2 * jnp.log(size)) * direction
        x, y = state = jnp.clip(state, 0, 1)
        gaps = (x - jnp.clip(x, 0.1, 0.45), y - 0.75), (x - 0.45, y - jnp.clip(y, 0.4, 0.8))
        depth = sum(jnp.maximum(0.1 - jnp.sqrt(a * a + b * b), 0) for a, b in gaps)
        return state, state, -1 - 400 * depth, x + y >= 1.9

    return Environment(reset, step, 4, 0, 1, name=f"puddle_world(noise={noise})")


def _uniform(key: jax.Array, count: int) -> jax.Array:
    first, second = jax.random.key_data(key)[:2]
    return bits.uniform((first, second), jnp.arange(count))
