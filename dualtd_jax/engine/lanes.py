"""A `vmap` for the CPU that keeps the runs in an array's last axes, its *lanes*.

`jax.vmap` moves batch axes to the front, which leaves the innermost loops running over a few
weights. Here a function is traced for one run and replayed on arrays of shape `shape + lanes`,
so that every loop ends in a long, contiguous axis. A value that does not vary along a lane axis
has size 1 there and is computed once, which is how step sizes come to share a trace.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from dualtd_jax.engine.rewrites import rewrite
from dualtd_jax.fusion import ELEMENTWISE, materialize

_VIEWS = frozenset(
    {"dynamic_slice", "reshape", "slice", "split", "squeeze", "transpose", "unstack"}
)
_INLINED = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_REDUCTIONS = {
    "reduce_and": lax.bitwise_and,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_or": lax.bitwise_or,
    "reduce_sum": lax.add,
}
_LONGEST_UNROLLED, _NARROWEST_STRIP = 32, 16


def in_lanes(function: Callable[..., Any], rank: int) -> Callable[..., Any]:
    """`function` for arguments and results whose every array ends in `rank` lane axes."""

    def mapped(*args: Any) -> Any:
        one_run = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape[: leaf.ndim - rank], leaf.dtype), args
        )
        jaxpr, result = jax.make_jaxpr(function, return_shape=True)(*one_run)
        outputs = _Replay(rank).run(jaxpr, [_Value(leaf) for leaf in jax.tree.leaves(args)])
        return jax.tree.unflatten(jax.tree.structure(result), [x.array for x in outputs])

    return mapped


def vmap_lanes(function: Callable[..., Any], rank: int) -> Callable[..., Any]:
    """The same mapping as `in_lanes`, left to `jax.vmap`. All its results have the same lanes."""
    if not rank:
        return function
    inner = vmap_lanes(function, rank - 1)

    def mapped(*args: Any) -> Any:
        axes = jax.tree.map(lambda leaf: -1 if leaf.shape[-1] > 1 else None, args)
        args = jax.tree.map(lambda leaf: leaf if leaf.shape[-1] > 1 else leaf[..., 0], args)
        if not jax.tree.leaves(axes):
            return shared(inner(*args), 1)
        return jax.vmap(inner, axes, out_axes=-1)(*args)

    return mapped


def shared(tree: Any, rank: int) -> Any:
    """Arrays that are the same for all runs, with lane axes of size 1."""

    def expand(leaf: Any) -> Any:
        array = leaf if hasattr(leaf, "shape") else jnp.asarray(leaf)
        return array.reshape(array.shape + (1,) * rank)

    return jax.tree.map(expand, tree)


class _Value:
    """An array, and what XLA would do to get it.

    XLA computes an operand inside the loop that uses it. If that loop is larger than the operand
    the work is repeated, so a *pending* operand is stored first. A *constant* one is left alone,
    for XLA to fold.
    """

    def __init__(self, array: jax.Array, pending: bool = False, constant: bool = False) -> None:
        self.array, self.pending, self.constant = array, pending and not constant, constant

    def store(self) -> jax.Array:
        if self.pending:
            self.array, self.pending = materialize(self.array), False
        return self.array


class _Replay(NamedTuple):
    rank: int

    def run(self, closed: Any, inputs: Sequence[_Value]) -> list[_Value]:
        jaxpr = closed.jaxpr
        known = dict(zip(jaxpr.constvars, map(self._constant, closed.consts), strict=True))
        known.update(zip(jaxpr.invars, inputs, strict=True))

        def read(atom: Any) -> _Value:
            if isinstance(atom, core.Var):
                return known[atom]
            return self._constant(jnp.asarray(atom.val, atom.aval.dtype))

        for equation in jaxpr.eqns:
            outputs = self._apply(equation, [read(atom) for atom in equation.invars])
            known.update(zip(equation.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _constant(self, array: Any) -> _Value:
        return _Value(shared(jnp.asarray(array), self.rank), constant=True)

    def _lanes(self, array: jax.Array) -> tuple[int, ...]:
        return array.shape[array.ndim - self.rank :]

    def _apply(self, equation: Any, operands: list[_Value]) -> list[_Value]:
        name, params = equation.primitive.name, equation.params
        if name in _INLINED:
            return self.run(params[_INLINED[name]], operands)
        lanes = jnp.broadcast_shapes((1,) * self.rank, *(self._lanes(x.array) for x in operands))
        if simpler := rewrite(equation, in_lanes=math.prod(lanes) > 1):
            shapes = (jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in equation.invars)
            return self.run(jax.make_jaxpr(simpler)(*shapes), operands)

        constant = all(x.constant for x in operands)
        if name in ELEMENTWISE:
            shape = equation.outvars[0].aval.shape + lanes
            result = equation.primitive.bind(*(_spread(x, shape) for x in operands), **params)
            return [_Value(result, True, constant)]
        if name == "broadcast_in_dim":
            (operand,), shape = operands, params["shape"] + lanes
            axes = (*params["broadcast_dimensions"], *range(len(params["shape"]), len(shape)))
            result = lax.broadcast_in_dim(_reused(operand, shape), shape, axes)
            return [_Value(result, operand.pending, constant)]
        if name in _REDUCTIONS and operands[0].array.size:
            fold = partial(_reduce, _REDUCTIONS[name])
            result = reduce(fold, sorted(params["axes"], reverse=True), operands[0].array)
            return [_Value(result, True, constant)]
        if name == "dynamic_update_slice" and self._same_in_all_lanes(operands[2:]):
            return [self._update_slice(*operands, lanes=lanes)]

        pending = operands[0].pending if name in _VIEWS else True
        results = vmap_lanes(partial(_bind, equation), self.rank)(*(x.array for x in operands))
        return [_Value(result, pending, constant) for result in results]

    def _same_in_all_lanes(self, operands: Sequence[_Value]) -> bool:
        return all(math.prod(self._lanes(x.array)) == 1 for x in operands)

    def _update_slice(self, table: _Value, update: _Value, *start: _Value, lanes: Any) -> _Value:
        """`jax.vmap` would make this a scatter, which cannot be part of a kernel."""
        whole, part = (
            jnp.broadcast_to(array, array.shape[: len(start)] + lanes)
            for array in (table.array, update.store())
        )
        indices = [index.array.reshape(()) for index in start]
        indices += [jnp.zeros_like(indices[0])] * self.rank
        return _Value(lax.dynamic_update_slice(whole, part, indices, allow_negative_indices=False))


def _reduce(combine: Callable[..., jax.Array], array: jax.Array, axis: int) -> jax.Array:
    """XLA reduces one number at a time. Combining whole slices vectorises."""
    length = array.shape[axis]
    if length <= _LONGEST_UNROLLED:
        entries = [lax.index_in_dim(array, i, axis, keepdims=False) for i in range(length)]
        return _in_pairs(combine, entries)
    width = _NARROWEST_STRIP * math.ceil(length / (_NARROWEST_STRIP * _LONGEST_UNROLLED))
    whole = length - length % width
    strips = [lax.slice_in_dim(array, i, i + width, axis=axis) for i in range(0, whole, width)]
    parts = [materialize(_in_pairs(combine, strips))]
    if whole < length:
        parts.append(lax.slice_in_dim(array, whole, length, axis=axis))
    return _in_pairs(combine, [_reduce(combine, part, axis) for part in parts])


def _in_pairs(combine: Callable[..., jax.Array], parts: list[jax.Array]) -> jax.Array:
    while len(parts) > 1:  # not in a chain, where each result would wait for the last
        parts = [*parts[2:], combine(*parts[:2])]
    return parts[0]


def _bind(equation: Any, *arrays: jax.Array) -> list[jax.Array]:
    result = equation.primitive.bind(*arrays, **equation.params)
    return list(result) if equation.primitive.multiple_results else [result]


def _reused(operand: _Value, shape: tuple[int, ...]) -> jax.Array:
    return operand.store() if operand.array.size < math.prod(shape) else operand.array


def _spread(operand: _Value, shape: tuple[int, ...]) -> jax.Array:
    return jnp.broadcast_to(_reused(operand, shape), shape)
