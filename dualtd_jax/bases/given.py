"""Bases that do not depend on the dynamics: the paper's random ones, and the user's own."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from dualtd_jax.bases.contract import Bases
from dualtd_jax.core import checks, pytrees
from dualtd_jax.core.bits import threefry
from dualtd_jax.core.labelled import labels_of
from dualtd_jax.core.types import Array, Index
from dualtd_jax.problems.problem import Problem, require_problem

MOST_DRAWS = 10**11
MOST_ROWS = 2**31 - 1
_ENTRIES_AT_ONCE = 2**20


def random(problem: Problem, k: int = 5, seed: Index = 0, support: int | None = None) -> Bases:
    """The paper's k random bases: U(0, 1) entries, normalised by row. Terminal states absorb.

    Rows are drawn when they are used, so memory grows with S and not with S². Time grows with
    k·S², or with k·S·`support` if each row covers only that many states, drawn with replacement.
    """
    require_problem(problem)
    if not checks.is_traced(seed):
        seed = checks.seed_number("seed", seed)
    k = checks.whole_number("k", k, most=MOST_ROWS // problem.states)
    if support is not None:
        support = checks.whole_number("support", support, most=problem.states)
    if (draws := k * problem.states * (support or problem.states)) > MOST_DRAWS:
        raise ValueError(
            f"k={k} and support={support} on {problem.states:,} states make {draws:,} draws; "
            f"pass support=10, or whatever keeps k × states × support at most {MOST_DRAWS:,}"
        )
    return _Random(jnp.uint32(seed), problem.terminal, k, support, labels_of(problem))


def from_matrices(matrices: ArrayLike) -> Bases:
    """Bases from an array of shape (k, S, S) whose rows are distributions.

    >>> from_matrices([[[1, 0], [0.5, 0.5]]]).apply([2, 4]).tolist()
    [[2.0], [3.0]]
    """
    array = checks.finite_array("matrices", matrices)
    shape = array.shape
    if len(shape) != 3 or shape[1] != shape[2] or 0 in shape:
        raise ValueError(f"matrices has shape {shape}; pass (k, S, S), a square matrix per basis")
    return _Matrices(array if checks.is_traced(array) else checks.distributions("matrices", array))


@pytrees.register
@dataclass(frozen=True, eq=False)
class _Matrices(Bases):
    given: Array

    @property
    def states(self) -> int:
        return self.given.shape[-1]

    def _apply(self, reward: jax.Array) -> jax.Array:
        return jnp.matmul(self.given, reward, precision="highest").T


@pytrees.register
@dataclass(frozen=True, eq=False)
class _Random(Bases):
    seed: jax.Array
    terminal: Array
    k: int = field(metadata=pytrees.STATIC)
    support: int | None = field(metadata=pytrees.STATIC)
    state_labels: np.ndarray | None = field(default=None, metadata=pytrees.UNSEEN)

    @property
    def states(self) -> int:
        return self.terminal.shape[-1]

    def _without_terminal(self, reward: Array) -> Array:
        return jnp.where(self.terminal, 0, reward)

    def _apply(self, reward: jax.Array) -> jax.Array:
        columns = jnp.arange(self.support or self.states, dtype=jnp.uint32)

        def one_row(index: jax.Array) -> jax.Array:
            basis, state = jnp.divmod(index, np.uint32(self.states))
            bits, place = threefry((self.seed, basis), (state, columns))
            entries = ((bits >> 8) + 1).astype(reward.dtype) / 2**24  # exact in both precisions
            rewards = reward[place % np.uint32(self.states)] if self.support else reward
            return (entries * rewards).sum() / entries.sum()

        rows = jnp.arange(self.k * self.states, dtype=jnp.uint32)
        batch = min(max(_ENTRIES_AT_ONCE // len(columns), 1), len(rows))
        rows = jax.lax.map(one_row, rows, batch_size=batch).reshape(self.k, self.states).T
        return jnp.where(self.terminal[:, None], reward[:, None], rows)
