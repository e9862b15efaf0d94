"""Computing in float64 whenever no transformation stands in the way."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp

from dualtd_jax import checks

P = ParamSpec("P")
T = TypeVar("T")


def in_float64_if_concrete(function: Callable[P, T]) -> Callable[P, T]:
    """A squares the features' condition number, which float32 often cannot bear."""

    @wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        if jax.enable_x64.value or checks.is_traced((args, kwargs)):
            return function(*args, **kwargs)

        def compute() -> Any:
            with jax.enable_x64(True):
                return jax.device_get(function(*args, **kwargs))

        # A new thread is outside any trace that the caller is in, where `enable_x64` would break.
        with ThreadPoolExecutor(1) as pool:
            return jax.tree.map(jnp.asarray, pool.submit(compute).result())

    return wrapped
