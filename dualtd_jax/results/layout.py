"""The axes and metadata of a dataset of results, which the user may have reordered or selected."""

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import xarray

SETTINGS = "learner", "gamma", "lam", "step_size"
FOLDS = {"role": "fold"}  # the attributes of `seed`, where the seeds are folds of one log
_EXTRA = {"role": "setting"}  # marks the coordinate of an extra setting
# By learner, the settings that it takes besides γ and λ. The step size's default is None.
Defaults = Mapping[str, Mapping[str, float | None]]
Shapes = Mapping[str, tuple[int, ...]]  # by metric, the shape of one record: () or (n,)


def coordinate_attrs(
    axes: Sequence[str], defaults: Defaults, folds: bool, metrics: Shapes
) -> dict[str, dict[str, str]]:
    """The metadata that this module reads. On coordinates, it survives selection and arithmetic."""
    attrs = {axis: _EXTRA for axis in axes if axis not in SETTINGS}
    attrs["learner"] = {"axes": " ".join(axes), "defaults": json.dumps(defaults)}
    if metrics:
        attrs["learner"]["metrics"] = json.dumps(dict(metrics))
    return attrs | ({"seed": FOLDS} if folds else {})


def setting_axes(results: "xarray.Dataset") -> list[str]:
    """The usual axes, and those of the extra settings."""
    marked = {str(x) for x in results.coords if _is_marked(results[x], _EXTRA)}
    known = (marked | _swept_axes(results)) & {*results.coords}
    return [*SETTINGS, *sorted(known - {*SETTINGS})]


def lost_axes(results: "xarray.Dataset") -> list[str]:
    """The axes whose coordinates have been dropped, so that the runs' settings are unknown."""
    needed = {"learner", "gamma", "lam", "seed", time_axis(results)} | _swept_axes(results)
    return sorted(needed - {*results.coords})


def time_axis(results: "xarray.Dataset") -> str:
    errors = results.get("error", results)
    found = (x for names in (errors.dims, errors.coords) for x in ("episode", "step") if x in names)
    return next(found, "episode")


def defaults(results: "xarray.Dataset") -> Defaults:
    """Each learner's extra settings with their defaults. Older results record none."""
    return json.loads(_learner_attrs(results).get("defaults", "{}"))


def metrics(results: "xarray.Dataset") -> Shapes:
    """The metrics that the sweep recorded beside the error. The user may have dropped some."""
    listed = json.loads(_learner_attrs(results).get("metrics", "{}"))
    return {name: tuple(shape) for name, shape in listed.items()}


def index_axis(metric: str) -> str:
    """The last dimension of a metric that is a vector."""
    return f"{metric}_index"


def monte_carlo_attribute(gamma: float) -> str:
    """The standard error of the true values. One for each γ lets a folder keep it as it grows."""
    return f"monte_carlo_error_at_gamma_{gamma:.12g}"


def has_folds(results: "xarray.Dataset | xarray.DataArray") -> bool:
    """Whether the seeds are folds of one log. Older results show it by their error's name."""
    marked = "seed" in results.coords and _is_marked(results["seed"], FOLDS)
    return marked or results.attrs.get("error_name") == "Held-out RMS error"


def is_control(results: "xarray.Dataset") -> bool:
    if "hashes" in results.attrs:
        return json.loads(results.attrs["hashes"]).get("the task") == "control"
    return "greedy_value" in results


def is_on_simulator(results: "xarray.Dataset") -> bool:
    """Only stored results show it."""
    return json.loads(results.attrs.get("hashes", "{}")).get("the task", "").endswith("a source")


def _swept_axes(results: "xarray.Dataset") -> set[str]:
    """The axes that the sweep had. Older results record only those of their last request."""
    if axes := _learner_attrs(results).get("axes"):
        return set(axes.split())
    request = str(results.attrs.get("experiment"))
    if not request.startswith(('{"problem":', '{"log":')):
        return set()
    learners = json.loads(request)["learners"].values()
    return {axis for own in learners for axis, x in own.items() if isinstance(x, list)}


def _learner_attrs(results: "xarray.Dataset") -> Mapping[Any, Any]:
    return results["learner"].attrs if "learner" in results.coords else {}


def _is_marked(coordinate: "xarray.DataArray", mark: dict[str, str]) -> bool:
    return mark.items() <= coordinate.attrs.items()
