"""Increments of the weights, and adding them with Kahan summation."""

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from dualtd_jax.core.types import Flag, Scalar
from dualtd_jax.core.vectors import Sparse, Vector, row, when, with_row
from dualtd_jax.core.xla import materialize

# The weights, and their residue: the part of earlier changes that rounding has not yet applied.
Sums: TypeAlias = tuple[jax.Array, jax.Array | None]


class Increment(NamedTuple):
    """The change of the weights for a step size of 1: the outer product of the two fields."""

    direction: Vector
    error: jax.Array  # shaped like the signal

    def times(self, factor: Scalar) -> "Increment":
        return self._replace(error=factor * self.error)  # type: ignore[arg-type]


Increments: TypeAlias = Increment | list[Increment]


def as_list(increments: Increments) -> list[Increment]:
    terms = increments if isinstance(increments, list) else [increments]
    for term in terms:
        if not isinstance(term, Increment):
            raise ValueError(
                f"the rule gave a {type(term).__name__} as an increment; "
                "return dtd.Increment(direction, error), or a list of them"
            )
    return terms


def added(sums: Sums, terms: Sequence[Increment], valid: Flag = True) -> Sums:
    """The sums after these increments, touching only the rows that they name."""
    dense = [_outer(vector, error) for vector, error in terms if not isinstance(vector, Sparse)]
    if dense:
        sums = accumulated(sums, reduce(add, dense), valid)
    for direction, error in terms:
        if isinstance(direction, Sparse):
            sums = _added_to_rows(sums, direction, error, valid)
    return sums


def _added_to_rows(sums: Sums, direction: Sparse, error: jax.Array, valid: Flag) -> Sums:
    before = sums
    for index, coefficient in direction.entries:
        # Rows that are known to differ need not wait for each other's changes.
        source = before if direction.distinct else sums
        rows = jax.tree.map(lambda table, i=index: row(table, i), source)
        rows = accumulated(rows, coefficient * error, valid)
        if sums[1] is not None:  # read both tables before writing one, or XLA copies them
            rows = materialize(rows)
        sums = jax.tree.map(lambda table, new, i=index: with_row(table, i, new), sums, rows)
    return sums


def added_together(sums: Sums, terms: Sequence[Increment]) -> Sums:
    """Like `added`, for increments whose arrays each have a first axis of streams."""
    for direction, error in terms:
        if not isinstance(direction, Sparse):
            change = jnp.tensordot(direction, error, (0, 0), precision="highest")
            sums = accumulated(sums, change, True)
            continue
        for index, coefficient in direction.entries:
            (weights, residue), changes = sums, (coefficient * error.T).T
            if residue is None:
                sums = weights.at[index].add(changes), None
                continue
            residue = residue.at[index].add(changes)  # streams that share a row add up here
            rows = materialize(accumulated((weights[index], residue[index]), 0, True))
            sums = weights.at[index].set(rows[0]), residue.at[index].set(rows[1])
    return sums


def accumulated(sums: Sums, change: jax.Array | int, valid: Flag) -> Sums:
    """Kahan summation. Without it, float32 weights stall once a change is below their spacing."""
    weights, residue = sums
    if residue is not None:
        change = change + residue
    moved = weights + change
    lost = None if residue is None else change - (moved - weights)
    return when(valid, lambda _: (moved, lost), sums)


def _outer(direction: jax.Array, error: jax.Array) -> jax.Array:
    return direction.reshape(-1, *[1] * jnp.ndim(error)) * error
