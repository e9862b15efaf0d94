"""The coordinates of a set of runs, and pieces of their results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import xarray

SETTINGS = "learner", "gamma", "lam", "step_size"
CONTROL_VALUES = "greedy_value", "optimal_value"
# What results, their files, their tables and `Hyper` already use, so that no extra axis may.
RESERVED = frozenset(
    """learner seed episode step weight weights error initial_error diverged ran updates precision
    kernel greedy_value optimal_value place order wanted provenance file allow_pickle row mean low
    high score seeds metric held_out at_edge grid_settings grid_runs grid_diverged count index Index
    replace traceless unchecked""".split()  # noqa: SIM905
)
_EXTRA = {"role": "setting"}  # marks the coordinate of an extra setting
MOST_ERRORS = 2**32
MOST_RUNS = 2**28
BYTES_PER_RUN = 20  # apart from its errors

Labels = dict[str, np.ndarray]  # a value on each axis for each setting, and "seed", the seeds


class Runs(NamedTuple):
    """Results whose fields broadcast to (settings, seeds)."""

    error: Any  # has the records as a third axis
    initial_error: Any
    updates: Any
    precision: Any  # 0 for a run that is not there
    kernel: Any
    weights: Any = None  # if they are kept, with a third axis
    greedy_value: Any = None  # this and the next, for control
    optimal_value: Any = None


class Piece(NamedTuple):
    labels: Labels
    runs: Runs


@dataclass(frozen=True, eq=False)
class Frame:
    """A place is an index into the flattened settings. NaN stands for a default, or for none."""

    settings: dict[str, np.ndarray]
    seeds: np.ndarray
    time: str
    times: np.ndarray
    dtype: np.dtype  # of the errors
    wanted: Any = True  # a mask of places, where learners have grids of their own
    width: int = 0  # of the final weights, if they are kept

    @classmethod
    def of(cls, results: "xarray.Dataset") -> "Frame":
        axes = setting_axes(results)
        settings = {x: results[x].values if x in results else np.array([np.nan]) for x in axes}
        settings["learner"] = settings["learner"].astype(str)
        time = "episode" if "episode" in results else "step"
        wanted = results["wanted"].values.ravel() if "wanted" in results else True
        dtype = results["error"].dtype if "error" in results else np.dtype(results.attrs["dtype"])
        return cls(
            settings,
            results["seed"].values,
            time,
            results[time].values,
            dtype,
            wanted,
            results.sizes.get("weight", 0),
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.settings.values()))

    @property
    def size(self) -> tuple[int, int]:
        """The numbers of places and of seeds."""
        return math.prod(self.shape), len(self.seeds)

    @property
    def run_bytes(self) -> int:
        return (len(self.times) + self.width) * self.dtype.itemsize + BYTES_PER_RUN

    def labels(self, places: np.ndarray, seeds: np.ndarray) -> Labels:
        pairs = zip(self.settings.items(), np.unravel_index(places, self.shape), strict=True)
        return {axis: values[at] for (axis, values), at in pairs} | {"seed": self.seeds[seeds]}

    def locate(self, labels: Labels) -> tuple[np.ndarray, np.ndarray]:
        """The places and the seeds' positions, with −1 for those that are not wanted here."""
        *indices, seeds = (x.get_indexer(_on(axis, labels)) for axis, x in self._indices.items())
        places = np.ravel_multi_index(indices, self.shape, "clip")
        wanted = np.broadcast_to(self.wanted, self.size[0])[places]
        for axis in labels.keys() - self._indices.keys():
            wanted &= np.isnan(labels[axis])
        return np.where(wanted & (np.min(indices, 0) >= 0), places, -1), seeds

    def shares(self, count: int) -> np.ndarray:
        """Each run's share, (places, seeds), or −1. Each learner's runs are dealt out equally."""
        shares = np.full(self.size, -1, np.min_scalar_type(-count))
        wanted = np.broadcast_to(self.wanted, len(shares)).reshape(self.shape[0], -1)
        # A seed's runs stay together, to share its samples, and added seeds spread over all shares.
        in_turn = np.argsort(np.arange(len(self.seeds)) % count, kind="stable")
        for rows, chosen in zip(np.split(shares, len(wanted)), wanted, strict=True):
            sizes = np.diff(np.arange(count + 1) * (chosen.sum() * len(self.seeds)) // count)
            runs = np.arange(count).astype(shares.dtype).repeat(sizes)
            rows[np.ix_(chosen, in_turn)] = runs.reshape(len(self.seeds), -1).T
        return shares

    def extended(self, others: Sequence[Labels]) -> "Frame":
        """The frame with room for these runs too. An axis that gains numbers is sorted."""
        extras = sorted(set(self.settings).union(*others) - {*SETTINGS, "seed"})
        axes = {x: self.settings.get(x, np.array([np.nan])) for x in (*SETTINGS, *extras)}
        axes["seed"] = self.seeds
        for axis, own in axes.items():
            found = np.concatenate([own, *(_on(axis, labels) for labels in others)])
            _, first = np.unique(found, return_index=True)
            as_they_come = axis == "learner" or len(first) == len(own)
            axes[axis] = found[np.sort(first) if as_they_come else first]
        seeds = axes.pop("seed")
        return Frame(axes, seeds, self.time, self.times, self.dtype, width=self.width)

    def empty_dataset(self) -> "xarray.Dataset":
        """The coordinates, with no step size if every learner has its default."""
        import xarray  # slow to import, and it reads files

        coordinates: dict[str, Any] = self.settings | {"seed": self.seeds, self.time: self.times}
        coordinates |= {x: (x, coordinates[x], _EXTRA) for x in self.settings.keys() - SETTINGS}
        if np.isnan(self.settings["step_size"]).all():
            del coordinates["step_size"]
        return xarray.Dataset(coords=coordinates)

    @cached_property
    def _indices(self) -> dict[str, Any]:
        import pandas  # slow to import

        axes = self.settings | {"seed": self.seeds}
        indices = {axis: pandas.Index(values) for axis, values in axes.items()}
        for index in indices.values():
            index.get_indexer(index[:1])  # builds its table now: threads must not race to
        return indices


def setting_axes(results: Any) -> list[str]:
    """The usual axes, and those of a dataset's extra settings."""
    extras = (str(x) for x in results.coords if _EXTRA.items() <= results[x].attrs.items())
    return [*SETTINGS, *sorted(extras)]


def _on(axis: str, labels: Labels) -> np.ndarray:
    return labels[axis] if axis in labels else np.full(len(labels["learner"]), np.nan)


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
