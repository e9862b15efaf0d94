"""Finding which row of a log follows which, and the rows that only sit in a terminal state."""

from typing import NamedTuple

import numpy as np

_MOST_STREAMS = 4096


class Moves(NamedTuple):
    """A log's rows in their given order. An observation is its fingerprint, or NaN if missing."""

    state: np.ndarray
    reward: np.ndarray
    next_state: np.ndarray
    terminated: np.ndarray
    ended: np.ndarray
    following: np.ndarray  # the next row of the same environment, or −1

    @property
    def first_rows(self) -> np.ndarray:
        """The index of each environment's first row."""
        return np.flatnonzero(~self.after(self.following >= 0))

    def after(self, chosen: np.ndarray) -> np.ndarray:
        """The mask of the rows that follow the chosen ones."""
        marks = np.zeros(len(chosen) + 1, bool)  # the extra one takes the −1
        marks[self.following[chosen]] = True
        return marks[:-1]

    def joined(self) -> np.ndarray:
        """Whether the following row starts from each row's next state."""
        return (self.following >= 0) & (self.next_state == self.state[self.following])


def fingerprints(observations: np.ndarray) -> np.ndarray:
    """Hash each observation to one float, which is NaN if the observation has a NaN."""
    if observations.ndim == 1:
        return observations
    import pandas  # slow to import

    flat = observations.reshape(len(observations), -1)
    weights = pandas.util.hash_array(np.arange(1, flat.shape[1] + 1)) | 1
    hashes = pandas.util.hash_array(flat.ravel()).reshape(flat.shape) @ weights
    return np.where(np.isnan(flat).any(1), np.nan, hashes >> 11)


def following_rows(
    state: np.ndarray, next_state: np.ndarray, ended: np.ndarray, order: np.ndarray
) -> np.ndarray:
    """Each row's successor: the next in `order`, or n rows on if n environments interleave."""
    count, following = len(order), np.full(len(order), -1)
    lags = np.arange(1, min(count // 4, _MOST_STREAMS) + 1)
    if len(rows := np.flatnonzero(~(ended | np.isnan(next_state))[: count - len(lags)])):
        rows = some_of(rows, 256)
        joined = (state[rows[:, None] + lags] == next_state[rows, None]).mean(0)
        if len(lags) and joined.max() >= max(0.9, joined[0] + 0.05):
            streams = lags[joined.argmax()]
            following[:-streams] = np.arange(streams, count)
            return following
    following[order[:-1]] = order[1:]
    return following


def terminal_rows(moves: Moves) -> np.ndarray:
    """The mask of rows that stay in a terminal state, if such rows follow every termination."""
    state, reward, next_state, terminated, _, following = moves
    none, joined = np.zeros(len(state), bool), moves.joined()
    entering = terminated & (state != next_state) & ~np.isnan(next_state)
    followed = entering & (following >= 0)
    if followed.sum() < 1 + terminated.all() or not joined[followed].all():
        return none
    finals = next_state[terminated]
    inside = np.isin(state, finals)
    entered_otherwise = np.isin(next_state, finals) & ~inside & ~terminated
    if entered_otherwise.any() or (inside & ~moves.after(joined)).any():
        return none
    stays = ((next_state == state) | np.isnan(next_state))[inside].all()
    restarts = followed.sum() > 1 and np.isin(state[moves.first_rows], next_state[inside]).any()
    if (stays or restarts) and len(lost := reward[inside & (np.nan_to_num(reward) != 0)]):
        raise ValueError(
            f"a reward of {lost[0]:g} is logged in a terminal state, after its episode "
            "has ended, so no value would count it; move such rewards to the steps that terminate "
            "and remove those rows, or pass autoreset='disabled' if they start episodes"
        )
    return inside if stays else none


def some_of(rows: np.ndarray, most: int) -> np.ndarray:
    """A random sample of rows, as evenly spaced ones could all fall on one phase of an episode."""
    return np.random.default_rng(0).choice(rows, min(len(rows), most), replace=False)
