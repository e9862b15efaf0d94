"""The coordinates of a folder after it grows, on which each setting appears once.

A learner's runs are stored at NaN on an extra axis until a sweep gives it a value there. From then
on, its runs with the default are stored at the default's value.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dualtd_jax.results.frame import Frame, Labels, on_axis
from dualtd_jax.results.layout import SETTINGS


def extended(request: Frame, stored: Frame | None, runs: Sequence[Labels]) -> Frame:
    """The frame with room for both frames and for these runs."""
    frames = [request, *filter(None, [stored])]
    axes = {
        axis: _joined([*(x.settings[axis] for x in frames), *(x[axis] for x in runs)], axis)
        for axis in SETTINGS
    }
    seeds = _joined([*(x.seeds for x in frames), *(x["seed"] for x in runs)], "seed")
    defaults = {**frames[-1].defaults, **request.defaults}
    basic = replace(request, settings=axes, seeds=seeds, wanted=True, defaults=defaults)

    learners = np.concatenate([np.zeros(0, int), *map(basic.learners_of, runs)])
    requested, extras = np.isin(axes["learner"], request.settings["learner"]), {}
    for axis in sorted(set().union(*(x.extras for x in frames), *runs) - {*SETTINGS, "seed"}):
        values = np.concatenate([np.zeros(0), *(on_axis(axis, labels) for labels in runs)])
        default = basic.default(axis)
        given = [np.isin(axes["learner"], _learners_with_values(x, axis)) for x in frames]
        swept = np.any(given, 0)
        swept[learners[~np.isnan(values) & (values != default[learners])]] = True
        if (own := [x.settings[axis] for x in frames if axis in x.settings]) or swept.any():
            more = values[swept[learners]], default[swept & requested & ~given[0]]
            extras[axis] = _joined([*own, *more, np.full((~swept).sum(), np.nan)], axis), swept

    grown = replace(basic, settings=axes | {axis: x for axis, (x, _) in extras.items()})
    wanted = np.ones(grown.shape, bool)
    for number, (values, swept) in enumerate(extras.values(), len(SETTINGS)):
        np.moveaxis(wanted, number, 1)[np.ix_(~swept, ~np.isnan(values))] = False
    return replace(grown, wanted=wanted.ravel())


def moves_runs(stored: Frame, grown: Frame) -> bool:
    """Whether some stored run moves from NaN to its default's value."""
    return any(
        np.isin(_learners_at_default(stored, axis), _learners_with_values(grown, axis)).any()
        for axis in stored.extras
    )


def _learners_at_default(frame: Frame, axis: str) -> np.ndarray:
    has_default = ~np.isnan(frame.default(axis))
    return frame.settings["learner"][frame.learners_at(axis, at_nan=True) & has_default]


def _learners_with_values(frame: Frame, axis: str) -> np.ndarray:
    return frame.settings["learner"][frame.learners_at(axis, at_nan=False)]


def _joined(parts: Sequence[np.ndarray], axis: str) -> np.ndarray:
    """The distinct values in order of appearance, but sorted if a numeric axis has grown."""
    found = np.concatenate(parts)
    _, first = np.unique(found, return_index=True)
    as_they_come = axis == "learner" or first.max() < len(parts[0])
    return found[np.sort(first) if as_they_come else first]
