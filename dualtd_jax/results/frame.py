"""The coordinates of a sweep's runs (a frame), and the results of some of them (a piece)."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dualtd_jax.results import layout
from dualtd_jax.results.layout import SETTINGS

if TYPE_CHECKING:
    import xarray

CONTROL_VALUES = "greedy_value", "optimal_value"
EPISODE_METRICS = "episode_return", "episode_length"  # recorded for every learner that acts
# The names of the variables and dimensions of results.
_IN_RESULTS = frozenset(
    """learner seed episode step weight weights error initial_error diverged ran updates precision
    kernel on_gpu""".split()  # noqa: SIM905
).union(CONTROL_VALUES, EPISODE_METRICS)
# No extra axis may have one of these names, which results, their files, tables and `Hyper` use.
RESERVED = _IN_RESULTS.union(
    """metrics place order wanted provenance file allow_pickle row mean low high score seeds metric
    held_out at_edge grid_settings grid_runs grid_diverged count index Index replace traceless
    unchecked device""".split()  # noqa: SIM905
)
MOST_ERRORS = 2**32
MOST_RUNS = 2**28
BYTES_PER_RUN = 21  # besides its curves and weights

Labels = dict[str, np.ndarray]  # by axis, a value for each setting; under "seed", the seeds


class Runs(NamedTuple):
    """The results of some runs. Each field broadcasts to (settings, seeds), unless it says more."""

    error: Any  # (settings, seeds, records)
    initial_error: Any
    updates: Any
    precision: Any  # 32 or 64, and 0 for a run that was not made
    kernel: Any
    weights: Any = None  # (settings, seeds, weights), if they are kept
    greedy_value: Any = None  # this and the next, for control
    optimal_value: Any = None
    diverged: Any = None  # default: whether the last error is infinite
    # By name, each further metric: (settings, seeds, records), and then a vector's own axis.
    metrics: Mapping[str, np.ndarray] | None = None
    on_gpu: Any = False  # or on any other accelerator


class Piece(NamedTuple):
    labels: Labels
    runs: Runs


@dataclass(frozen=True, eq=False)
class Frame:
    """The coordinates of a sweep: its grid of settings, its seeds and the times of its records.

    A place is the index of one setting in the flattened grid. A learner that does not use an axis,
    or that uses its default there, has the coordinate NaN. `labels` replaces that NaN with an extra
    setting's default, so that labels mean the same in every frame.
    """

    settings: dict[str, np.ndarray]
    seeds: np.ndarray
    time: str
    times: np.ndarray
    dtype: np.dtype  # of the errors
    wanted: Any = True  # the mask of the places to run, as learners may have their own grids
    width: int = 0  # the number of final weights that are kept
    defaults: layout.Defaults = field(default_factory=dict)
    folds: bool = False  # whether the seeds are folds of one log
    # The metrics that are recorded beside the error, with the shape of one record: () or (n,).
    metrics: Mapping[str, tuple[int, ...]] = field(default_factory=dict)

    @classmethod
    def of(cls, results: "xarray.Dataset") -> "Frame":
        """The frame of results or of a request. An axis may have been reduced to one value."""
        time = layout.time_axis(results)
        axes = {
            axis: np.atleast_1d(results[axis] if axis in results.coords else np.nan)
            for axis in (*layout.setting_axes(results), "seed", time)
        }
        seeds, times, learners = axes.pop("seed"), axes.pop(time), axes.pop("learner").astype(str)
        return cls(
            {"learner": learners} | {axis: x.astype(float) for axis, x in axes.items()},
            seeds.astype(np.int64),
            time,
            times,
            results["error"].dtype if "error" in results else np.dtype(results.attrs["dtype"]),
            width=results.sizes.get("weight", 0),
            defaults=layout.defaults(results),
            folds=layout.has_folds(results),
            metrics=layout.metrics(results),
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.settings.values()))

    @property
    def size(self) -> tuple[int, int]:
        """The numbers of places and of seeds."""
        return math.prod(self.shape), len(self.seeds)

    @property
    def curves(self) -> dict[str, tuple[int, ...]]:
        """The shape of one run's records, for the error and for each metric."""
        records = {"error": (), **self.metrics}
        return {name: (len(self.times), *shape) for name, shape in records.items()}

    def curve_dims(self, name: str) -> tuple[str, ...]:
        """The names of the dimensions of `curves[name]`."""
        return (self.time, layout.index_axis(name))[: len(self.curves[name])]

    @property
    def run_bytes(self) -> int:
        numbers = sum(map(math.prod, self.curves.values())) + self.width
        return numbers * self.dtype.itemsize + BYTES_PER_RUN

    @property
    def extras(self) -> list[str]:
        """The extra settings that are axes, or that have a default."""
        return sorted(set(self.settings).union(*self.defaults.values()) - {*SETTINGS})

    def default(self, axis: str) -> np.ndarray:
        """Each learner's default for an extra setting, or NaN."""
        own = (self.defaults.get(name, {}) for name in self.settings["learner"])
        return np.array([defaults.get(axis, np.nan) for defaults in own], float)

    def learners_at(self, axis: str, at_nan: bool) -> np.ndarray:
        """The mask of the learners with a setting at NaN on an extra axis, or else at a number."""
        wanted = np.broadcast_to(self.wanted, self.size[0]).reshape(self.shape)
        if axis in self.settings:
            chosen = np.isnan(self.settings[axis]) == at_nan
            wanted = wanted.compress(chosen, list(self.settings).index(axis))
        elif not at_nan:
            return np.zeros(len(wanted), bool)
        return np.count_nonzero(wanted.reshape(len(wanted), -1), axis=1) > 0

    def labels(self, places: np.ndarray, seeds: np.ndarray) -> Labels:
        indices = np.unravel_index(places, self.shape)
        labels = {axis: x[at] for (axis, x), at in zip(self.settings.items(), indices, strict=True)}
        return self._with_defaults(labels, indices[0]) | {"seed": self.seeds[seeds]}

    def with_defaults(self, labels: Labels) -> Labels:
        """Fill in this frame's defaults, in labels that an older version wrote without them."""
        return self._with_defaults(labels, self.learners_of(labels))

    def learners_of(self, labels: Labels) -> np.ndarray:
        """The position of each setting's learner, or −1."""
        return self._indices["learner"].get_indexer(labels["learner"])

    def locate(self, labels: Labels) -> tuple[np.ndarray, np.ndarray]:
        """The labels' places and their seeds' positions, with −1 for those outside this frame."""
        learners, labels = self.learners_of(labels), dict(labels)
        for axis, (default, at_nan) in self._defaults.items():
            given = on_axis(axis, labels)
            labels[axis] = np.where(at_nan[learners] & (given == default[learners]), np.nan, given)
        others = list(self._indices.items())[1:]
        *indices, seeds = learners, *(x.get_indexer(on_axis(axis, labels)) for axis, x in others)
        places = np.ravel_multi_index(indices, self.shape, "clip")
        wanted = np.broadcast_to(self.wanted, self.size[0])[places]
        for axis in labels.keys() - self._indices.keys():
            wanted &= np.isnan(labels[axis])
        return np.where(wanted & (np.min(indices, 0) >= 0), places, -1), seeds

    def shares(self, count: int) -> np.ndarray:
        """Each run's shard, (places, seeds), or −1. Each learner's runs are divided equally."""
        shares = np.full(self.size, -1, np.min_scalar_type(-count))
        wanted = np.broadcast_to(self.wanted, len(shares)).reshape(self.shape[0], -1)
        # A seed's runs stay together, to reuse its samples, and added seeds spread over all shards.
        in_turn = np.argsort(np.arange(len(self.seeds)) % count, kind="stable")
        for rows, chosen in zip(np.split(shares, len(wanted)), wanted, strict=True):
            sizes = np.diff(np.arange(count + 1) * (chosen.sum() * len(self.seeds)) // count)
            runs = np.arange(count).astype(shares.dtype).repeat(sizes)
            rows[np.ix_(chosen, in_turn)] = runs.reshape(len(self.seeds), -1).T
        return shares

    def empty_dataset(self) -> "xarray.Dataset":
        """The coordinates, with no step size if every learner has its default."""
        import xarray  # slow to import, and it reads files

        settings = dict(self.settings)
        if np.isnan(settings["step_size"]).all():
            del settings["step_size"]
        attrs = layout.coordinate_attrs(list(settings), self.defaults, self.folds, self.metrics)
        axes = settings | {"seed": self.seeds, self.time: self.times}
        return xarray.Dataset(coords={x: (x, axes[x], attrs.get(x)) for x in axes})

    def _with_defaults(self, labels: Labels, learners: np.ndarray) -> Labels:
        labels = dict(labels)
        for axis, (default, _) in self._defaults.items():
            given = on_axis(axis, labels)
            labels[axis] = np.where(np.isnan(given), default[learners], given)
        return labels

    @cached_property
    def _defaults(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """By axis, each learner's default and whether it is stored at NaN, padded for index −1."""
        at_nan = {axis: ~self.learners_at(axis, at_nan=False) for axis in self.extras}
        return {x: (np.r_[self.default(x), np.nan], np.r_[at_nan[x], False]) for x in at_nan}

    @cached_property
    def _indices(self) -> dict[str, Any]:
        import pandas  # slow to import

        axes = self.settings | {"seed": self.seeds}
        indices = {axis: pandas.Index(values) for axis, values in axes.items()}
        for index in indices.values():
            index.get_indexer(index[:1])  # build its hash table before threads share it
        return indices


def on_axis(axis: str, labels: Labels) -> np.ndarray:
    """Each setting's value on an axis, which is NaN if the labels lack that axis."""
    return labels[axis] if axis in labels else np.full(len(labels["learner"]), np.nan)


def require_free_metric_names(names: Collection[str], axes: Collection[str]) -> None:
    """Refuse a name that the user gave a metric, if the results cannot hold it as a variable.

    Args:
      axes: the names of the sweep's settings.
    """
    taken = {*_IN_RESULTS, *SETTINGS, *axes, "problem"}
    for name in names:
        if not (isinstance(name, str) and re.fullmatch(r"(?!_)\w([\w .+-]*\w)?", name)):
            raise ValueError(
                f"a metric is named {name!r}; name it with letters, digits and inner underscores"
            )
        for clash in {name, layout.index_axis(name)} & taken | {layout.index_axis(name)} & {*names}:
            raise ValueError(
                f"the metric {name!r} needs the name {clash!r}, which the results use for "
                "something else; give the metric another name"
            )


def require_within_limits(runs: int, records: int) -> None:
    for size, most, what in [
        (runs * records, MOST_ERRORS, "× episodes is {:,} errors"),
        (runs, MOST_RUNS, "is {:,} runs"),
    ]:
        if size > most:
            raise ValueError(
                f"learners × settings × seeds {what.format(size)}; "
                f"split the sweep into parts of at most {most:,}"
            )
