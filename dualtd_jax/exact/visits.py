"""The distribution of states within an episode, in float64 on the host."""

from typing import Any, NamedTuple

import numpy as np

from dualtd_jax.exact import linear
from dualtd_jax.exact.moves import Matrix, chances, continuing, matrix
from dualtd_jax.problems.problem import Problem
from dualtd_jax.problems.reachability import reachable

MOST_SQUARED_STATES = 8192
_FIRST_STEPS = 128
_LONG_EPISODE = 10_000
_UNCHANGED = 4e-15  # a few roundings
# Work is counted in multiplications by an entry of a sparse matrix: about 1e9 a second.
_MOST_WORK, _MOST_WORK_TO_SETTLE = 2e11, 2e10


class Walk(NamedTuple):
    """A partial sum of visit counts. `steps` more steps of `moves` from `current` remain."""

    visits: Any
    current: Any
    moves: Any
    steps: int

    def halved(self) -> "Walk":
        """Halve the steps left by squaring the matrix, which may be NumPy's, SciPy's or JAX's."""
        visits, current, moves, steps = self
        if steps % 2:
            visits, current = visits + current, current @ moves
        square = moves @ moves
        square = square * (1 / square.sum(axis=1))[:, None]  # or rounding errors would compound
        return Walk(visits, current + current @ moves, square, steps // 2)


def shares(problem: Problem, steps: int) -> np.ndarray:
    """The fraction of steps in each state, in episodes of at most `steps` steps. NaN on failure."""
    live, start = ~np.asarray(problem.terminal), np.asarray(problem.initial, np.float64)
    moves = matrix(problem, chances(problem, sampled=True))
    walk = _advance(Walk(np.zeros_like(start), start, moves, steps), live, _FIRST_STEPS)
    if walk.steps > _LONG_EPISODE:
        walk = _to_termination(walk, problem)
    if walk.steps:
        walk = _shortened(walk)
        work = _work(walk.moves)
        most = walk.steps if walk.steps * work <= _MOST_WORK else _MOST_WORK_TO_SETTLE // work
        walk = _advance(walk, live, most)
    visits = walk.visits * (np.nan if walk.steps else live)
    return visits / visits.sum()


def require_settled(distribution: np.ndarray, steps: int) -> np.ndarray:
    if np.isnan(distribution).any():
        raise ValueError(
            f"max_steps is {steps}; this problem mixes too slowly for its state distribution to "
            "be followed that far, so lower max_steps"
        )
    return distribution


def _advance(walk: Walk, live: np.ndarray, most: float) -> Walk:
    """Take up to `most` steps, and skip ahead once the distribution repeats up to a factor."""
    visits, current, moves, steps = walk
    backward, taken = moves.T, 0
    current = current * live
    while steps and taken < most:
        # Compare with a fixed distribution over ever longer windows, which detects any period.
        anchor, mass, window = current, current.sum(), np.zeros_like(current)
        if mass * steps <= _UNCHANGED * visits.sum():
            return Walk(visits, current, moves, 0)
        for period in range(1, min(taken // 8 + 1, steps) + 1):
            window += current
            current = (backward @ current) * live
            steps, taken, ratio = steps - 1, taken + 1, current.sum() / mass
            if np.abs(current - ratio * anchor).sum() <= _UNCHANGED * ratio * mass:
                repeats, steps = divmod(steps, period)
                window *= _geometric(ratio, repeats + 1)
                current *= ratio**repeats
                break
        visits = visits + window
    return Walk(visits, current, moves, steps)


def _geometric(ratio: float, terms: int) -> float:
    """1 + ratio + ratio² + …"""
    with np.errstate(divide="ignore"):
        return terms if ratio == 1 else np.expm1(terms * np.log(ratio)) / (ratio - 1)


def _to_termination(walk: Walk, problem: Problem) -> Walk:
    """Finish with one linear solve, if episodes almost surely terminate within the steps left."""
    visited, (tails, heads) = np.asarray(problem.reachable), walk.moves.nonzero()
    if not reachable(np.asarray(problem.terminal), heads, tails)[visited].all():
        return walk
    moves, undiscounted = continuing(problem, ~visited, sampled=True), np.ones(1)
    horizon = linear.solve(moves, undiscounted, np.ones((1, problem.states)))
    # By Markov's inequality, each e × horizon steps leave at most 1/e of the episodes running.
    if not np.all((horizon > 0) & (100 * horizon <= walk.steps)):
        return walk
    backward = moves.T if isinstance(moves, np.ndarray) else moves.T.tocsr()
    rest = linear.solve(backward, undiscounted, walk.current[None]).ravel()
    return walk._replace(visits=walk.visits + np.maximum(rest, 0), steps=0)


def _shortened(walk: Walk) -> Walk:
    """Square the matrix while it stays sparse, and then densely if that beats stepping."""
    states = len(walk.current)
    if not isinstance(walk.moves, np.ndarray):
        walk.moves.sum_duplicates()
        walk.moves.eliminate_zeros()
        most = 2 * walk.moves.nnz
        while walk.steps > 1 and np.diff(walk.moves.indptr)[walk.moves.indices].sum() <= most:
            walk = walk.halved()
            walk = walk._replace(moves=walk.moves.tocsr())
    squaring = np.log2(walk.steps) * states**3 / 25
    if states <= MOST_SQUARED_STATES and squaring < walk.steps * _work(walk.moves):
        if not isinstance(walk.moves, np.ndarray):
            walk = walk._replace(moves=walk.moves.toarray())
        while walk.steps > 1:
            walk = walk.halved()
    return walk


def _work(moves: Matrix) -> float:
    """The cost of one step, including Python's overhead."""
    return moves.size + 3 * moves.shape[0] + 1e4
