"""The learners, settings and seeds that a sweep was asked for."""

import difflib
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from dualtd_jax.core import checks
from dualtd_jax.core.hyper import BASIC_SETTINGS, Hyper, check_step_size, meant_setting
from dualtd_jax.learners.contract import Learner
from dualtd_jax.results.frame import RESERVED

# One learner, or a mapping from names to learners, to functions that build them, or to pairs of
# either and its own axes. `Grid.of` checks it.
Learners: TypeAlias = object

_DEFAULT = np.array([np.nan])
# A mistyped argument of `sweep` arrives as an axis.
_ARGUMENTS = "seeds", "episodes", "max_steps", "total_steps", "record_every", "keep_weights"


@dataclass(frozen=True)
class Entry:
    """A learner and its own values on each axis. NaN stands for the default step size."""

    learner: Any
    axes: dict[str, np.ndarray]
    own: tuple[str, ...] = ()  # the axes that were given for this learner alone

    def defaults(self) -> dict[str, float | None]:
        """The settings that results may hold at NaN. The default step size is not one number."""
        extras = {axis: np.float64(x) for axis, x in self.learner.setting_defaults().items()}
        step_size: dict[str, float | None] = {"step_size": None}
        return (step_size if self.learner.takes_step_size() else {}) | {
            axis: _as_typed(x, single=False) for axis, x in extras.items() if _can_be_axis(axis)
        }


@dataclass(frozen=True)
class Grid:
    entries: dict[str, Entry]
    coordinates: dict[str, np.ndarray]  # every value that some learner has, on each axis
    shared: tuple[str, ...] = ()  # the axes that were given for all learners

    @classmethod
    def of(cls, learners: Learners, shared: Mapping[str, ArrayLike | None]) -> "Grid":
        """The grid of learners as they were given, which `prepared` makes ready to run."""
        if not isinstance(learners, Mapping):
            learners = {"learner": learners}
        if not learners or not all(isinstance(name, str) for name in learners):
            raise ValueError("learners needs at least one entry, and names that are strings")
        entries = {name: _entry(name, given, shared) for name, given in learners.items()}
        return cls(entries, _all_coordinates(entries), tuple(shared))

    def prepared(self, prepare: Callable[[Entry], Learner]) -> "Grid":
        """The grid of the learners that `prepare` makes, each on only the axes that it takes."""
        entries, known = {}, {*BASIC_SETTINGS}
        for name, entry in self.entries.items():
            with checks.naming(f"learner {name!r}"):
                learner = prepare(entry)
                entries[name] = Entry(learner, axes := _taken(learner, entry))
                hyper = Hyper(**axes | {"step_size": None})
                learner.check(hyper.with_defaults(learner.setting_defaults()))
                known.update(learner.setting_defaults())
        _require_known_axes(self.shared, known)
        return Grid(entries, _all_coordinates(entries))

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.entries), *map(len, self.coordinates.values())

    def settings(self, name: str) -> tuple[Hyper, np.ndarray]:
        """A learner's settings, as flat arrays, and the place of each in the flattened grid."""
        axes = self.entries[name].axes
        positions = [
            _positions(x, axes.get(axis, _DEFAULT)) for axis, x in self.coordinates.items()
        ]
        mesh: Any = np.ix_(np.array([list(self.entries).index(name)]), *positions)
        places = np.ravel_multi_index(mesh, self.shape)
        every = map(np.ravel, np.meshgrid(*axes.values(), indexing="ij"))
        given = {axis: x for axis, x in zip(axes, every, strict=True) if not np.isnan(x[0])}
        defaults = self.entries[name].learner.setting_defaults()
        defaults = {axis: np.full(places.size, x, float) for axis, x in defaults.items()}
        return Hyper(**defaults | given), places.ravel()


def seed_list(seeds: ArrayLike) -> np.ndarray:
    """Seeds given as a count or as a list of distinct numbers."""
    if np.ndim(seeds) == 0:
        return np.arange(checks.whole_number("seeds", seeds, most=2**26))
    numbers = _axis("seeds", checks.finite_array("seeds", seeds))
    whole = (numbers >= 0) & (numbers < 2**32) & (numbers == np.floor(numbers))
    checks.require(whole, "seeds", numbers, "seeds are whole numbers from 0 to 2**32 - 1")
    return numbers.astype(np.int64)


def _entry(name: str, given: Any, shared: Mapping[str, ArrayLike | None]) -> Entry:
    has_grid = type(given) in (tuple, list) and len(given) == 2 and isinstance(given[1], Mapping)
    learner, own = given if has_grid else (given, {})
    with checks.naming(f"learner {name!r}"):
        both = {
            axis: x
            for axis, x in {**shared, **own}.items()
            if x is not None or axis in BASIC_SETTINGS
        }
        for axis in both.keys() - BASIC_SETTINGS:
            if not isinstance(axis, str) or meant_setting(axis):
                raise ValueError(
                    f"there is no axis {axis!r}; did you mean {meant_setting(str(axis))!r}?"
                )
        names = [*BASIC_SETTINGS, *sorted(both.keys() - BASIC_SETTINGS)]
        axes = {axis: _coordinates(axis, both[axis]) for axis in names}
        Hyper(axes["gamma"], axes["lam"])
    return Entry(learner, axes, tuple(own))


def _taken(learner: Learner, entry: Entry) -> dict[str, np.ndarray]:
    known = [*BASIC_SETTINGS, *learner.setting_defaults()]
    _require_known_axes(entry.own, known)
    axes = {axis: x for axis, x in entry.axes.items() if axis in known}
    for axis in axes.keys() - BASIC_SETTINGS:
        if not _can_be_axis(axis):
            raise ValueError(f"results cannot have an axis {axis!r}; give the setting another name")
    if learner.takes_step_size():
        return axes
    if "step_size" in entry.own and not np.isnan(axes["step_size"][0]):
        raise ValueError("it has no step size; remove that from its grid")
    return axes | {"step_size": _DEFAULT}


def _can_be_axis(name: str) -> bool:
    return name not in RESERVED and name.isidentifier() and not name.startswith("_")


def _require_known_axes(names: Iterable[str], known: Collection[str]) -> None:
    for name in (name for name in names if name not in known):
        nearest = difflib.get_close_matches(name, [*known, *_ARGUMENTS], n=1)
        cure = (
            f"did you mean {nearest[0]!r}?"
            if nearest
            else "list a rule's or a policy's in extra_settings, a learner's in setting_defaults"
        )
        raise ValueError(f"there is no axis {name!r} for these learners; {cure}")


def _all_coordinates(entries: dict[str, Entry]) -> dict[str, np.ndarray]:
    """On an axis that it lacks, a learner lies at NaN."""
    every = [entry.axes for entry in entries.values()]
    names = [*BASIC_SETTINGS, *sorted(set().union(*every) - {*BASIC_SETTINGS})]
    return {name: _union([axes.get(name, _DEFAULT) for axes in every]) for name in names}


def _coordinates(name: str, values: ArrayLike | None) -> np.ndarray:
    if values is None:
        if name != "step_size":
            raise ValueError(f"{name} is missing; pass a number from 0 to 1, or a list of them")
        return _DEFAULT
    if name == "step_size":
        check_step_size(values)
    elif name not in BASIC_SETTINGS:
        checks.finite_array(name, values)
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
