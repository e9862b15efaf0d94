"""The variables, attributes and groups that the user added to `results.nc`, which growth keeps."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import h5py
import numpy as np
import pandas
import xarray

from dualtd_jax.results import layout, storage, stored_problem
from dualtd_jax.results.frame import Frame

ROOT = "/"


@dataclass(frozen=True)
class Additions:
    added: xarray.Dataset = field(default_factory=xarray.Dataset)  # variables and coordinates
    groups: dict[str, xarray.Dataset] = field(default_factory=dict)  # by path
    attrs: dict[str, dict[str, Any]] = field(default_factory=dict)  # of the sweep's variables

    def joined_to(self, results: xarray.Dataset) -> xarray.Dataset:
        results = results.assign_coords(self.added.coords).assign(self.added.data_vars)
        for name, variable in results.variables.items():
            variable.attrs = self.attrs.get(str(name), {}) | variable.attrs
        return results


def read(path: Path, ours: Collection[str], grown: Frame) -> Additions:
    """The additions, laid out on the grown frame. Raises ValueError if one cannot be kept."""
    with storage.opened(path) as results:
        axes = [*layout.setting_axes(results), "seed", layout.time_axis(results)]
        attrs = {name: results[name].attrs for name in (*ours, *axes) if name in results}
        old = {axis: results.indexes[axis] for axis in axes if axis in results.indexes}
    groups = {}
    for name in [ROOT, *storage.groups(path)]:
        # Undecoded, so that whole numbers and packed ones are written back as they are.
        with storage.opened(path, name, mask_and_scale=False) as group:
            groups[name] = group.drop_vars(attrs if name == ROOT else ()).load().drop_encoding()

    _require_no_links(path, groups)
    new, fitted = grown.empty_dataset(), {}
    _require_free_names(path, groups, {*new.dims} - {*old}, grown)
    for name, group in groups.items():
        # A dimension is the root's unless the group, or one above it, has a coordinate for it.
        above = [name, *map(str, PurePosixPath(name).parents)]
        own = {axis for parent in above for axis in groups[parent].coords}
        shared = {x: old[x] for x in old.keys() - own if group.sizes.get(x) == len(old[x])}
        try:
            fitted[name] = _reindexed(group, shared, new)
            _try_writing(fitted[name], attrs if name == ROOT else {})
        except (AttributeError, TypeError, ValueError, NotImplementedError) as error:
            what = f"the group {name!r}" if name != ROOT else "what was added"
            listed = f" ({', '.join(map(str, group.variables))})" * bool(group.variables)
            raise _not_kept(path, what + listed, str(error)) from None
    return Additions(fitted.pop(ROOT), fitted, attrs)


def _require_no_links(path: Path, groups: Collection[str]) -> None:
    if h5py.is_hdf5(path):
        with storage.reading(path), h5py.File(path) as file:
            for name in (str(PurePosixPath(group, x)) for group in groups for x in file[group]):
                if not isinstance(file.get(name, getlink=True), h5py.HardLink):
                    raise _not_kept(path, repr(name), "netCDF has no links")


def _require_free_names(
    path: Path, groups: Mapping[str, xarray.Dataset], new_axes: set[Hashable], grown: Frame
) -> None:
    added = groups[ROOT]
    names = {*added.variables, *added.dims}
    for name in new_axes & names:
        raise _not_kept(path, repr(name), "the sweep has an axis of that name")
    for name in grown.metrics.keys() & (names | {group.lstrip(ROOT) for group in groups}):
        raise _not_kept(path, repr(name), "the sweep records a metric of that name")
    for name in {stored_problem.GROUP.lstrip(ROOT)} & names:
        raise _not_kept(path, repr(name), "the problem is stored under that name")
    sizes = {layout.index_axis(name): shape[0] for name, shape in grown.metrics.items() if shape}
    for dim, size in (sizes | {"weight": grown.width}).items():
        if size and added.sizes.get(dim, size) != size:
            raise _not_kept(path, f"what lies along {dim!r}", "only part of it was selected")


def _reindexed(
    group: xarray.Dataset, old: Mapping[str, pandas.Index], new: xarray.Dataset
) -> xarray.Dataset:
    """The group on the new coordinates, where its variables have missing values."""
    # Results drop the step size's axis when every learner uses its default.
    group = group.squeeze([axis for axis in old if axis not in new.dims])
    axes = [x for x in old if x in new.dims and not old[x].equals(new.indexes[x])]
    fills = {name: _fill_value(x) for name, x in group.variables.items() if {*axes} & {*x.dims}}
    labelled = group.assign_coords({axis: old[axis] for axis in axes})
    group = labelled.reindex({axis: new.indexes[axis] for axis in axes}, fill_value=fills)
    for name in (name for name in fills if group[name].dtype.kind in "iu"):
        group[name].attrs["_FillValue"] = fills[name]
    return group.drop_vars(axes)


def _fill_value(variable: xarray.Variable) -> Any:
    kind = variable.dtype.kind
    if kind in "iu":
        usual = variable.dtype.type(np.iinfo(variable.dtype).max)
    else:
        usual = {"b": False, "S": b"", "U": "", "O": ""}.get(kind, np.nan)
    return variable.attrs.get("_FillValue", variable.attrs.get("missing_value", usual))


def _try_writing(group: xarray.Dataset, attrs: Mapping[str, Mapping[str, object]]) -> None:
    """Fail before the sweep runs if the file holds something that xarray cannot write back."""
    stand_ins = {name: ((), 0, own) for name, own in attrs.items() if own}
    xarray.Dataset(stand_ins).to_netcdf(engine="h5netcdf")
    group.to_netcdf(engine="h5netcdf")


def _not_kept(path: Path, what: str, why: str) -> ValueError:
    return ValueError(
        f"{path} cannot grow and keep {what}, because: {why}; move that to a file of its own"
    )
