"""Cutting a learner's settings into tiles: groups that one kernel advances together."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from dualtd_jax.engine.lanes import shared
from dualtd_jax.engine.task import Task
from dualtd_jax.engine.truth import Yardstick
from dualtd_jax.hyper import Hyper, TracelessHyper
from dualtd_jax.learners.contract import Learner

# LLVM unrolls a shorter loop before it would vectorise it, which makes it three times slower.
_FEWEST_LANES, _MOST_LANES, _VECTOR = 56, 128, 8
_MOST_ROWS = 8
_SHARED_COST = 1.4  # of a lane's trace and features, in rows
_MOST_WEIGHTS_IN_LANES = 2**14
_DEVICE_TILE_BYTES = 2**25


class Tile(NamedTuple):
    task: Task  # with lane axes
    places: np.ndarray  # each lane's place in the flattened grid, or −1 for padding
    dtype: Any
    bytes_per_seed: int


def cut(
    learner: Learner,
    settings: Hyper,
    places: np.ndarray,
    yardstick: Yardstick,
    dtype: Any,
    records: int,
    cpu: bool,
) -> Iterator[Tile]:
    """The tiles of flat arrays of `settings`, all to run in one precision."""
    state = jax.eval_shape(learner.init)
    itemsize = np.dtype(dtype).itemsize
    run_bytes = itemsize * (records + sum(leaf.size for leaf in jax.tree.leaves(state)))
    chosen = np.arange(len(places))
    # For a table, λ=0 is a different and far cheaper step.
    traceless = (settings.lam == 0) & (learner.feature_table() is None or not settings.lam.any())

    layouts: list[np.ndarray] = []
    for group, sparse in (chosen[traceless], True), (chosen[~traceless], False):
        if not len(group):
            continue
        if not cpu:
            layouts += _evenly(group[None], max(_DEVICE_TILE_BYTES // run_bytes, 1))
        elif _lanes_pay(
            state.weights.shape, len(group), sparse and learner.feature_table() is None
        ):
            layouts += _rows_and_lanes(settings, group)
        else:
            layouts += map(np.asarray, group)

    in_rank = {rank: shared(_cast(learner, dtype), rank) for rank in {x.ndim for x in layouts}}
    for layout in layouts:
        index = np.where(layout < 0, ~layout, layout)
        columns = index[:1] if index.ndim else index  # γ and λ are the same down each column
        step_size = None if settings.step_size is None else settings.step_size[index]
        kind = TracelessHyper if traceless[index].all() else Hyper
        gamma = settings.gamma[columns]
        hyper = kind.unchecked(gamma=gamma, lam=settings.lam[columns], step_size=step_size)
        task = Task(in_rank[index.ndim], *_cast((hyper, yardstick.reference(gamma)), dtype))
        yield Tile(task, np.where(layout < 0, -1, places[index]), dtype, run_bytes * layout.size)


def _lanes_pay(weights: tuple[int, ...], settings: int, sparse: bool) -> bool:
    """A step that touches many weights is vectorised well enough in a single run."""
    if len(weights) > 1 or math.prod(weights) > _MOST_WEIGHTS_IN_LANES:
        return False
    return settings >= (5 if sparse or math.prod(weights) <= 32 else 24)


def _rows_and_lanes(settings: Hyper, group: np.ndarray) -> list[np.ndarray]:
    """Layouts (rows, lanes) in which a column holds step sizes of one γ and λ."""
    gamma, lam = settings.gamma[group], settings.lam[group]
    starts = np.flatnonzero(np.r_[True, (np.diff(gamma) != 0) | (np.diff(lam) != 0)])
    counts = np.diff(starts, append=len(group))

    def cost(rows: int) -> float:
        return max(np.ceil(counts / rows).sum(), _FEWEST_LANES) * (_SHARED_COST + rows)

    rows = min(range(1, _MOST_ROWS + 1), key=cost)
    columns = -(-counts // rows)
    layout = np.repeat(~group[starts], columns * rows)
    offsets = (np.cumsum(columns) - columns) * rows - starts
    layout[np.arange(len(group)) + np.repeat(offsets, counts)] = group
    return _evenly(layout.reshape(-1, rows).T, _MOST_LANES, _FEWEST_LANES, _VECTOR)


def _evenly(layout: np.ndarray, most: int, fewest: int = 1, multiple: int = 1) -> list[np.ndarray]:
    """Equal pieces of `layout`'s columns. Padding repeats a setting, with its index inverted."""
    columns = layout.shape[1]
    pieces = math.ceil(columns / most)
    width = max(math.ceil(columns / pieces / multiple) * multiple, fewest)
    padding = np.full((len(layout), -columns % width), ~layout[0, -1])
    return np.hsplit(np.hstack([layout, padding]), math.ceil(columns / width))


def _cast(tree: Any, dtype: Any) -> Any:
    def cast(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array) and not jax.numpy.issubdtype(leaf.dtype, np.floating):
            return leaf
        leaf = np.asarray(leaf)
        return leaf.astype(dtype) if leaf.dtype.kind == "f" else leaf

    return jax.tree.map(cast, tree)
