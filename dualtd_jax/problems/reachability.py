"""Which states a set of states leads to."""

import numpy as np

_EDGES_BEFORE_SCIPY = 10**7  # following them takes less time than importing it


def reachable(sources: np.ndarray, tails: np.ndarray, heads: np.ndarray) -> np.ndarray:
    """A mask of the states on any path from the mask `sources` along edges tail → head."""
    found = sources.copy()
    for _ in range(1 + _EDGES_BEFORE_SCIPY // (len(tails) + 1000)):
        if found.all() or not len(new := heads[found[tails] & ~found[heads]]):
            return found
        found[new] = True

    from scipy import sparse

    states = len(sources)
    graph = sparse.csr_matrix((np.ones(len(tails)), (tails, heads)), shape=(states, states))
    distance = sparse.csgraph.dijkstra(graph, indices=np.flatnonzero(found), min_only=True)
    return np.isfinite(distance)


def endless(terminal: np.ndarray, tails: np.ndarray, heads: np.ndarray) -> np.ndarray:
    """A mask of the states from which a walk along these edges may never terminate."""
    return reachable(~reachable(terminal, heads, tails), heads, tails)
