"""Recognising a log's unread columns by their contents, whatever their names are.

Ignoring a next state, an episode's name, an end flag or an importance ratio would give wrong
values. Times, row numbers and notes are harmless, so each test looks for a pattern that is unlikely
by chance.
"""

import re
from collections.abc import Mapping

import numpy as np
import scipy  # its subpackages load on first use

from dualtd_jax.files import columns as names
from dualtd_jax.files.labels import own_labels, places_of
from dualtd_jax.files.sheets import Sheet, as_flags
from dualtd_jax.sources.rows import in_episode_order

_MOST_ROWS = 20_000  # the number of rows that are examined
_RARE = 1e-5  # the significance level of the tests
_FEW_ROWS = 20  # with fewer rows no test is significant, so an exact pattern must suffice
_MOST_RATIOS = 8  # distinct ratios allowed in one state, if the actions are not known


class Contents:
    """Tests on a log's first rows, which are sorted into episodes by the `known` columns."""

    def __init__(self, sheet: Sheet, known: Mapping[str, np.ndarray]) -> None:
        count = min(len(sheet.rows), _MOST_ROWS)
        episode, step = (known[x][:count] if x in known else None for x in ("episode", "step"))
        self._rows, follows = in_episode_order(episode, step, count, can_tell=True)
        self._sheet, self._known = sheet, {name: x[self._rows] for name, x in known.items()}
        self._labels = own_labels([self._cells("state")])
        self._state = self._as_states("state")
        flags = [self._known[x] for x in ("terminated", "truncated") if x in known]
        self._flagged = np.any([np.zeros(count, bool), *flags], 0)
        self._marks_ends = "truncated" in known or "episode" in known  # including time limits
        # For each row but the last, whether the next row seems to be in the same episode.
        self._follows = (follows & ~self._flagged)[:-1] & (self._state[1:] >= 0)

    def refuse_hidden_columns(self) -> None:
        """Raise a ValueError if an unread column seems to hold what a missing column would."""
        sheet, goes_on = self._sheet, self._follows
        if "next_state" in sheet:
            goes_on = goes_on & (self._as_states("next_state")[:-1] == self._state[1:])
        for column in sheet.unread():
            name, codes = sheet.header[column], _codes(self._cells(column))
            if not codes.any():
                continue
            numbers = sheet.any_numbers(self._cells(column))
            if "next_state" not in sheet and self.holds_next_states(column):
                names.refuse_column(name, "seems to hold the next states", "next_state")
            if "next_state" not in sheet and self._names_streams(codes):
                finding = "seems to name episodes or environments that take turns"
                names.refuse_column(name, finding, "episode")
            if "ratio" not in sheet and self._holds_ratios(numbers):
                names.refuse_column(name, "seems to hold the ratios π/μ", "ratio")
            if {"terminated", "truncated"} <= self._known.keys():  # every ending is marked
                continue
            if codes.max() == 1 and len(codes) > 2:
                self._refuse_endings(column, goes_on)
            if "step" not in sheet and self._counts_steps(numbers, goes_on):
                names.refuse_column(name, "seems to count each episode's steps", "step")
            if self._names_episodes(column, numbers, goes_on):
                names.refuse_column(name, "seems to name the episodes", "episode")

    def holds_next_states(self, column: str | int, by_name: bool = False) -> bool:
        """Whether the next rows start from the column's cells. `by_name` accepts less evidence."""
        cells = self._as_states(column)
        return self._leads_the_states(cells, by_name) or self._holds_shuffled_next_states(cells)

    def _leads_the_states(self, cells: np.ndarray, by_name: bool) -> bool:
        state, named, reached = self._state[:-1], cells[:-1], self._state[1:]
        telling = self._follows & ((reached != state) | (named != state))
        leads, trails = (named == reached)[telling], (cells[1:] == state)[telling]
        if not leads.any() or leads.mean() < (0.75 if self._marks_ends else 0.5):
            return False
        counts_on = (np.diff(cells)[self._follows & (cells[1:] >= 0)] == 1).all()
        if counts_on and leads.all() and not self._follows.all():
            return by_name  # in a corridor a step counter looks the same, and ignoring it is safe
        if leads.sum() <= trails.sum() and not by_name:  # the column holds the previous state
            return False
        # An episode's last cell may be a terminal state, which no row starts from.
        is_state = np.isin(named, self._state)[telling]
        if leads[is_state].all() and leads.sum() >= (1 if by_name else 8 if is_state.all() else 2):
            return True
        # A function of the state, such as its index plus 1, often matches in a random walk.
        restarts = (reached[telling][~leads] == state[0]).all()
        if self._is_property(cells) and leads.mean() < 0.8 and not restarts:
            return False
        return _is_rare(leads, (_shuffled(named[telling]) == reached[telling]).mean() + 0.05)

    def may_hold_states(self, column: str) -> bool:
        """Whether the column holds state labels, or has too few cells to rule that out."""
        too_few = len(self._rows) < _FEW_ROWS and are_names(self._cells(column))
        return too_few or self._shares_labels(self._as_states(column))

    def _shares_labels(self, cells: np.ndarray) -> bool:
        states = np.unique(self._state[self._state >= 0])
        return bool(np.isin(cells, states).mean() >= 0.5 and np.isin(states, cells).mean() >= 0.5)

    def _holds_shuffled_next_states(self, cells: np.ndarray) -> bool:
        """Whether the cells predict where each state leads better than the order of rows does."""
        state = self._state
        if not self._shares_labels(cells) or self._is_property(cells):
            return False
        chance, in_order = _repeats(state, _shuffled(state)), _repeats(state[:-1], state[1:])
        own, ratio = _repeats(state, cells), min(1 + 15 / np.sqrt(len(state)), 1.5)
        if not _exceeds(own, _repeats(state, _shuffled(cells)), ratio):
            return False
        is_sorted = np.count_nonzero(np.diff(state)) < len(np.unique(state))
        if is_sorted or self._shows_terminations(cells):
            return True
        if not _exceeds(in_order, chance, ratio):
            return _exceeds(own, chance, ratio)
        # If rows are missing, the following row is several steps beyond the next state.
        visits = [
            np.bincount(x[~self._flagged] + 1, minlength=len(self._labels) + 1)
            for x in (state, cells)
        ]
        as_often = np.minimum(*visits).sum() >= 0.8 * visits[0].sum()
        is_no_copy = max((cells == state).mean(), (cells[1:] == state[:-1]).mean()) < 0.6
        return bool(as_often and is_no_copy and _exceeds(own, in_order, ratio))

    def _shows_terminations(self, cells: np.ndarray) -> bool:
        """Whether the cells name states that start no row exactly where episodes terminate."""
        ends, is_state = self._known.get("terminated", np.zeros(1)), np.isin(cells, self._state)
        return bool(ends.sum() >= 5 and not is_state[ends].any() and is_state[~ends].mean() > 0.9)

    def _refuse_endings(self, column: int, goes_on: np.ndarray) -> None:
        if np.isnan(flags := as_flags(self._cells(column))).any():
            return
        name, role = self._sheet.header[column], "terminated"
        role = "truncated" if role in self._sheet else role
        if self._marks_endings(flags == 1, goes_on):
            names.refuse_column(name, "seems to mark where episodes end", role)
        if self._marks_endings(flags == 0, goes_on):
            raise ValueError(
                f"the column {name!r} seems to be false where episodes end; if so, add a column "
                f"{role!r} that is true there, and otherwise pass columns={ {name: names.IGNORE} }"
            )

    def _marks_endings(self, flags: np.ndarray, goes_on: np.ndarray) -> bool:
        if flags.mean() > 0.5:
            return False
        ends, breaks = flags & ~self._flagged, np.append(~goes_on, True)
        if "terminated" not in self._known and ends.any():  # then the last steps would bootstrap
            exactly = ends.sum() > 1 and np.array_equal(flags | self._flagged, breaks)
            if exactly or _is_rare(breaks[ends], breaks.mean(), share=0.75):
                return True
        if not (crossed := ends[:-1] & goes_on).any():
            return False
        # An action column also marks distinct moves, but from each state to only a few others.
        sources, targets = (len(np.unique(x[crossed])) for x in (self._state[:-1], self._state[1:]))
        return self._leads_to_starts(crossed, goes_on) or (
            targets > 3 * sources and self._leads_anywhere(crossed, goes_on)
        )

    def _counts_steps(self, numbers: np.ndarray, goes_on: np.ndarray) -> bool:
        restarts = numbers[1:] == numbers.min()
        if not ((restarts | (np.diff(numbers) == 1)).all() and np.ptp(numbers) > 1):
            return False
        return self._are_ends(restarts, goes_on)

    def _names_episodes(self, column: int, numbers: np.ndarray, goes_on: np.ndarray) -> bool:
        cells = filled_down(self._cells(column))
        if not cells[0]:  # the column holds occasional notes
            return False
        if "next_state" in self._sheet and not are_names(cells):  # such as an exploration rate
            return False
        codes = _codes(cells)
        changes = codes[1:] != codes[:-1]
        if changes.mean() > 0.75 or codes.max() < 0.9 * changes.sum():  # names must not recur
            return False
        growth, reward = np.diff(numbers), self._known["reward"]
        if any(np.allclose(growth, x) for x in (reward[1:], reward[:-1])):  # it may be their sum
            return self._leads_to_starts(changes & goes_on, goes_on)
        return self._are_ends(changes, goes_on)

    def _are_ends(self, ends: np.ndarray, goes_on: np.ndarray) -> bool:
        """Whether episodes end at these rows, and ignoring that would join some to the next."""
        if not (crossed := ends & goes_on).any():
            return False
        at_known_ends = ends[~goes_on]
        return (
            self._leads_to_starts(crossed, goes_on)
            or self._leads_anywhere(crossed, goes_on)
            or (
                at_known_ends.sum() >= crossed.sum() / 2
                and _is_rare(at_known_ends, ends.mean(), share=0.9)
                and self._before_a_start(goes_on)[crossed].mean() >= 0.9
            )
        )

    def _before_a_start(self, goes_on: np.ndarray) -> np.ndarray:
        """Whether the row after each has a state that an episode is known to start from."""
        return np.isin(self._state[1:], self._state[np.append(True, ~goes_on)])

    def _leads_to_starts(self, crossed: np.ndarray, goes_on: np.ndarray) -> bool:
        """Whether these rows lead to starts too often for chance, or alone return to the first."""
        returns, starts = self._state[1:] == self._state[0], self._before_a_start(goes_on)
        if crossed.any() and np.array_equal(returns, crossed | ~goes_on):
            return bool(crossed.sum() > 1 or len(crossed) < _FEW_ROWS)
        return _is_rare(starts[crossed], _share(starts[goes_on]), share=0.9)

    def _leads_anywhere(self, crossed: np.ndarray, goes_on: np.ndarray) -> bool:
        """Whether these rows return to earlier states by transitions that no other row makes."""
        state = self._state + 1
        moves, usual = state[:-1] * (state.max() + 1) + state[1:], goes_on & ~crossed
        seen_before = np.ones(len(state), bool)
        seen_before[np.unique(state, return_index=True)[1]] = False
        is_new = ~np.isin(moves, moves[usual]) & seen_before[1:]
        # The Good-Turing estimate of how often an ordinary transition is seen only once.
        _, which, counts = np.unique(moves[usual], return_inverse=True, return_counts=True)
        return _is_rare(is_new[crossed], _share(counts[which] == 1), share=0.25)

    def _names_streams(self, codes: np.ndarray) -> bool:
        """Whether transitions become more predictable once the rows are grouped by `codes`."""
        if (codes[1:] == codes[:-1]).mean() > 0.75 or codes.max() > len(codes) / 2:
            return False

        def repeats(order: np.ndarray) -> int:
            state, together = self._state[order], np.diff(codes[order]) == 0
            return _repeats(state[:-1][together], state[1:][together])

        every = np.arange(len(codes))
        chance = repeats(np.lexsort((_shuffled(every), codes)))
        in_order = _repeats(self._state[:-1], self._state[1:])
        return _exceeds(repeats(np.argsort(codes, kind="stable")), max(chance, in_order))

    def _holds_ratios(self, numbers: np.ndarray) -> bool:
        """Whether the numbers act like π/μ: one per state and action, with mean 1 in each state."""
        state, values = self._state + 1, np.unique(numbers)
        are_counts = values[:3].tolist() == [0, 1, 2]  # or actions, whose mean may also be 1
        if are_counts or not 0 <= values[0] < 1 < values[-1]:
            return False
        pairs, each = state, _MOST_RATIOS
        if "action" in self._sheet:
            pairs, each = _codes(state * len(state) + _codes(self._cells("action"))), 1
        distinct = len(np.unique(pairs * len(state) + _codes(numbers)))
        if distinct > min(each * len(np.unique(pairs)), len(state) / 10):
            return False
        # Each mean must be within about four standard errors of 1, and the overall error small.
        excess, squares = (np.bincount(state, (numbers - 1) ** n) for n in (1, 2))
        overall = abs(excess.sum()) <= 4 * np.sqrt(squares.sum()) <= len(state) / 2
        return bool(overall and (excess**2 <= 20 * squares).all())

    def _is_property(self, cells: np.ndarray) -> bool:
        """Whether the cells are a function of the state."""
        return _repeats(self._state, _codes(cells)) == _repeats(self._state, self._state)

    def _cells(self, column: str | int) -> np.ndarray:
        return self._sheet.text(column)[self._rows]

    def _as_states(self, column: str | int) -> np.ndarray:
        return places_of(self._cells(column), self._labels)


def filled_down(cells: np.ndarray) -> np.ndarray:
    """Fill empty cells from above, since a spreadsheet may name an episode only once."""
    return cells[np.maximum.accumulate(np.arange(len(cells)) * (cells != ""))]


def are_names(cells: np.ndarray) -> bool:
    """Whether the cells are whole numbers or words, and not measurements."""
    return not re.search(r"[.,]0*[1-9]", "\n".join(cells[:_MOST_ROWS]))


def _codes(cells: np.ndarray) -> np.ndarray:
    import pandas  # slow to import

    return pandas.factorize(cells)[0]


def _shuffled(cells: np.ndarray) -> np.ndarray:
    return np.random.default_rng(0).permutation(cells)


def _repeats(first: np.ndarray, second: np.ndarray) -> int:
    """The number of pairs of rows that agree in both arrays, which measures their dependence."""
    counts = np.bincount(_codes(first * (second.max(initial=0) + 2) + second))
    return int(counts @ (counts - 1)) // 2


def _exceeds(repeats: int, others: int, ratio: float = 1.5) -> bool:
    return bool(repeats > ratio * others + 30)


def _share(hits: np.ndarray) -> float:
    """The fraction of hits with Laplace smoothing, so that a few rows prove little."""
    return (hits.sum() + 1) / (len(hits) + 2)


def _is_rare(hits: np.ndarray, chance: float, share: float = 0.5) -> bool:
    """A binomial test: whether at least `share` are hits, and too many for the rate `chance`."""
    enough = hits.any() and hits.mean() >= share
    return bool(enough and scipy.special.bdtrc(hits.sum() - 1, len(hits), min(chance, 1)) < _RARE)
