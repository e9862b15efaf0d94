"""Mountain car on a grid of 17 positions × 13 velocities, plus a goal state."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from dualtd_jax.core import checks
from dualtd_jax.problems.problem import Problem
from dualtd_jax.problems.random_mdp import random_distributions

_POSITIONS = np.linspace(-1.2, 0.5, 18)  # the last is the goal
_VELOCITIES = np.linspace(-0.07, 0.07, 13)
_ACTIONS = 3
_GOAL = 17 * 13
_START = 7 * 13 + 6  # at −0.5, at rest


def mountain_car(
    seed: int = 0,
    policy: ArrayLike | None = None,
    goal: Literal["terminate", "restart"] = "terminate",
) -> Problem:
    """The paper's 222-state mountain car. State 13i + j has position i and velocity j.

    Args:
      seed: draws the policy from U(0, 1), normalised by row.
      policy: (222, 3), in place of the random one.
      goal: with "terminate", reaching the goal gives the reward 100 and ends the episode. With
        "restart", leaving the goal gives 100 and leads to the start. Every other reward is −1.

    >>> mountain_car(seed=0)
    Problem(states=222, actions=3)
    """
    if goal not in ("terminate", "restart"):
        raise ValueError(f"goal is {goal!r}; pass 'terminate' or 'restart'")
    rng = np.random.default_rng(checks.seed_number("seed", seed))
    states = np.arange(_GOAL + 1)
    if policy is None:
        policy = random_distributions(rng, len(states), _ACTIONS)

    transitions = np.zeros((len(states), _ACTIONS, len(states)))
    transitions[:_GOAL] = _moves()
    transitions[_GOAL, :, _START] = 1
    rewards = np.full(transitions.shape, -1.0)
    if goal == "terminate":
        rewards[:, :, _GOAL] = 100
    else:
        rewards[_GOAL] = 100
    terminal = (states == _GOAL) & (goal == "terminate")
    problem = Problem.from_arrays(
        transitions, rewards, policy, initial=states == _START, terminal=terminal
    )
    # Position runs to the right and velocity upward, with the goal beyond the last position.
    position, velocity = np.divmod(np.where(states == _GOAL, _GOAL + 6, states), 13)
    return problem.with_labels(positions=np.c_[12 - velocity, position])


def _moves() -> np.ndarray:
    """Next-state probabilities of every state but the goal, (221, 3, 222)."""
    position, velocity, push = np.meshgrid(_POSITIONS[:-1], _VELOCITIES, [-1, 0, 1], indexing="ij")
    velocity = np.clip(velocity + 0.001 * push - 0.0025 * np.cos(3 * position), -0.07, 0.07)
    position = np.clip(position + velocity, _POSITIONS[0], _POSITIONS[-1])
    velocity = np.where(position == _POSITIONS[0], 0, velocity)

    # One step is much shorter than a cell, so rounding to the nearest node would stop the car.
    spread = (
        _interpolation(position, _POSITIONS)[..., None]
        * _interpolation(velocity, _VELOCITIES)[..., None, :]
    )
    spread = spread.reshape(_GOAL, _ACTIONS, -1)
    return np.dstack([spread[..., :_GOAL], spread[..., _GOAL:].sum(-1)])


def _interpolation(points: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """The weights of linear interpolation, (..., nodes)."""
    return np.stack([np.interp(points, nodes, unit) for unit in np.eye(len(nodes))], axis=-1)
