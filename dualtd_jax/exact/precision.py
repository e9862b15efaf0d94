"""Computing in float64 whatever JAX's precision is, and rounding only the result.

Float32 is too coarse for long horizons, which amplify rounding errors, and for nearly collinear
features.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import ArrayLike

from dualtd_jax.core import checks
from dualtd_jax.core.sharding import on_any_mesh
from dualtd_jax.core.types import PyTree
from dualtd_jax.core.xla import default_device, on_device
from dualtd_jax.exact.float64 import call_with_x64
from dualtd_jax.problems.pairs import pair_sums
from dualtd_jax.problems.problem import Problem

P = ParamSpec("P")
T = TypeVar("T")


def in_float64(function: Callable[P, T]) -> Callable[P, T]:
    """Wrap a function to compute in float64, and to return results in JAX's current precision."""

    @wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        if jax.enable_x64.value:
            return function(*args, **kwargs)

        def compute() -> T:
            named = {name: _widened(value) for name, value in kwargs.items()}
            return function(*map(_widened, args), **named)

        if checks.is_traced((args, kwargs)):
            return call_with_x64(lambda: jax.tree.map(_narrowed, compute()))

        def compute_now(device: object) -> T:
            with jax.enable_x64(True), on_device(device):
                return jax.device_get(compute())

        # A new thread is outside any trace of the caller's, so argument checks see concrete values.
        with ThreadPoolExecutor(1) as pool:
            return jax.tree.map(jnp.asarray, pool.submit(compute_now, default_device()).result())

    return on_any_mesh(wrapped)


def _is_float32(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) and leaf.dtype == np.float32


def _widened(argument: PyTree) -> Any:
    if not any(map(_is_float32, jax.tree.leaves(argument))):
        return argument
    wide = jax.tree.map(lambda x: x.astype(np.float64) if _is_float32(x) else x, argument)
    if isinstance(argument, Problem) and argument.terminal.ndim == 1:
        return _without_rounding(replace(wide, labels=argument.labels))
    return wide


def _narrowed(leaf: ArrayLike) -> jax.Array:
    array = jnp.asarray(leaf)
    return array.astype(array.dtype.name.replace("64", "32"))


def rescaled(probabilities: jax.Array, sums: jax.Array) -> jax.Array:
    """Renormalise probabilities, since a sum left below 1 by rounding would act as a discount."""
    rounded = jnp.abs(sums - 1) <= checks.ROW_SUM_TOLERANCE
    return probabilities / lax.stop_gradient(jnp.where(rounded, sums, 1))


def _without_rounding(problem: Problem) -> Problem:
    state, action, _, probability, *_ = problem.outcomes
    probability = rescaled(probability, jnp.asarray(pair_sums(problem, probability))[state, action])
    policy, behavior = jax.tree.map(
        lambda x: rescaled(x, x.sum(1, keepdims=True)), (problem.policy, problem.behavior)
    )
    outcomes = problem.outcomes._replace(probability=probability)
    return replace(problem, outcomes=outcomes, policy=policy, behavior=behavior)
