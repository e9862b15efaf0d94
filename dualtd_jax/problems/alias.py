"""Walker's alias method: sampling from any row of a ragged table in constant time."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from dualtd_jax.core.types import Index

_CELL = 2**32  # the probability mass of one cell, as a count of uint32 values
MOST_CELLS = 2**31 // 3  # a cell is three entries of an array that is indexed in int32


class AliasTable(NamedTuple):
    """Rows of probabilities, each padded to a power of two so that a bit mask picks a cell.

    Rows are stored widest first, so each starts at a multiple of its width. One integer then
    encodes both: the row's handle, 2 × first cell + width. An empty row has the handle 0.
    """

    handles: Any  # (rows,)
    # Three entries per cell: a threshold, the item drawn below it, and the item drawn otherwise.
    # The array is flat because that makes gathers faster.
    cells: Any

    @classmethod
    def build(cls, row: np.ndarray, probability: np.ndarray, rows: int) -> "AliasTable":
        """Build the table from each item's row and probability. Items in row −1 are left out."""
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

    def draw(self, handle: jax.Array, random_bits: tuple[jax.Array, jax.Array]) -> jax.Array:
        """Sample one item from each row in `handle`, using two uniform uint32s per draw."""
        return self.item(self.cell(handle, random_bits[0]), random_bits[1])

    def cell(self, handle: jax.Array, random_word: jax.Array) -> jax.Array:
        """Pick a cell of the row uniformly, and return its offset in `cells`."""
        width = handle & -handle
        return 3 * (((handle - width) >> 1) + (random_word.astype(jnp.int32) & (width - 1)))

    def item(self, cell: jax.Array, random_word: jax.Array) -> jax.Array:
        """Pick one of the cell's two items, by comparing with its threshold."""
        side = random_word >= lookup(self.cells, cell).astype(jnp.uint32)
        return lookup(self.cells, cell + 1 + side.astype(jnp.int32))


def lookup(table: ArrayLike, *index: Index) -> jax.Array:
    """`table[index]` without a bounds check, for indices that come from a validated problem."""
    # XLA clamps every index regardless, but an unsigned one at only one end.
    entries = jnp.asarray(table).at[tuple(jnp.asarray(at).astype(jnp.uint32) for at in index)]
    return entries.get(mode="promise_in_bounds", wrap_negative_indices=False)


def _make_sums_exact(mass: np.ndarray, widths: np.ndarray) -> None:
    """Add each row's rounding error to its likeliest item, so that impossible items stay so."""
    starts = np.cumsum(widths) - widths
    likeliest = np.flatnonzero(mass == np.repeat(np.maximum.reduceat(mass, starts), widths))
    likeliest = likeliest[np.searchsorted(likeliest, starts)]
    mass[likeliest] += widths * _CELL - np.add.reduceat(mass, starts)


def _pair_cells(mass: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find each cell's threshold and alias, for all rows at once.

    Each light cell (too little mass) must be filled from a heavy one. Lay the deficits end to end,
    and the surpluses on a parallel line. A light cell is filled by the heavy cell opposite the
    start of its deficit. If that overdraws the heavy cell, the next heavy cell fills it in turn.
    The masses are integers, so the two lines of each row end together and rows never mix.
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
