"""Walker's alias method: a draw from any row of a ragged table in constant time."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_CELL = 2**32  # the probability mass of one cell, in units of one random word
MOST_CELLS = 2**31 // 3  # three words each, indexed in int32; handles reach only twice the cells


class AliasTable(NamedTuple):
    """Rows of probabilities, each padded to a power of two so that a bit mask picks a cell.

    Rows lie widest first, so each starts at a multiple of its width and one word can locate it:
    its handle, 2 × first cell + width. A row without items has the handle 0.
    """

    handles: Any  # (rows,)
    cells: Any  # threshold, item below it, item from it up; flat, as gathers are then faster

    @classmethod
    def build(cls, row: np.ndarray, probability: np.ndarray, rows: int) -> "AliasTable":
        """The table of items that are listed row by row. Items of row −1 are left out."""
        item = np.flatnonzero(row >= 0)
        used, first, row, counts = np.unique(
            row[item], return_index=True, return_inverse=True, return_counts=True
        )
        widths = 2 ** np.ceil(np.log2(counts)).astype(np.int64)
        if widths.sum() > MOST_CELLS:
            raise ValueError(
                f"the problem has {len(item):,} outcomes; lower them to at most {MOST_CELLS // 2:,}"
            )
        order = np.argsort(-widths, kind="stable")
        first_cell = np.empty_like(widths)
        first_cell[order] = np.cumsum(widths[order]) - widths[order]
        handles = np.zeros(rows, np.int32)
        handles[used] = 2 * first_cell + widths

        cell = first_cell[row] + np.arange(len(item)) - first[row]
        share = probability[item] / np.bincount(row, probability[item])[row]
        mass, owner = np.zeros((2, widths.sum()), np.int64)
        mass[cell], owner[cell] = np.rint(share * widths[row] * _CELL), item
        _make_sums_exact(mass, widths[order])
        threshold, alias = _pair_cells(mass)
        return cls(handles, np.stack([threshold, owner, owner[alias]], 1).astype(np.int32).ravel())

    def draw(self, handle: jax.Array, words: tuple[jax.Array, jax.Array]) -> jax.Array:
        """An item of each row, from two uniform uint32 words per draw."""
        width = handle & -handle
        cell = 3 * (((handle - width) >> 1) + (words[0].astype(jnp.int32) & (width - 1)))
        side = words[1] >= lookup(self.cells, cell).astype(jnp.uint32)
        return lookup(self.cells, cell + 1 + side.astype(jnp.int32))


def lookup(table: Any, *index: Any) -> jax.Array:
    """`table[index]` without bounds checks, for indices that came from a validated problem."""
    entries = jnp.asarray(table).at[index]
    return entries.get(mode="promise_in_bounds", wrap_negative_indices=False)


def _make_sums_exact(mass: np.ndarray, widths: np.ndarray) -> None:
    """Give each row's rounding to its likeliest item, so that impossible ones stay impossible."""
    starts = np.cumsum(widths) - widths
    likeliest = np.flatnonzero(mass == np.repeat(np.maximum.reduceat(mass, starts), widths))
    likeliest = likeliest[np.searchsorted(likeliest, starts)]
    mass[likeliest] += widths * _CELL - np.add.reduceat(mass, starts)


def _pair_cells(mass: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fill every light cell from a heavy one, in all rows at once.

    Lay the deficits end to end, and the surpluses beside them. A light cell is filled by the
    heavy cell beside the start of its deficit; a heavy cell that this overdraws is filled by the
    next. The sums are integers, so each row's two lines end together and rows never mix.
    """
    light, heavy = np.flatnonzero(mass < _CELL), np.flatnonzero(mass > _CELL)
    deficit = _CELL - mass[light]
    needed, offered = np.cumsum(deficit), np.cumsum(mass[heavy] - _CELL)

    threshold, alias = np.zeros_like(mass), np.arange(len(mass))
    threshold[light] = mass[light]
    alias[light] = heavy[np.searchsorted(offered, needed - deficit, side="right")]

    overdraft = needed[np.searchsorted(needed, offered)] - offered
    overdrawn = np.flatnonzero(overdraft)
    threshold[heavy[overdrawn]] = _CELL - overdraft[overdrawn]
    alias[heavy[overdrawn]] = heavy[overdrawn + 1]
    return threshold, alias
