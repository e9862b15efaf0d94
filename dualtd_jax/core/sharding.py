"""Taking arrays that are sharded on a mesh with explicit axes, as `jax.make_mesh` makes by default.

There, each gather and scan must state its result's sharding. We leave that to the compiler.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import jax
from jax.sharding import auto_axes, use_abstract_mesh

from dualtd_jax.core.programs import is_tracing

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def on_any_mesh(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`function`, whose results are then replicated, except along the axis of a `vmap`."""

    @wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        sharded = list(filter(_is_explicit, jax.tree.leaves((args, keywords))))
        if not sharded:
            return function(*args, **keywords)

        def given(*automatic: jax.Array) -> Any:
            arrays = dict(zip(map(id, sharded), automatic, strict=True))

            def swapped(argument: Any) -> Any:
                if not any(map(_is_explicit, jax.tree.leaves(argument))):
                    return argument  # with its labels, which a copy would lose
                return jax.tree.map(lambda leaf: arrays.get(id(leaf), leaf), argument)

            return function(*map(swapped, args), **{k: swapped(x) for k, x in keywords.items()})

        first = sharded[0]
        mesh = jax.typeof(first).sharding.mesh
        with use_abstract_mesh(mesh) if is_tracing() else jax.set_mesh(first.sharding.mesh):
            return auto_axes(given, axes=mesh.explicit_axes, out_sharding=jax.P())(*sharded)

    return call


def _is_explicit(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and bool(jax.typeof(leaf).sharding.mesh.explicit_axes)
