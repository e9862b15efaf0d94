"""Finding the rows that a vector environment's automatic resets leave in a log.

In Gymnasium's next-step mode, the row after an ending leads from the final observation to the
reset one, and pays 0. In its same-step mode, the ending's own next state is the reset one. An
ordinary log can look like either by chance, so each reading is judged by how likely it makes the
log's moves and rewards.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dualtd_jax.core import checks
from dualtd_jax.sources.moves import Moves, some_of

AUTORESET_MODES = "next_step", "same_step", "disabled"
_MOST_ENDINGS, _MOST_OTHER_ROWS, _MOST_CELLS = 2000, 20_000, 64  # that a reading is judged by
# Logarithms of odds. Those for an automatic reset that leave no doubt, and that raise one.
_SURE, _DOUBTFUL = np.log(1000), np.log(10)
# Those against a log that carries on after terminating, or resets at only one kind of ending.
_UNUSUAL = np.log(100)
_CONCENTRATIONS = 10.0 ** np.arange(-2, 6)[:, None]
_NO_ROWS = np.zeros(0, int)


def checked_autoreset(mode: object) -> str | None:
    """A mode's name, from that or from Gymnasium's `AutoresetMode`."""
    if mode is None:
        return None
    name = str(getattr(mode, "name", mode)).lower()
    checks.require_known("autoreset mode", [name], AUTORESET_MODES)
    return name


def reset_rows(
    moves: Moves, mode: str | None, observations: tuple[np.ndarray, np.ndarray] | None
) -> tuple[np.ndarray, np.ndarray]:
    """Masks of the rows that are resets, and of the truncated ones that lead to a reset state.

    `observations` are the states and next states, unless those are indices.
    """
    following, unnamed = moves.following, np.isnan(moves.next_state)
    cut = moves.ended & ~moves.terminated & ~unnamed
    moves = moves._replace(next_state=np.where(unnamed, moves.state[following], moves.next_state))
    endings = moves.ended & (following >= 0)
    joined = endings & moves.joined()
    before_reset = joined & ~moves.ended[following]
    if mode is None:
        before_reset &= moves.reward[following] == 0
        possible = {
            "next_step": _most(before_reset, endings),
            "same_step": _most(joined, endings & cut) and joined.sum() > 1,
        }
        mode = "disabled"
        if any(possible.values()) and not np.isnan(moves.state + moves.reward)[joined].all():
            if observations is not None:
                state, next_state = (x.reshape(len(x), -1) for x in observations)
                observations = state, np.where(unnamed[:, None], state[following], next_state)
            sample = _Sample(moves, before_reset, observations)
            mode = _likeliest(sample, not unnamed[endings].any(), **possible)
    if mode == "next_step" and endings.any() and not _most(before_reset, endings):
        raise ValueError(
            "autoreset is 'next_step', but the rows after the endings do not go on from the final "
            "states; remove it, or give each row its environment's number as episode"
        )
    return moves.after(before_reset & (mode == "next_step")), cut & (mode == "same_step")


def _most(chosen: np.ndarray, among: np.ndarray) -> bool:
    """Not all, as an ending may be an environment's last row, with another's first after it."""
    return bool(among.any() and chosen[among].mean() >= 0.75)


def _likeliest(sample: "_Sample", names_finals: bool, next_step: bool, same_step: bool) -> str:
    """The autoreset mode that the log shows, of those that are possible."""
    readings = list(sample.without_reset_rows())
    if next_step:
        own = sample.with_reset_rows()
        odds = min(x.surprise + _UNUSUAL * x.outlives_termination for x in readings) - own
        if odds >= _SURE:
            return "next_step"
        only_excused = odds > -_SURE and min(x.if_markov for x in readings) - own >= _SURE
        if odds >= _DOUBTFUL or only_excused or sample.only_returns_to_the_start(names_finals):
            raise ValueError(
                "the row after each ending pays 0, and may be a vector environment's reset and not "
                "a step; pass autoreset='next_step' if so, 'same_step' if it reset in the step "
                "that ended, and otherwise 'disabled'"
            )
    # Less is asked here, as a mistake would only lose the truncated steps.
    odds = min(x.surprise for x in readings if not x.cut_by_reset)
    odds -= min(x.surprise for x in readings)
    return "same_step" if same_step and odds >= _DOUBTFUL else "disabled"


class _Reading(NamedTuple):
    """A way to read a log without reset rows. A surprise is −log of the rows' probability."""

    surprise: float
    if_markov: float  # without the excuse that an episode's first step is unlike later ones
    cut_by_reset: bool  # whether a truncated step leads to a reset state
    outlives_termination: bool  # whether an episode carries on from a terminated step


class _Sample:
    """Some of a log's endings, with the rows after them, among some of its other rows."""

    def __init__(
        self,
        moves: Moves,
        before_reset: np.ndarray,
        observations: tuple[np.ndarray, np.ndarray] | None,
    ) -> None:
        known = ~np.isnan(moves.state + moves.reward + moves.next_state)
        usable = known & moves.ended & (moves.following >= 0) & known[moves.following]
        endings, first = some_of(np.flatnonzero(usable), _MOST_ENDINGS), moves.first_rows
        others = np.flatnonzero(known & ~moves.ended & ~moves.after(moves.ended))
        parts = endings, moves.following[endings], first[known[first]]
        rows = np.unique(np.concatenate([*parts, some_of(others, _MOST_OTHER_ROWS)]))
        self._endings, self._after, self._first = (np.searchsorted(rows, x) for x in parts)
        self._joined, self._before_reset = moves.joined()[endings], before_reset[endings]
        self._terminated = moves.terminated[rows]
        self._idle = 1 * ((moves.reward == 0) & ~moves.terminated)[rows]

        both = np.r_[moves.state[rows], moves.next_state[rows]]
        distinct, places = np.unique(both, return_inverse=True)
        self._is_exact = observations is None or len(distinct) <= len(rows) / 2  # enough recur
        if observations is not None and not self._is_exact:
            places = _cells(np.concatenate([x[rows] for x in observations]))
        self._state, self._next_state = places.reshape(2, -1)
        self._shares = np.bincount(places) / len(both)

    def only_returns_to_the_start(self, names_finals: bool) -> bool:
        """Whether the endings are the only way into states that lead to the log's first."""
        resets = self._after[self._before_reset]
        elsewhere = np.isin(np.delete(self._state, resets), self._state[resets]).any()
        returns = np.isin(self._next_state[resets], self._state[self._first]).any()
        # If the log names its final states, it says much that even one row goes on from there.
        telling = names_finals and (len(resets) > 1 or self._terminated[self._endings].any())
        enough = telling or len(resets) >= 5
        return bool(enough and returns and not elsewhere)

    def with_reset_rows(self) -> float:
        """The surprise if the rows after the endings are resets."""
        resets, plain = self._after[self._before_reset], self._after[~self._before_reset]
        rewards = self._of_rewards(self._state, np.delete(np.arange(len(self._state)), resets))
        return self._of_moves(resets, plain) + rewards + _of_exceptions(~self._before_reset)

    def without_reset_rows(self) -> Iterator[_Reading]:
        """Each of the other readings.

        An episode may start afresh, start from the last one's next state because that is a reset
        state, or carry on. The first step of a fresh one may be unlike later ones from its state.
        """
        every, after = np.arange(len(self._state)), self._after
        # It may be a rule of the task that no episode pays or ends at once, from any state.
        by_rule = self._of_rewards(self._state, np.delete(every, np.r_[self._first, after]))
        by_rule += self._of_rewards(0 * every, np.r_[self._first, after])
        rewards = min(by_rule, self._of_rewards(self._state, every))
        terminated, ways = self._terminated[self._endings], ("afresh", "reset", "carry on")
        for on_termination, on_truncation in itertools.product(
            *(ways if x.any() else ways[:1] for x in (terminated, ~terminated))
        ):
            way = np.where(terminated, on_termination, on_truncation).astype(object)
            chained = way != "afresh"
            exceptions = chained & ~self._joined
            way[exceptions] = "afresh"
            mixed = len({*(way[~exceptions] == "reset")}) > 1
            resets, fresh = self._endings[way == "reset"], self._after[way == "afresh"]
            first_steps = np.r_[self._first, self._after[way != "carry on"]]
            rest = rewards + _of_exceptions(exceptions[chained]) + _UNUSUAL * mixed
            markov, excused = (
                self._of_moves(resets, fresh, x) + rest for x in (_NO_ROWS, first_steps)
            )
            least = min(markov, excused)
            # A cell of observations is no Markov state, so there the excuse always holds.
            markov = markov if self._is_exact else least
            yield _Reading(least, markov, on_truncation == "reset", on_termination == "carry on")

    def _of_moves(
        self, resets: np.ndarray, fresh: np.ndarray, apart: np.ndarray = _NO_ROWS
    ) -> float:
        """The surprise of the next states and the starts, given which rows play which part.

        Args:
          resets: rows whose next state is a start, and no outcome of their state.
          fresh: rows whose own state is a start, besides the log's first.
          apart: rows whose outcomes need not be those of other rows from their state.
        """
        state, next_state, shares = self._state, self._next_state, self._shares
        every = np.arange(len(state))
        moved, special = ~np.isin(every, resets), np.isin(every, apart)
        starts = np.r_[next_state[resets], state[fresh], state[self._first]]
        usual = moved & ~special & ~self._terminated
        total = _surprise(0 * starts, starts, shares)
        total += _surprise(state[usual], next_state[usual], shares)
        # Last steps, or first ones, may lead to the same few states wherever they come from.
        for rows in moved & self._terminated, moved & special & ~self._terminated:
            total += min(_surprise(x[rows], next_state[rows], shares) for x in (state, 0 * state))
        return total

    def _of_rewards(self, source: np.ndarray, rows: np.ndarray) -> float:
        """The surprise of which of these rows pay nothing and go on, as a reset row does."""
        shares = (np.bincount(self._idle, minlength=2) + 1) / (len(self._idle) + 2)
        return _surprise(source[rows], self._idle[rows], shares)


def _surprise(source: np.ndarray, outcome: np.ndarray, shares: np.ndarray) -> float:
    """−log of the outcomes' probability, if each source draws from its own unknown distribution.

    Those have a Dirichlet prior around `shares`, whose concentration is unknown too.
    """
    from scipy.special import gammaln, logsumexp  # slow to import

    pairs, counts = np.unique(source * len(shares) + outcome, return_counts=True)
    prior, totals = _CONCENTRATIONS * shares[pairs % len(shares)], np.bincount(source)
    of_pairs = gammaln(prior + counts) - gammaln(prior)
    of_sources = gammaln(_CONCENTRATIONS + totals[totals > 0]) - gammaln(_CONCENTRATIONS)
    return float(-logsumexp(of_pairs.sum(1) - of_sources.sum(1), b=1 / len(_CONCENTRATIONS)))


def _of_exceptions(exceptions: np.ndarray) -> float:
    """The surprise that these endings are unlike the rest, if about one in twenty may be."""
    return _surprise(0 * exceptions, 1 * exceptions, np.array([0.95, 0.05]))


def _cells(points: np.ndarray) -> np.ndarray:
    """The nearest of a few of the points to each, which stands in for its state."""
    from scipy.cluster.vq import vq  # slow to import

    points = points / np.where((spread := points.std(0)) > 0, spread, 1)
    centres = some_of(np.arange(len(points)), min(_MOST_CELLS, int(len(points) ** 0.5)))
    return vq(points, points[centres])[0].astype(int)
