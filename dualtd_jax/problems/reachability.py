"""Which states a set of states leads to."""

import numpy as np


def reachable(sources: np.ndarray, tails: np.ndarray, heads: np.ndarray) -> np.ndarray:
    """A mask of the states on any path from the mask `sources` along edges tail → head."""
    from scipy import sparse  # slow to import, and not needed until a problem is built

    states = len(sources)
    graph = sparse.csr_matrix((np.ones(len(tails)), (tails, heads)), shape=(states, states))
    distance = sparse.csgraph.dijkstra(graph, indices=np.flatnonzero(sources), min_only=True)
    return np.isfinite(distance)
