"""Reading a list of SciPy sparse matrices, one per action, as pymdptoolbox has them."""

from typing import Any

import numpy as np

from dualtd_jax import checks
from dualtd_jax.problems import dense


def is_listed(matrices: Any) -> bool:
    """Whether this is a list with a sparse matrix in it. SciPy is too slow to import for that."""
    if hasattr(matrices, "tocoo"):
        raise ValueError("transitions is one sparse matrix; pass a list with a matrix per action")
    listed = isinstance(matrices, list | tuple) or getattr(matrices, "dtype", None) == "O"
    return listed and any(hasattr(matrix, "tocoo") for matrix in matrices)


def read_model(
    transitions: Any, rewards: Any, layout: str, terminal: Any, available: Any
) -> tuple[Any, ...]:
    """The columns of `Outcomes`, and the mask of terminal states."""
    axes = dense.read_layout(layout)
    matrices = _square("transitions", transitions, np.shape(transitions[0])[0])
    states, entries = matrices[0].shape[0], [matrix.tocoo() for matrix in matrices]
    action = np.repeat(np.arange(len(matrices)), [x.nnz for x in entries])
    rows, columns, probability = map(np.hstack, zip(*((*x.coords, x.data) for x in entries)))  # noqa: B905
    state, next_state = (rows, columns) if axes[0] < axes[2] else (columns, rows)

    terminal = dense.read_terminal(terminal, states)
    filled = np.zeros((states, len(matrices)), bool)
    filled[state, action] = True
    used = dense.used_rows(available, terminal, filled)[state, action]

    rewards = rewards.toarray() if hasattr(rewards, "tocoo") else rewards
    if is_listed(rewards) or checks.real_view("rewards", rewards).ndim == 3:
        tables = _square("rewards", rewards, states)
        if len(tables) != len(matrices):
            raise ValueError(f"rewards has {len(tables)} matrices; pass one per action")
        pairs = zip(tables, entries, strict=True)
        reward = np.hstack([table[x.coords] for table, x in pairs if x.nnz])
    elif np.shape(rewards) == (states,):
        reward = np.asarray(rewards)[state]
    else:
        meaning = f"or {(states,)}, or a matrix per action"
        checks.require_shape("rewards", rewards, filled.shape, meaning)
        reward = np.asarray(rewards)[state, action]
    return *(x[used] for x in (state, action, next_state, probability, reward)), False, terminal


def _square(name: str, matrices: Any, states: int) -> list[Any]:
    from scipy.sparse import csr_array  # slow to import

    for action, matrix in enumerate(matrices):
        meaning = "a row and a column per state"
        checks.require_shape(f"{name}[{action}]", matrix, (states, states), meaning)
    copies = [csr_array(matrix, copy=True) for matrix in matrices]
    for matrix in copies:
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
    return copies
