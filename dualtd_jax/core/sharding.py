"""Support for arrays sharded on a mesh with explicit axes, which is `jax.make_mesh`'s default.

On such a mesh, each gather and scan must state the sharding of its result. We switch to automatic
axes, which leaves that to the compiler.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import jax
from jax.sharding import auto_axes, use_abstract_mesh

from dualtd_jax.core.programs import is_tracing

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def on_any_mesh(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Wrap `function` to accept sharded arrays. Results are replicated, except on a `vmap` axis."""

    @wraps(function)
    def call(*args: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        sharded = list(filter(_is_explicit, jax.tree.leaves((args, keywords))))
        if not sharded:
            return function(*args, **keywords)

        def with_automatic_axes(*automatic: jax.Array) -> Result:
            arrays = dict(zip(map(id, sharded), automatic, strict=True))

            def swapped(argument: Any) -> Any:
                if not any(map(_is_explicit, jax.tree.leaves(argument))):
                    return argument  # a copy would lose its state labels
                return jax.tree.map(lambda leaf: arrays.get(id(leaf), leaf), argument)

            return function(*map(swapped, args), **{k: swapped(x) for k, x in keywords.items()})

        first = sharded[0]
        mesh = jax.typeof(first).sharding.mesh
        with use_abstract_mesh(mesh) if is_tracing() else jax.set_mesh(first.sharding.mesh):
            return auto_axes(with_automatic_axes, axes=mesh.explicit_axes, out_sharding=jax.P())(
                *sharded
            )

    return call


def _is_explicit(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and bool(jax.typeof(leaf).sharding.mesh.explicit_axes)
