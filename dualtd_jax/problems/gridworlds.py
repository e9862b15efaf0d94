"""Problems on a map, with the actions up, right, down and left."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from dualtd_jax.core import checks
from dualtd_jax.problems.problem import Problem

MOST_CELLS = 10**7
_MOVES = {"up": (-1, 0), "right": (0, 1), "down": (1, 0), "left": (0, -1)}
_FOUR_ROOMS = """
.....#.....
.....#.....
...........
.....#.....
.....#.....
#.####.....
.....###G##
.....#.....
.....#.....
...........
.....#.....
"""


def gridworld(
    plan: str | Sequence[str] | None = None,
    *,
    step_reward: float | None = None,
    goal_reward: float | None = None,
    slip: float | None = None,
    policy: ArrayLike | None = None,
) -> Problem:
    """Build a gridworld from a plan. Without one, it is Sutton and Barto's 5×5 example 3.5.

    The states are the cells that are not walls, numbered row by row. A move into a wall or off the
    map leaves the agent where it is.

    Args:
      plan: rows of "." (floor), "#" (wall), "S" (start) and "G" (goal, which terminates), as a list
        or as the lines of a string. Without an "S", episodes start anywhere on the floor.
      step_reward: the reward of each step. Default: −1.
      goal_reward: the reward of a step into a goal. Default: `step_reward`.
      slip: the probability of moving in one of the other three directions. Default: 0.
      policy: as in `Problem.from_arrays`.

    >>> gridworld(["S.#", "..G"], slip=0.1)
    Problem(states=5, actions=4)
    """
    if plan is None:
        if any(x is not None for x in (step_reward, goal_reward, slip)):
            raise ValueError("plan is missing; step_reward, goal_reward and slip need one")
        return _jumps(policy)
    cells = _cells(plan)
    kinds, (positions, targets) = cells[cells != "#"], _moves(cells != "#")
    step_reward = _number("step_reward", step_reward, -1)
    goal_reward, slip = _number("goal_reward", goal_reward, step_reward), _number("slip", slip, 0)
    checks.require(0 <= slip <= 1, "slip", slip, "pass a probability from 0 to 1")

    probabilities = np.where(np.eye(4), 1 - slip, slip / 3)
    state, action, direction = np.nonzero((kinds != "G")[:, None, None] & (probabilities > 0))
    next_state, starts = targets[state, direction], kinds == "S"
    problem = Problem.from_outcomes(
        *(state, action, next_state, probabilities[action, direction]),
        np.where(kinds[next_state] == "G", goal_reward, step_reward),
        policy=policy,
        initial=starts / starts.sum() if starts.any() else None,
        terminal=kinds == "G",
    )
    return problem.with_labels(actions=_MOVES, positions=positions)


def four_rooms(slip: float = 1 / 3, policy: ArrayLike | None = None) -> Problem:
    """The four rooms of Sutton, Precup and Singh (1999), with a reward of 1 in the east hallway.

    Reaching that hallway ends the episode.

    >>> four_rooms()
    Problem(states=104, actions=4)
    """
    return gridworld(_FOUR_ROOMS, step_reward=0, goal_reward=1, slip=slip, policy=policy)


def cliff_walking(policy: ArrayLike | None = None) -> Problem:
    """Sutton and Barto's cliff walking (example 6.6), with 4 × 12 cells numbered as in Gymnasium.

    Episodes start in cell 36 and end in cell 47. Each step has the reward −1, except that a step
    onto the cliff between those cells has −100 and leads back to the start.

    >>> cliff_walking()
    Problem(states=48, actions=4)
    """
    (positions, targets), cells = _moves(np.ones((4, 12), bool)), np.arange(48)
    falls, (state, action) = (targets > 36) & (targets < 47), np.divmod(np.arange(4 * 48), 4)
    problem = Problem.from_outcomes(
        *(state, action, np.where(falls, 36, targets).flat, 1, np.where(falls, -100, -1).flat),
        policy=policy,
        initial=cells == 36,
        terminal=cells == 47,
    )
    return problem.with_labels(actions=_MOVES, positions=positions)


def _jumps(policy: ArrayLike | None) -> Problem:
    """Example 3.5, in which two cells teleport the agent for the rewards 10 and 5."""
    positions, targets = _moves(np.ones((5, 5), bool))
    reward = -1.0 * (targets == np.arange(25)[:, None])
    targets[1], reward[1] = 21, 10
    targets[3], reward[3] = 13, 5
    state, action = np.divmod(np.arange(100), 4)
    problem = Problem.from_outcomes(state, action, targets.flat, 1, reward.flat, policy=policy)
    return problem.with_labels(actions=_MOVES, positions=positions)


def _moves(floor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each state's row and column, (S, 2), and its next state in each direction, (S, 4)."""
    positions, states = np.argwhere(floor), np.arange(floor.sum())
    numbers = np.full(np.add(floor.shape, 2), -1)
    numbers[1:-1, 1:-1][floor] = states
    targets = np.stack([numbers[tuple((positions + 1 + move).T)] for move in _MOVES.values()], 1)
    return positions, np.where(targets < 0, states[:, None], targets)


def _cells(plan: str | Sequence[str] | None) -> np.ndarray:
    rows = plan.split() if isinstance(plan, str) else plan
    if not isinstance(rows, list | tuple) or not all(isinstance(row, str) for row in rows):
        raise ValueError(f"plan is {plan!r}; pass rows of text, such as ['S.#', '..G']")
    if sum(map(len, rows)) > MOST_CELLS:
        raise ValueError(f"plan has over {MOST_CELLS:,} cells; pass a smaller one")
    for number, row in enumerate(rows, 1):
        if len(row) != len(rows[0]) or set(row) - set(".#SG"):
            raise ValueError(
                f"row {number} of plan is {row!r}; "
                f"give each row {len(rows[0])} of '.', '#', 'S' and 'G'"
            )
    cells = np.array([list(row) for row in rows], "U1")
    if not np.isin(cells, [".", "S"]).any():
        raise ValueError("plan has no floor; add a '.' or an 'S'")
    return cells


def _number(name: str, value: float | None, default: float) -> float:
    return default if value is None else checks.finite_number(name, value)
