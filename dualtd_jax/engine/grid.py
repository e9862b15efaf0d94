"""The learners, settings and seeds that a sweep was asked for."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dualtd_jax import checks
from dualtd_jax.hyper import Hyper, check_step_size
from dualtd_jax.learners.contract import Learner

AXES = ("gamma", "lam", "step_size")


@dataclass(frozen=True)
class Entry:
    """A learner and its own values on each axis. NaN stands for the default step size."""

    learner: Any
    axes: dict[str, np.ndarray]


@dataclass(frozen=True)
class Grid:
    entries: dict[str, Entry]
    coordinates: dict[str, np.ndarray]  # every value that some learner has, on each axis

    @classmethod
    def of(cls, learners: Any, shared: Mapping[str, Any]) -> "Grid":
        """The grid of learners as they were given, which `prepared` makes ready to run."""
        if not isinstance(learners, Mapping):
            learners = {"learner": learners}
        if not learners or not all(isinstance(name, str) for name in learners):
            raise ValueError("learners needs at least one entry, and names that are strings")
        entries = {name: _entry(name, given, shared) for name, given in learners.items()}
        coordinates = {axis: _union([e.axes[axis] for e in entries.values()]) for axis in AXES}
        return cls(entries, coordinates)

    def prepared(self, prepare: Callable[[Entry], Learner]) -> "Grid":
        """The grid with the learners that `prepare` makes, checked against their settings."""
        entries = {}
        for name, entry in self.entries.items():
            with checks.naming(f"learner {name!r}"):
                entries[name] = Entry(prepare(entry), entry.axes)
                entries[name].learner.check(Hyper(entry.axes["gamma"], entry.axes["lam"]))
        return Grid(entries, self.coordinates)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.entries), *map(len, self.coordinates.values())

    def settings(self, name: str) -> tuple[Hyper, np.ndarray]:
        """A learner's settings, as flat arrays, and the place of each in the flattened grid."""
        axes = self.entries[name].axes
        positions = [_positions(self.coordinates[axis], axes[axis]) for axis in AXES]
        mesh: Any = np.ix_(np.array([list(self.entries).index(name)]), *positions)
        places = np.ravel_multi_index(mesh, self.shape)
        gamma, lam, step_size = (x.ravel() for x in np.meshgrid(*axes.values(), indexing="ij"))
        return Hyper(gamma, lam, None if np.isnan(step_size[0]) else step_size), places.ravel()


def seed_list(seeds: Any) -> np.ndarray:
    """Seeds given as a count or as a list of distinct numbers."""
    if np.ndim(seeds) == 0:
        return np.arange(checks.whole_number("seeds", seeds, most=2**26))
    numbers = _axis("seeds", checks.finite_array("seeds", seeds))
    whole = (numbers >= 0) & (numbers < 2**32) & (numbers == np.floor(numbers))
    checks.require(whole, "seeds", numbers, "seeds are whole numbers from 0 to 2**32 - 1")
    return numbers.astype(np.int64)


def _entry(name: str, given: Any, shared: Mapping[str, Any]) -> Entry:
    has_grid = type(given) in (tuple, list) and len(given) == 2 and isinstance(given[1], Mapping)
    learner, own = given if has_grid else (given, {})
    with checks.naming(f"learner {name!r}"):
        checks.require_known("axis", own, AXES)
        axes = {axis: _coordinates(axis, {**shared, **own}[axis]) for axis in AXES}
        Hyper(axes["gamma"], axes["lam"])
    return Entry(learner, axes)


def _coordinates(name: str, values: Any) -> np.ndarray:
    if values is None:
        if name != "step_size":
            raise ValueError(f"{name} is missing; pass a number from 0 to 1, or a list of them")
        return np.array([np.nan])
    if name == "step_size":
        check_step_size(values)
    numbers = np.atleast_1d(checks.real_array(name, values))
    single = np.asarray(values).dtype == np.float32
    rounded = [_as_typed(number, single) for number in numbers.ravel()]
    return _axis(name, np.reshape(rounded, numbers.shape))


def _as_typed(number: float, single: bool) -> float:
    """The number without the noise that `linspace` and float32 add to it."""
    if not single:
        return float(f"{number:.12g}")
    short = float(f"{number:.6g}")
    return short if math.isclose(short, number, rel_tol=2**-23) else float(str(np.float32(number)))


def _axis(name: str, numbers: np.ndarray) -> np.ndarray:
    if numbers.ndim != 1 or not numbers.size:
        raise ValueError(f"{name} has shape {numbers.shape}; pass a flat list that is not empty")
    first = np.zeros(len(numbers), bool)
    first[np.unique(numbers, return_index=True)[1]] = True
    checks.require(first, name, numbers, "it is there twice, so remove one")
    return numbers


def _union(axes: list[np.ndarray]) -> np.ndarray:
    if all(np.array_equal(axis, axes[0], equal_nan=True) for axis in axes):
        return axes[0]
    return np.unique(np.concatenate(axes))


def _positions(coordinates: np.ndarray, values: np.ndarray) -> np.ndarray:
    order = np.argsort(coordinates)
    return order[np.searchsorted(coordinates, values, sorter=order)]
