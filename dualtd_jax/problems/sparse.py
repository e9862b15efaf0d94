"""Reading an MDP from a list of SciPy sparse matrices, one per action, as in pymdptoolbox."""

from typing import Any, TypeGuard

import numpy as np
import scipy  # its subpackages load on first use
from numpy.typing import ArrayLike

from dualtd_jax.core import checks
from dualtd_jax.problems import dense
from dualtd_jax.problems.dense import Matrices, SparseList, as_array, by_outcome, is_sparse_list


def is_listed(transitions: object) -> TypeGuard[SparseList]:
    if hasattr(transitions, "tocoo"):
        raise ValueError("transitions is one sparse matrix; pass a list with a matrix per action")
    return is_sparse_list(transitions)


def read_model(
    transitions: SparseList,
    rewards: Matrices,
    layout: str,
    terminal: ArrayLike | None,
    available: ArrayLike | None,
) -> tuple[Any, ...]:
    """Validate a sparse model. Returns the columns of `Outcomes`, then the terminal mask."""
    axes = dense.read_layout(layout)
    matrices = _square("transitions", transitions, np.shape(transitions[0])[0], axes)
    states, actions = matrices[0].shape[0], len(matrices)
    terminal = dense.read_terminal(terminal, states)
    filled = np.column_stack([np.diff(matrix.indptr) > 0 for matrix in matrices])

    tables, columns = _reward_tables(rewards, states, actions, axes), []
    unavailable = np.zeros_like(filled)
    for action, (matrix, table) in enumerate(zip(matrices, tables, strict=True)):
        entries = matrix.tocoo()
        self_loops = np.flatnonzero(terminal & ~filled[:, action])
        state, next_state = (np.append(index, self_loops) for index in entries.coords)
        probability = np.append(entries.data, np.ones(len(self_loops)))
        # An axis that the rewards do not depend on has one entry.
        reward = table[state % table.shape[0], next_state % table.shape[1]] if len(state) else []
        columns.append((state, np.full_like(state, action), next_state, probability, reward))
        unavailable[:, action] = ~filled[:, action] & ((table == -np.inf).sum(1) > 0)
    state, taken, *rest = map(np.hstack, zip(*columns, strict=True))
    used = dense.used_rows(available, terminal, filled, unavailable) | terminal[:, None]
    return *(x[used[state, taken]] for x in (state, taken, *rest)), False, terminal


def _reward_tables(rewards: Matrices, states: int, actions: int, axes: list[int]) -> SparseList:
    """One reward matrix per action, sparse or dense, that broadcasts to (S, S)."""
    if not is_sparse_list(rewards):
        rewards = checks.real_view("rewards", as_array(rewards))
        if rewards.shape != (actions, states, states):
            view = by_outcome(rewards, states, actions, axes)
            return [view[:, action % view.shape[1]] for action in range(actions)]
    if len(rewards) != actions:
        raise ValueError(f"rewards has {len(rewards)} matrices; pass one per action")
    return _square("rewards", rewards, states, axes)


def _square(
    name: str, matrices: SparseList | np.ndarray, states: int, axes: list[int]
) -> SparseList:
    """CSR copies of the matrices, with states as rows and next states as columns."""
    for action, matrix in enumerate(matrices):
        meaning = "a row and a column per state"
        checks.require_shape(f"{name}[{action}]", matrix, (states, states), meaning)
    copies = [scipy.sparse.csr_array(matrix, copy=True) for matrix in matrices]
    if axes[2] < axes[0]:
        copies = [matrix.T.tocsr() for matrix in copies]
    for matrix in copies:
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
    return copies
