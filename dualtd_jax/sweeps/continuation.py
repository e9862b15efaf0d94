"""The values of the states at which a log is cut off, estimated from that log and no learner.

A cut-off episode is continued like the logged steps that start from the same state, to the ends of
their stretches. Those may be cut off in turn, so the values at the cuts solve a linear system.
"""

from typing import TYPE_CHECKING

import numpy as np

from dualtd_jax.core.transition import Transition
from dualtd_jax.exact import linear
from dualtd_jax.sources.returns import cut_off, discounted_returns, stretch_bounds

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class Continuation:
    """A chain between the states at which stretches end, whose moves are logged stretches."""

    def __init__(self, steps: Transition) -> None:
        from scipy import sparse  # slow to import

        count, (first, logged_last) = len(steps.reward), stretch_bounds(steps)
        self._ratio = np.broadcast_to(steps.ratio, count)
        # A long product of ratios is too noisy to solve with, so off-policy moves are single steps.
        off_policy = bool((self._ratio != 1).any())
        self._steps = steps._replace(ratio=1.0, truncated=steps.truncated | off_policy)
        last, cuts = stretch_bounds(self._steps)[1], np.flatnonzero(cut_off(self._steps))

        state, cut_state = _as_indices(steps.state, steps.next_state[cuts])
        nodes, cut_node = np.unique(cut_state, return_inverse=True)
        arrivals = np.ones(len(cuts)), (cuts, cut_node)
        arrival = sparse.csr_array(arrivals, (count, len(nodes)))
        self._arrival, self._logged_arrival = arrival[last], arrival[logged_last]

        leaving = np.flatnonzero(np.isin(state, nodes) & (self._ratio > 0))
        node, ratio = np.searchsorted(nodes, state[leaving]), self._ratio[leaving]
        chances = ratio / np.bincount(node, ratio)[node], (node, leaving)
        departure = sparse.csr_array(chances, (len(nodes), count))
        enters = (state != np.roll(state, 1)) | (first == np.arange(count))
        self._unknown = _chance_of_unseen_exit(departure, self._arrival, enters)
        self._departure = sparse.diags_array(1 - self._unknown) @ departure

    def values(self, gamma: float) -> tuple[np.ndarray, np.ndarray]:
        """For each step, the value at its stretch's cut, and the share of that which is guessed.

        Where the log does not show what follows, the guess is the mean value of its steps.
        """
        returns, rest = discounted_returns(self._steps, gamma)
        moves = (self._departure * rest).tocsr() @ self._arrival
        sides = np.stack([self._departure @ returns, self._unknown])
        known, guessed = linear.solve(moves, np.ones(1), sides)[..., 0]
        total = self._ratio @ (returns + rest * (self._arrival @ known))
        weight = self._ratio @ (1 - rest * (self._arrival @ guessed))
        guess = total / max(weight, 1)
        return self._logged_arrival @ (known + guess * guessed), self._logged_arrival @ guessed


def _as_indices(states: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both as indices. An observation counts as the nearest of a random sample of `states`."""
    if states.dtype.kind == "i":
        return states, others
    from scipy.spatial import KDTree

    count = len(states)
    points = np.concatenate([states, others]).reshape(count + len(others), -1)
    spread = points.std(0)
    points /= np.where(spread > 0, spread, 1)
    # A longer log has both smaller cells and more steps in each.
    sample = np.random.default_rng(0).choice(count, round(count ** (2 / 3)), replace=False)
    # An exact search in many dimensions would compare each point with the whole sample.
    slack = points.shape[1] / 2
    cells = KDTree(np.unique(points[sample], axis=0)).query(points, eps=slack)[1]
    return cells[:count], cells[count:]


def _chance_of_unseen_exit(
    departure: "csr_array", arrival: "csr_array", enters: np.ndarray
) -> np.ndarray:
    """For each state, 1 / (n + 1) if it is in a set that was never left in n visits, or else 0.

    This is Laplace's rule of succession. Without it, an episode that is cut off where only it has
    been would repeat its last steps for ever. A state that no step starts from has n = 0.
    """
    from scipy.sparse.csgraph import connected_components

    groups, group = connected_components(departure @ arrival, connection="strong")
    node, step = departure.nonzero()
    stays = (arrival @ (group + 1))[step] == group[node] + 1  # a termination arrives at 0
    closed = np.bincount(group[node], ~stays, groups) == 0
    visits = np.bincount(group[node], enters[step], groups)
    return (closed / (visits + 1))[group]
