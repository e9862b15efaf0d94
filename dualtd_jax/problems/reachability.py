"""Sets of states as boolean masks, and reachability between them."""

import numpy as np
import scipy  # its subpackages load on first use

_EDGES_BEFORE_SCIPY = 10**7  # following this many edges is faster than importing SciPy


def mask_of(indices: np.ndarray, size: int) -> np.ndarray:
    """A boolean mask of length `size` that is True at `indices`."""
    return np.bincount(indices, minlength=size) > 0


def reachable(sources: np.ndarray, tails: np.ndarray, heads: np.ndarray) -> np.ndarray:
    """The mask of states reachable from the mask `sources`, along the edges tails[i] → heads[i]."""
    found = sources.copy()
    for _ in range(1 + _EDGES_BEFORE_SCIPY // (len(tails) + 1000)):
        if found.all() or not len(new := heads[found[tails] & ~found[heads]]):
            return found
        found[new] = True

    states = len(sources)
    graph = scipy.sparse.csr_matrix((np.ones(len(tails)), (tails, heads)), shape=(states, states))
    distance = scipy.sparse.csgraph.dijkstra(graph, indices=np.flatnonzero(found), min_only=True)
    return np.isfinite(distance)


def endless(terminal: np.ndarray, tails: np.ndarray, heads: np.ndarray) -> np.ndarray:
    """The mask of states from which a walk along the edges may never reach a terminal state."""
    return reachable(~reachable(terminal, heads, tails), heads, tails)
