"""Solving x = b + γPx on the host, for a matrix P whose rows or columns sum to 1 or less.

A power series solves a chain that mixes quickly, for all γ at once. What it leaves is solved one γ
at a time with a factorisation, which is cheap for just the sparse chains that mix slowly.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

_EPSILON = np.finfo(np.float64).eps
NEGLIGIBLE = 1e-40  # as a share of the smallest reward that is not 0
_UNDERFLOW = 1e-290
_MOST_TERMS = 128
_MOST_REFINEMENTS = 40  # each gains up to ten digits
_MOST_FILL = 2e8
_QUICK_BAND, _WIDEST_BAND = 500, 5000  # a band is at most S/2, so 10,000 states always factorise


def solve(moves: Any, gammas: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """x for each of the `sides` b, (n, S), and each γ: (n, S, gammas). NaN where none is found."""
    with np.errstate(all="ignore"):  # overflow and NaN fail the check on the residual
        scale = np.maximum(np.abs(sides).max(1, keepdims=True), np.finfo(np.float64).tiny)
        sides = sides / scale
        x = np.stack([_series(moves, gammas, side) for side in sides])
        solved = [_holds(moves, gammas, *pair) for pair in zip(sides, x, strict=True)]
        settle = _solve_dense if isinstance(moves, np.ndarray) else _solve_sparse
        for i in np.flatnonzero(~np.all(solved, 0)):
            x[..., i] = settle(moves, gammas[i], sides)
        return x * scale[..., None]


def _series(moves: Any, gammas: np.ndarray, side: np.ndarray) -> np.ndarray:
    """Σ γᵗPᵗb, (S, gammas). Once P only scales a term, the rest of the series is geometric."""
    terms, gamma = [side], gammas.max()
    for t in range(_MOST_TERMS):
        term, following = terms[-1], moves @ terms[-1]
        top = np.abs(term).argmax()
        ratio = following[top] / term[top] if term[top] else 0
        misfit = np.abs(following - ratio * term).max()
        if misfit <= _EPSILON * (8 * abs(term[top]) + (1 - gamma * ratio) / gamma**t / 8):
            break
        terms.append(following)
    # The ratio less 1, from all states, because a long horizon multiplies its rounding.
    change = (term * (following - term)).sum() / (term**2).sum() if term[top] else -1
    weights = gammas ** np.arange(len(terms))[:, None]
    weights[-1] /= 1 - gammas - gammas * change
    return np.stack(terms).T @ weights


def _holds(moves: Any, gammas: np.ndarray, side: np.ndarray, x: np.ndarray) -> np.ndarray:
    residual, rounding = _residual(moves, gammas, side[:, None], x)
    return np.all(np.isfinite(x) & (np.abs(residual) <= rounding), 0)


def _residual(moves: Any, gamma: Any, side: np.ndarray, x: np.ndarray) -> tuple[Any, Any]:
    """b + γPx − x, (S, n), and how much of it rounding explains.

    Each state is judged by its own terms, so that large values cannot hide errors in small ones.
    """
    terms = len(moves) ** 0.5 if isinstance(moves, np.ndarray) else np.diff(moves.indptr)[:, None]
    size = np.abs(side) + gamma * (moves @ np.abs(x)) + np.abs(x)
    smallest = np.abs(side).min(0, initial=1, where=side != 0)
    floor = np.maximum(NEGLIGIBLE * smallest, _UNDERFLOW)
    return side + gamma * (moves @ x) - x, _EPSILON * (8 + terms) * size + floor


def tilt(states: int) -> np.ndarray:
    """Factors for the rows of (I − γP)ᵀ, with which its LU factorisation swaps none.

    A swap would mix a state's equation with those of states that it never reaches, and their
    rounding can swamp it. Each column's diagonal entry is its largest, and the factors break ties.
    """
    return 2 ** np.linspace(0, -16, states)


def _solve_dense(moves: np.ndarray, gamma: float, sides: np.ndarray) -> Any:
    system, scales = np.eye(len(moves)) - gamma * moves, tilt(len(moves))
    with suppress(np.linalg.LinAlgError):
        inverse = np.linalg.inv(scales[:, None] * system.T) * scales
        x = sides @ inverse
        return x + (sides - x @ system.T) @ inverse
    return np.nan


def _solve_sparse(moves: Any, gamma: float, sides: np.ndarray) -> Any:
    from scipy import sparse  # slow to import

    system = sparse.eye_array(moves.shape[0], format="csr") - gamma * moves
    for factors in _factorisations(system) if np.isfinite(sides).all() else []:
        inverse = sparse.linalg.LinearOperator(system.shape, factors.solve, dtype=float)
        x = np.zeros_like(sides)
        for _ in range(_MOST_REFINEMENTS):
            residual, rounding = _residual(moves, gamma, sides.T, x.T)
            if np.all(np.abs(residual) <= rounding):
                return x
            # Without the noise of states that are done, so that smaller values get their turn.
            residual[np.abs(residual) <= rounding / 4] = 0
            x += [_correction(system, inverse, column) for column in residual.T]
            if not np.isfinite(x).all():
                break
    return np.nan


def _correction(system: Any, inverse: Any, residual: np.ndarray) -> np.ndarray:
    """What removes most of the residual, or NaN. LGMRES cannot break down, as BiCGSTAB can."""
    from scipy.sparse.linalg import lgmres

    size = np.abs(residual).max() or 1  # the squares of a tiny residual would underflow
    step = size * lgmres(system, residual / size, rtol=1e-10, maxiter=5, inner_m=60, M=inverse)[0]
    helps = np.abs(residual - system @ step).max() <= size / 10
    return step if helps else step * np.nan


def _factorisations(system: Any) -> Iterator[Any]:
    """LU factors of the system, or of a part of it, with the likeliest to be quick first."""
    from scipy import sparse

    links = abs(system) + abs(system.T)
    band = _band(links)
    with suppress(RuntimeError):  # singular to rounding
        if band > _QUICK_BAND:
            # The whole may fill in. A tree of the strongest links cannot, and has any corridors.
            upper = -sparse.triu(links, 1)
            upper.coords = tuple(map(np.int32, upper.coords))  # as SciPy before 1.17.1 requires
            tree = sparse.csgraph.minimum_spanning_tree(upper)
            kept = (tree + tree.T + sparse.eye_array(system.shape[0])).astype(bool)
            yield _factorise(system.multiply(kept))
        if band <= _WIDEST_BAND:
            yield _factorise(system)


def _band(links: Any) -> float:
    """About how many entries a row of the factors has, at most. Hubs go last and add few."""
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    states = links.shape[0]
    ordinary = np.diff(links.indptr) <= max(10 * states**0.5, 4 * links.nnz / states)
    links = links[ordinary][:, ordinary]
    order = reverse_cuthill_mckee(links, symmetric_mode=True)
    return np.mean(np.arange(len(order)) - links[order][:, order].astype(bool).argmax(axis=1))


def _factorise(system: Any) -> Any:
    """LU factors, which are exact unless they would take too much memory."""
    from scipy import sparse

    # Zeros that mirror the entries make SuperLU leave a hub for last, whichever way it is linked.
    entries = system.tocoo()
    places = np.hstack([entries.coords, entries.coords[::-1]])
    mirrored = sparse.csc_array((np.pad(entries.data, (0, entries.nnz)), places), system.shape)
    fill = max(min(_MOST_FILL, 4 * system.shape[0] ** 2) / mirrored.nnz, 2)
    return sparse.linalg.spilu(mirrored, drop_tol=0, fill_factor=fill, diag_pivot_thresh=0)
