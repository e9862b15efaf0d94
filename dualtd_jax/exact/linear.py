"""Solving x = b + γPx on the host, for a matrix P whose rows or columns sum to 1 or less.

The Neumann series Σ γᵗPᵗb solves a fast-mixing chain for all γ at once. Any γ at which it fails is
solved with an LU factorisation, which is cheap for exactly those sparse chains that mix slowly.
"""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import scipy  # its subpackages load on first use

from dualtd_jax.exact.moves import Matrix, SparseMatrix

_EPSILON = np.finfo(np.float64).eps
NEGLIGIBLE = 1e-40  # relative to the smallest non-zero reward
_UNDERFLOW = 1e-290
_MOST_TERMS = 128
_MOST_REFINEMENTS = 40  # each gains up to ten digits
_MOST_FILL = 2e8
_QUICK_BAND, _WIDEST_BAND = 500, 5000  # a band is at most S/2, so 10,000 states always factorise


def solve(matrix: Matrix, gammas: np.ndarray, rhs: np.ndarray) -> np.ndarray:
    """Solve for each row b of `rhs`, (n, S), and each γ. Returns (n, S, gammas), NaN on failure."""
    with np.errstate(all="ignore"):  # overflow and NaN fail the check on the residual
        scale = np.maximum(np.abs(rhs).max(1, keepdims=True), np.finfo(np.float64).tiny)
        rhs = rhs / scale
        x = np.stack([_series(matrix, gammas, b) for b in rhs])
        solved = [_is_solution(matrix, gammas, *pair) for pair in zip(rhs, x, strict=True)]
        fallback = _solve_dense if isinstance(matrix, np.ndarray) else _solve_sparse
        for i in np.flatnonzero(~np.all(solved, 0)):
            x[..., i] = fallback(matrix, gammas[i], rhs)
        return x * scale[..., None]


def _series(matrix: Matrix, gammas: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Sum Σ γᵗPᵗb, (S, gammas). Once a term is an eigenvector of P, the rest is geometric."""
    terms, gamma = [b], gammas.max()
    for t in range(_MOST_TERMS):
        term, following = terms[-1], matrix @ terms[-1]
        top = np.abs(term).argmax()
        ratio = following[top] / term[top] if term[top] else 0
        misfit = np.abs(following - ratio * term).max()
        if misfit <= _EPSILON * (8 * abs(term[top]) + (1 - gamma * ratio) / gamma**t / 8):
            break
        terms.append(following)
    # Estimate ratio − 1 from all states, because a long horizon amplifies its rounding error.
    change = (term * (following - term)).sum() / (term**2).sum() if term[top] else -1
    weights = gammas ** np.arange(len(terms))[:, None]
    weights[-1] /= 1 - gammas - gammas * change
    return np.stack(terms).T @ weights


def _is_solution(matrix: Matrix, gammas: np.ndarray, b: np.ndarray, x: np.ndarray) -> np.ndarray:
    residual, rounding = _residual(matrix, gammas, b[:, None], x)
    return np.all(np.isfinite(x) & (np.abs(residual) <= rounding), 0)


def _residual(
    matrix: Matrix, gamma: np.ndarray | float, b: np.ndarray, x: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The residual b + γPx − x, (S, n), and a bound on how much of it rounding explains.

    Each state has its own bound, so that large values cannot hide errors in small ones.
    """
    terms = (
        len(matrix) ** 0.5 if isinstance(matrix, np.ndarray) else np.diff(matrix.indptr)[:, None]
    )
    size = np.abs(b) + gamma * (matrix @ np.abs(x)) + np.abs(x)
    smallest = np.abs(b).min(0, initial=1, where=b != 0)
    floor = np.maximum(NEGLIGIBLE * smallest, _UNDERFLOW)
    return b + gamma * (matrix @ x) - x, _EPSILON * (8 + terms) * size + floor


def tilt(states: int) -> np.ndarray:
    """Row scales for (I − γP)ᵀ that keep its LU factorisation from pivoting.

    A row swap would mix a state's equation with those of states that it never reaches, whose
    rounding errors can swamp it. Each column's largest entry is on the diagonal, and the scales
    break ties.
    """
    return 2 ** np.linspace(0, -16, states)


def _solve_dense(matrix: np.ndarray, gamma: float, rhs: np.ndarray) -> np.ndarray | float:
    system, scales = np.eye(len(matrix)) - gamma * matrix, tilt(len(matrix))
    with suppress(np.linalg.LinAlgError):
        inverse = np.linalg.inv(scales[:, None] * system.T) * scales
        x = rhs @ inverse
        return x + (rhs - x @ system.T) @ inverse
    return np.nan


def _solve_sparse(matrix: SparseMatrix, gamma: float, rhs: np.ndarray) -> np.ndarray | float:
    """Iterative refinement by LGMRES, with each factorisation in turn as the preconditioner."""
    system = scipy.sparse.eye_array(matrix.shape[0], format="csr") - gamma * matrix
    for factors in _factorisations(system) if np.isfinite(rhs).all() else []:
        inverse = scipy.sparse.linalg.LinearOperator(system.shape, factors.solve, dtype=float)
        x = np.zeros_like(rhs)
        for _ in range(_MOST_REFINEMENTS):
            residual, rounding = _residual(matrix, gamma, rhs.T, x.T)
            if np.all(np.abs(residual) <= rounding):
                return x
            # Drop the rounding noise of converged states, so that it does not mask smaller values.
            residual[np.abs(residual) <= rounding / 4] = 0
            x += [_correction(system, inverse, column) for column in residual.T]
            if not np.isfinite(x).all():
                break
    return np.nan


def _correction(
    system: SparseMatrix, inverse: "scipy.sparse.linalg.LinearOperator", residual: np.ndarray
) -> np.ndarray:
    """A step that removes most of the residual, or NaN. BiCGSTAB could break down here."""
    size = np.abs(residual).max() or 1  # the squares of a tiny residual would underflow
    options = {"rtol": 1e-10, "maxiter": 5, "inner_m": 60, "M": inverse}
    step = size * scipy.sparse.linalg.lgmres(system, residual / size, **options)[0]
    helps = np.abs(residual - system @ step).max() <= size / 10
    return step if helps else step * np.nan


def _factorisations(system: SparseMatrix) -> Iterator["scipy.sparse.linalg.SuperLU"]:
    """Yield LU factors of the system or of a part of it, the one likely to be fastest first."""
    links = abs(system) + abs(system.T)
    band = _band(links)
    with suppress(RuntimeError):  # singular to rounding
        if band > _QUICK_BAND:
            # Factorising everything may cause fill-in. A spanning tree of the strongest links
            # causes none, and includes any corridors, which are what mixes slowly.
            upper = -scipy.sparse.triu(links, 1)
            upper.coords = tuple(map(np.int32, upper.coords))  # as SciPy before 1.17.1 requires
            tree = scipy.sparse.csgraph.minimum_spanning_tree(upper)
            kept = (tree + tree.T + scipy.sparse.eye_array(system.shape[0])).astype(bool)
            yield _factorise(system.multiply(kept))
        if band <= _WIDEST_BAND:
            yield _factorise(system)


def _band(links: SparseMatrix) -> float:
    """Estimate the entries per row of the LU factors. Hubs are eliminated last and add few."""
    states = links.shape[0]
    ordinary = np.diff(links.indptr) <= max(10 * states**0.5, 4 * links.nnz / states)
    links = links[ordinary][:, ordinary]
    order = scipy.sparse.csgraph.reverse_cuthill_mckee(links, symmetric_mode=True)
    return np.mean(np.arange(len(order)) - links[order][:, order].astype(bool).argmax(axis=1))


def _factorise(system: SparseMatrix) -> "scipy.sparse.linalg.SuperLU":
    """LU factors, which are exact unless they would take too much memory."""
    # Explicit zeros make the pattern symmetric, so that SuperLU orders a hub last whichever way its
    # links point.
    entries = system.tocoo()
    places = np.hstack([entries.coords, entries.coords[::-1]])
    data = np.pad(entries.data, (0, entries.nnz))
    mirrored = scipy.sparse.csc_array((data, places), system.shape)
    fill = max(min(_MOST_FILL, 4 * system.shape[0] ** 2) / mirrored.nnz, 2)
    return scipy.sparse.linalg.spilu(mirrored, drop_tol=0, fill_factor=fill, diag_pivot_thresh=0)
