"""Detecting the rows that a vector environment's automatic resets leave in a log.

In Gymnasium's next-step mode, the row after an episode's end leads from the final observation to
the reset one, with the reward 0. In its same-step mode, the last step's next state is already the
reset one. An ordinary log can look like either by chance, so we compare the hypotheses by the
marginal likelihood of the log's transitions and rewards. A cost here is a negative log-likelihood.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy  # its subpackages load on first use

from dualtd_jax.core import checks
from dualtd_jax.sources.moves import Moves, some_of

AUTORESET_MODES = "next_step", "same_step", "disabled"
_MOST_ENDINGS, _MOST_OTHER_ROWS, _MOST_CELLS = 2000, 20_000, 64  # sampled to compare hypotheses
# The log odds of an automatic reset above which we are sure of it, and above which we ask.
_SURE, _DOUBTFUL = np.log(1000), np.log(10)
# The prior cost of a log that continues after terminating, or resets at only one kind of ending.
_UNUSUAL = float(np.log(100))
_CONCENTRATIONS = 10.0 ** np.arange(-2, 6)[:, None]
_NO_ROWS = np.zeros(0, int)


def checked_autoreset(mode: object) -> str | None:
    """The name of an autoreset mode, given as a string or as Gymnasium's `AutoresetMode`."""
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
    """Whether most of `among` are `chosen`. One that is not may be an environment's last row."""
    return bool(among.any() and chosen[among].mean() >= 0.75)


def _likeliest(sample: "_Sample", names_finals: bool, next_step: bool, same_step: bool) -> str:
    """The autoreset mode that the log shows, of those that are possible."""
    hypotheses = list(sample.without_reset_rows())
    if next_step:
        own = sample.with_reset_rows()
        odds = min(x.cost + _UNUSUAL * x.outlives_termination for x in hypotheses) - own
        if odds >= _SURE:
            return "next_step"
        only_excused = odds > -_SURE and min(x.markov_cost for x in hypotheses) - own >= _SURE
        if odds >= _DOUBTFUL or only_excused or sample.only_returns_to_the_start(names_finals):
            raise ValueError(
                "the row after each ending pays 0, and may be a vector environment's reset and not "
                "a step; pass autoreset='next_step' if so, 'same_step' if it reset in the step "
                "that ended, and otherwise 'disabled'"
            )
    # Weaker evidence is enough here, since a mistake would only lose the truncated steps.
    odds = min(x.cost for x in hypotheses if not x.cut_by_reset)
    odds -= min(x.cost for x in hypotheses)
    return "same_step" if same_step and odds >= _DOUBTFUL else "disabled"


class _Hypothesis(NamedTuple):
    """One explanation of a log in which no row is a reset, and its cost."""

    cost: float
    markov_cost: float  # the cost if an episode's first step must behave like later ones
    cut_by_reset: bool  # whether a truncated step leads to a reset state
    outlives_termination: bool  # whether an episode carries on from a terminated step


class _Sample:
    """A sample of a log's episode ends, the rows after them, and some of its other rows."""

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
        # States recur often enough.
        self._is_exact = observations is None or len(distinct) <= len(rows) / 2
        if observations is not None and not self._is_exact:
            places = _cells(np.concatenate([x[rows] for x in observations]))
        self._state, self._next_state = places.reshape(2, -1)
        self._frequencies = np.bincount(places) / len(both)

    def only_returns_to_the_start(self, names_finals: bool) -> bool:
        """Whether final states occur only at endings, and lead back to the log's first state."""
        resets = self._after[self._before_reset]
        elsewhere = np.isin(np.delete(self._state, resets), self._state[resets]).any()
        returns = np.isin(self._next_state[resets], self._state[self._first]).any()
        # If the log records its final states, even one row that continues from one is evidence.
        telling = names_finals and (len(resets) > 1 or self._terminated[self._endings].any())
        enough = telling or len(resets) >= 5
        return bool(enough and returns and not elsewhere)

    def with_reset_rows(self) -> float:
        """The cost of the hypothesis that the rows after the endings are resets."""
        resets, plain = self._after[self._before_reset], self._after[~self._before_reset]
        rewards = self._reward_cost(self._state, np.delete(np.arange(len(self._state)), resets))
        return self._transition_cost(resets, plain) + rewards + _exception_cost(~self._before_reset)

    def without_reset_rows(self) -> Iterator[_Hypothesis]:
        """Yield each of the other hypotheses.

        After a termination, and separately after a truncation, the next episode may start afresh,
        start from the recorded next state because that is a reset state, or simply continue. The
        first step of a fresh episode may behave differently from later steps in the same state.
        """
        every, after = np.arange(len(self._state)), self._after
        # The task may have a rule that no first step is rewarded or terminates, in any state.
        by_rule = self._reward_cost(self._state, np.delete(every, np.r_[self._first, after]))
        by_rule += self._reward_cost(0 * every, np.r_[self._first, after])
        rewards = min(by_rule, self._reward_cost(self._state, every))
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
            rest = rewards + _exception_cost(exceptions[chained]) + _UNUSUAL * mixed
            markov, excused = (
                self._transition_cost(resets, fresh, x) + rest for x in (_NO_ROWS, first_steps)
            )
            least = min(markov, excused)
            # A cluster of observations is not a Markov state, so first steps may always differ.
            markov = markov if self._is_exact else least
            yield _Hypothesis(least, markov, on_truncation == "reset", on_termination == "carry on")

    def _transition_cost(
        self, resets: np.ndarray, fresh: np.ndarray, apart: np.ndarray = _NO_ROWS
    ) -> float:
        """The cost of the next states and start states, given the role of each row.

        Args:
          resets: rows whose next state is a start state, not an outcome of their own state.
          fresh: rows whose own state is a start, besides the log's first.
          apart: rows whose outcomes need not be those of other rows from their state.
        """
        state, next_state, frequencies = self._state, self._next_state, self._frequencies
        every = np.arange(len(state))
        moved, special = ~np.isin(every, resets), np.isin(every, apart)
        starts = np.r_[next_state[resets], state[fresh], state[self._first]]
        usual = moved & ~special & ~self._terminated
        total = _cost(0 * starts, starts, frequencies)
        total += _cost(state[usual], next_state[usual], frequencies)
        # Last steps, or first ones, may lead to the same few states wherever they come from.
        for rows in moved & self._terminated, moved & special & ~self._terminated:
            total += min(_cost(x[rows], next_state[rows], frequencies) for x in (state, 0 * state))
        return total

    def _reward_cost(self, source: np.ndarray, rows: np.ndarray) -> float:
        """The cost of which of these rows have the reward 0 and continue, as a reset row does."""
        frequencies = (np.bincount(self._idle, minlength=2) + 1) / (len(self._idle) + 2)
        return _cost(source[rows], self._idle[rows], frequencies)


def _cost(source: np.ndarray, outcome: np.ndarray, frequencies: np.ndarray) -> float:
    """The negative log marginal likelihood of the outcomes, with one distribution per source.

    Each distribution has a Dirichlet prior with the mean `frequencies`. Its concentration is
    averaged over `_CONCENTRATIONS`.
    """
    pairs, counts = np.unique(source * len(frequencies) + outcome, return_counts=True)
    prior, totals = _CONCENTRATIONS * frequencies[pairs % len(frequencies)], np.bincount(source)
    gammaln, logsumexp = scipy.special.gammaln, scipy.special.logsumexp
    of_pairs = gammaln(prior + counts) - gammaln(prior)
    of_sources = gammaln(_CONCENTRATIONS + totals[totals > 0]) - gammaln(_CONCENTRATIONS)
    return float(-logsumexp(of_pairs.sum(1) - of_sources.sum(1), b=1 / len(_CONCENTRATIONS)))


def _exception_cost(exceptions: np.ndarray) -> float:
    """The cost of these endings being unlike the rest, if about one in twenty may be."""
    return _cost(0 * exceptions, 1 * exceptions, np.array([0.95, 0.05]))


def _cells(points: np.ndarray) -> np.ndarray:
    """Quantise observations to the nearest of a few of them, which then act as states."""
    points = points / np.where((spread := points.std(0)) > 0, spread, 1)
    centres = some_of(np.arange(len(points)), min(_MOST_CELLS, int(len(points) ** 0.5)))
    return scipy.cluster.vq.vq(points, points[centres])[0].astype(int)
