"""Checks on users' transitions. Without them, JAX would silently clamp a bad index."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from dualtd_jax.core import checks
from dualtd_jax.core.hyper import check_unit_interval
from dualtd_jax.core.sharding import on_any_mesh
from dualtd_jax.core.transition import Transition
from dualtd_jax.core.types import Array, Flag, PyTree

_MEANINGS = (
    "one step, and use learn for many, or init(streams=) for parallel ones",
    "an entry per step",
    "an entry per step and stream",
)


def checked_log(
    steps: Transition, states: int | None, streams: tuple[int, ...] = ()
) -> tuple[Transition, int]:
    """Validate many steps, and return them as arrays with their number. Arrays are not copied."""
    if not isinstance(steps, Transition):
        raise ValueError(f"steps is a {type(steps).__name__}; pass one dtd.Transition of arrays")
    # An observation that is a tuple is a pytree, unless states are indices.
    pytrees = ("state", "next_state") if states is None else ()
    arrays = {
        name: (jnp if checks.is_traced(field) else np).asarray(field)
        for name, field in steps._asdict().items()
        if isinstance(field, list | range) or (type(field) is tuple and name not in pytrees)
    }
    steps = steps._replace(**arrays)
    fields = [x for x in jax.tree.leaves(steps) if np.ndim(x)]
    if not fields:
        raise ValueError("steps holds a single step; pass arrays, or use learner.update")
    count = len(fields[0])
    steps = checked_steps(steps, states, (count, *streams))
    for name, field in steps._asdict().items():
        for leaf in jax.tree.leaves(field):
            if np.ndim(leaf) and len(leaf) != count:
                raise ValueError(f"{name} has {len(leaf)} entries; pass {count}, one per step")
    if not steps.reward.ndim:
        steps = steps._replace(reward=jnp.full((count, *streams), steps.reward))
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else np.asanyarray(x), steps), count


def checked_steps(steps: Transition, states: int | None, shape: tuple[int, ...] = ()) -> Transition:
    """Validate `steps`, and give each field its dtype. Each must be a scalar or have `shape`.

    A concrete mistake raises a ValueError. A traced state that is out of range cannot, so that
    step's ratio becomes NaN. Padding is not checked, and its numbers are replaced by harmless ones.
    """
    valid = _flag("valid", steps.valid, shape, True)
    steps = steps._replace(
        valid=valid,
        terminated=_flag("terminated", steps.terminated, shape, valid),
        truncated=_flag("truncated", steps.truncated, shape, valid),
        reward=_numbers("reward", steps.reward, shape, valid),
        ratio=_numbers("ratio", steps.ratio, shape, valid),
    )
    if not checks.is_traced(steps.ratio):
        checks.require(steps.ratio >= 0, "ratio", steps.ratio, "π/μ must not be negative")
    for name in "target_probability", "behavior_probability":
        if (given := getattr(steps, name)) is not None:
            probability = _numbers(name, given, shape, valid)
            check_unit_interval(name, probability)
            steps = steps._replace(**{name: probability})
    if states is None:
        for leaf in jax.tree.leaves((steps.state, steps.next_state)):
            if np.ndim(leaf) and np.shape(leaf)[: len(shape)] != shape:
                expected = (*shape, *np.shape(leaf)[len(shape) :])
                checks.require_shape("state", leaf, expected, "an observation per step and stream")
        return steps._replace(
            state=_observations("state", steps.state, valid),
            next_state=_observations("next_state", steps.next_state, valid > steps.terminated),
        )

    return checked_indices(steps, ("state", "next_state"), states, shape)


def checked_indices(
    steps: Transition, names: Sequence[str], count: int, shape: tuple[int, ...]
) -> Transition:
    """Validate the named fields of `steps` as indices below `count`."""
    for name in names:
        index = _numbers(name, getattr(steps, name), shape, steps.valid, dtype=None)
        index, in_range = checked_index(name, index, count)
        steps = steps._replace(**{name: index})
        if checks.is_traced(in_range):
            steps = steps._replace(ratio=jnp.where(in_range, steps.ratio, jnp.nan))
    return steps


@on_any_mesh
def checked_entry(table: Array, observation: ArrayLike) -> jax.Array:
    """A state's row of `table`, or NaN for a traced state that is out of range."""
    index, in_range = checked_index("observation", observation, len(table))
    entry = jnp.asarray(table, float)[index]
    return jnp.where(jnp.reshape(in_range, index.shape + (1,) * (table.ndim - 1)), entry, jnp.nan)


def _observations(name: str, observations: PyTree, used: Flag) -> Any:
    """Require finite `used` observations. NaN in others becomes 0, to keep gradients finite."""

    def checked(leaf: Array) -> Any:
        fits = np.shape(leaf)[: np.ndim(used)] == np.shape(used)
        if not (fits and jnp.issubdtype(jnp.result_type(leaf), jnp.floating)):
            return leaf
        module: Any = jnp if checks.is_traced((leaf, used)) else np
        if np.isfinite(np.asanyarray(leaf)).all() if module is np else used is True:
            return leaf
        kept = module.reshape(used, np.shape(used) + (1,) * (np.ndim(leaf) - np.ndim(used)))
        leaf = module.where(kept | module.isfinite(leaf), leaf, 0)
        if module is np:
            checks.require_finite(name, leaf)
        return leaf

    return jax.tree.map(checked, observations)


def checked_index(name: str, value: ArrayLike, states: int) -> tuple[Any, Any]:
    """Convert an index to int32, and also return whether it is in range."""
    traced = checks.is_traced(value)
    index: Any = value if traced else checks.real_view(name, value)
    if not traced:
        if index.dtype.kind in "iu" and index.min(initial=0) >= 0 and index.max(initial=0) < states:
            return index.astype(np.int32, copy=False), np.broadcast_to(True, index.shape)
        index = index.astype(np.float64)
    elif index.dtype.itemsize < 4:  # too narrow to hold the number of states
        index = index.astype(np.float32)
    in_range = (index >= 0) & (index < states) & (index == index.round())
    if not traced:
        kind = "actions" if "action" in name else "states"
        checks.require(in_range, name, index, f"{kind} are whole numbers from 0 to {states - 1}")
    return index.astype(np.int32), in_range


def _flag(name: str, value: ArrayLike, shape: tuple[int, ...], valid: Flag) -> Any:
    if isinstance(value, bool):
        return value
    flags = _numbers(name, value, shape, valid, dtype=None)
    if flags.dtype == bool:
        return flags
    if not checks.is_traced(flags):
        checks.require((flags == 0) | (flags == 1), name, flags, "pass True or False")
    return flags.astype(bool)


def _numbers(
    name: str, value: ArrayLike, shape: tuple[int, ...], valid: Flag, dtype: type | None = float
) -> Any:
    # If JAX does the masking, give it floats, since a huge int32 state could wrap into range.
    read = checks.real_array if checks.is_traced(valid) else checks.real_view
    array = jnp.asarray(value) if checks.is_traced(value) else read(name, value)
    if array.shape not in ((), shape):
        checks.require_shape(name, array, shape, _MEANINGS[len(shape)])
    if checks.is_traced((array, valid)):
        if not checks.is_traced(array) and not array.ndim:
            return _numbers(name, array, shape, True, dtype)
        array = jnp.asarray(array, dtype)
        return jnp.where(valid, array, jnp.zeros_like(array))
    if not np.all(valid):
        array = np.where(valid if array.ndim else np.any(valid), array, array.dtype.type(0))
    with np.errstate(over="ignore"):
        cast = array if dtype is None else array.astype(jnp.result_type(dtype), copy=False)
    if array.dtype.kind not in "biu":
        cure = f"replace it with a finite number that {cast.dtype} can hold"
        checks.require(np.isfinite(np.asanyarray(cast)), name, array, cure)
    return cast
