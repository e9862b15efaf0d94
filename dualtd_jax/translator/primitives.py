"""JAX's array primitives. Each function takes its result's shape and dtype first, as `out`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from jax import lax

from dualtd_jax.translator.arithmetic import ELEMENTWISE, larger, smaller
from dualtd_jax.translator.arrays import Array, Combine, Position, positions, read, reduced
from dualtd_jax.translator.code import INT32, Code, Index, UntranslatableError, Value
from dualtd_jax.translator.elementary import ELEMENTARY

if TYPE_CHECKING:
    from jax.core import ShapedArray

_MOST_SCATTERED = 32
# The options that the translations honour, or that cannot change a result.
OPTIONS = frozenset(
    """axes axis bit_width broadcast_dimensions dimension dimension_numbers dimensions dtype
    fill_value impl index_dtype indices_are_sorted limit_indices mode new_dtype new_sizes
    num_streams out_sharding padding_config permutation platforms precision preferred_element_type
    reps reverse rounding_method shape sharding sizes slice_sizes start_indices strides
    unique_indices update_consts update_jaxpr weak_type y""".split()  # noqa: SIM905
)


def elementwise(
    function: Callable[..., Value], out: ShapedArray | Array, *operands: Array, **params: object
) -> Array:
    operands = tuple(x if x.shape == out.shape else x.for_reuse() for x in operands)

    def element(index: Position) -> Value:
        entries = (x[_unbroadcast(index[: len(x.shape)], x.shape)] for x in operands)
        return operands[0].code.convert(function(*entries, **params), out.dtype)

    depth = 1 + max(operand.depth for operand in operands)
    return Array(operands[0].code, out.shape, out.dtype, element, depth)


def _elementary(name: str, out: ShapedArray, x: Array, **_: object) -> Array:
    def entry(number: Value) -> Value:
        # The library answers one number sooner. But a long array's entry may be computed again at
        # another width, and must then be the same.
        if x.code.has_scalar_library and (number.width > 1 or not x.short):
            return ELEMENTARY[name](number)
        return x.code.apply(name, number)

    return elementwise(entry, out, x)


def _view(out: ShapedArray, x: Array, source: Callable[[Position], Sequence[Index]]) -> Array:
    return Array(x.code, out.shape, x.dtype, lambda index: x[tuple(source(index))], x.depth)


def _unbroadcast(index: Sequence[Index], shape: Sequence[int]) -> Position:
    return tuple(at if size > 1 else 0 for at, size in zip(index, shape, strict=True))


def _number(code: Code, index: Index) -> int | Value:
    return index if isinstance(index, int) else code.value(index)


def _broadcast(
    out: ShapedArray, x: Array, broadcast_dimensions: Sequence[int], **_: object
) -> Array:
    x = x.for_reuse() if math.prod(x.shape) < out.size else x
    return _view(out, x, lambda at: _unbroadcast([at[a] for a in broadcast_dimensions], x.shape))


def _reshape(out: ShapedArray, x: Array, **params: Any) -> Array:
    if "new_sizes" in params and (order := params["dimensions"]) is not None:
        x = _transpose(out.update(shape=tuple(x.shape[axis] for axis in order)), x, order)
    code, sizes = x.code, [size for size in x.shape if size != 1]

    def with_unit_axes(long: list[Index]) -> list[Index]:
        return [long.pop(0) if size != 1 else 0 for size in x.shape]

    def long_axes(index: Position) -> list[Index]:
        return [at for at, size in zip(index, out.shape, strict=True) if size != 1]

    if sizes == [size for size in out.shape if size != 1]:
        return _view(out, x, lambda index: with_unit_axes(long_axes(index)))
    if len(sizes) == 1:
        return _view(out, x, lambda index: with_unit_axes([_flat(code, index, out.shape)]))
    if x.short:

        def source(index: Position) -> list[Index]:
            flat = _number(code, _flat(code, index, out.shape))
            return [flat // math.prod(x.shape[a + 1 :]) % size for a, size in enumerate(x.shape)]

        return _view(out, x, source)
    # Dividing an index into rows would turn a vector's read into a gather, so a copy is faster.
    flat = code.temporary(x.dtype, (out.size,))
    for index in positions(x):
        code.store(flat, (_flat(code, index, x.shape),), x[index])
    return _reshape(out, read(code, flat))


def _flat(code: Code, index: Position, shape: Sequence[int]) -> Index:
    flat: Any = 0
    for at, size in zip(index, shape, strict=True):
        flat = flat if size == 1 else _number(code, flat) * size + at
    return flat


def _transpose(out: ShapedArray, x: Array, permutation: Sequence[int]) -> Array:
    return _view(out, x, lambda index: [index[axis] for axis in np.argsort(permutation)])


def _reverse(out: ShapedArray, x: Array, dimensions: Sequence[int]) -> Array:
    starts = [size - 1 if axis in dimensions else 0 for axis, size in enumerate(x.shape)]
    return _slice(out, x, starts, [-1 if start else 1 for start in starts])


def _slice(
    out: ShapedArray,
    x: Array,
    start_indices: Sequence[int | Value],
    strides: Sequence[int] | None = None,
    **_: object,
) -> Array:
    steps = strides or [1] * len(x.shape)

    def source(index: Position) -> list[Index]:
        axes = zip(start_indices, index, steps, strict=True)
        return [first + (at if by == 1 else _number(x.code, at) * by) for first, at, by in axes]

    return _view(out, x, source)


def _split(
    outs: list[ShapedArray], x: Array, axis: int, sizes: Sequence[int] | None = None
) -> list[Array]:
    def part(out: ShapedArray, first: int, size: int) -> Array:
        window = out.update(shape=(*x.shape[:axis], size, *x.shape[axis + 1 :]))
        return _reshape(out, _slice(window, x, [first * (a == axis) for a in range(window.ndim)]))

    x = x.for_reuse() if len(outs) == math.prod(x.shape) else x  # by vectors, and not one by one
    sizes = list(map(int, sizes or [1] * len(outs)))
    return [part(out, sum(sizes[:i]), sizes[i]) for i, out in enumerate(outs)]


def _concatenate(out: ShapedArray, *parts: Array, dimension: int) -> Array:
    code, first = parts[0].code, 0
    whole, entries = code.temporary(out.dtype, out.shape), {}
    for part in parts:
        for index in positions(part):
            place = tuple(at + first * (axis == dimension) for axis, at in enumerate(index))
            code.store(whole, place, part[index])
            if out.size <= code.unrolled:
                entries[place] = part[index]
        first += part.shape[dimension]
    # Constants stay known, so a chain of updates such as `.at[i, j].set` needs no comparisons.
    stored = read(code, whole)
    return replace(stored, element=lambda index: entries.get(index) or stored[index])


def _stack(out: ShapedArray, *parts: Array, axis: int) -> Array:
    layer = out.update(shape=(*out.shape[:axis], 1, *out.shape[axis + 1 :]))
    return _concatenate(out, *(_reshape(layer, part) for part in parts), dimension=axis)


def _clamped(index: int | Value, most: int) -> int | Value:
    """Clamp an index to [0, most] as XLA does, so that native code stays within the array."""
    if not isinstance(index, Value):
        return min(max(index, 0), most)
    if index.number is not None or not most:
        return _clamped(index.number or 0, most)
    code = index.code
    index = smaller(index, code.constant(min(most, np.iinfo(index.dtype).max), index.dtype))
    if index.dtype.kind == "i":
        index = larger(index, code.constant(0, index.dtype))
    return code.convert(index, INT32)


def _window(
    x: Array, starts: Sequence[int | Value], sizes: Sequence[int]
) -> tuple[int | Value, ...]:
    """The starts of a window of `x`, clamped so that the window lies inside the array."""
    rooms = (whole - size for whole, size in zip(x.shape, sizes, strict=True))
    return tuple(_clamped(start, room) for start, room in zip(starts, rooms, strict=True))


def _fits(x: Array, starts: Sequence[int | Value], sizes: Sequence[int]) -> Value:
    """Whether the window lies inside `x` without clamping."""
    code, fits = x.code, x.code.constant(True, bool)
    for start, inside in zip(starts, _window(x, starts, sizes), strict=True):
        if isinstance(start, Value):
            fits &= code.apply("eq", start, code.convert(code.value(inside), start.dtype))
    return fits


def _dynamic_slice(out: ShapedArray, x: Array, *starts: Array, slice_sizes: Sequence[int]) -> Array:
    return _slice(out, x, _window(x, [start[()] for start in starts], slice_sizes))


def _dynamic_update_slice(out: ShapedArray, x: Array, part: Array, *starts: Array) -> Array:
    return _patched(x, part, _window(x, [start[()] for start in starts], part.shape))


def _patched(x: Array, part: Array, starts: Position) -> Array:
    """`x` with `part` written at `starts`. The patch is recorded, so it can be stored in place."""
    code = x.code

    def element(index: Position) -> Value:
        inside, local = code.constant(True, bool), []
        for at, start, size, whole in zip(index, starts, part.shape, x.shape, strict=True):
            if size < whole and isinstance(at, int) and isinstance(start, int):
                if not 0 <= (at := at - start) < size:
                    return x[index]
            elif size < whole:
                gap = 0 if at is start else code.value(at) - code.value(start)
                at = _clamped(gap, size - 1)
                inside = inside if at is gap else inside & code.apply("eq", gap, at)
            local.append(at)
        entry = part[tuple(local)]
        return entry if inside.number else code.select(inside, entry, x[index])

    depth = max(x.depth, part.depth) + 1
    return Array(code, x.shape, x.dtype, element, depth, x.home, (*x.patches, (starts, part)))


def _gather(out: ShapedArray, x: Array, indices: Array, **params: Any) -> Array:
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    dropped = numbers.collapsed_slice_dims + numbers.operand_batching_dims
    windowed = [axis for axis in range(len(x.shape)) if axis not in dropped]
    batching = list(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims))  # noqa: B905

    def element(index: Position) -> Value:
        batch = [at for axis, at in enumerate(index) if axis not in numbers.offset_dims]
        starts: list[Any] = [0] * len(x.shape)
        for entry, axis in enumerate(numbers.start_index_map):
            starts[axis] = indices[(*batch, entry)]
        source: list[Any] = list(_window(x, starts, sizes))
        for axis, offset_axis in zip(windowed, numbers.offset_dims, strict=True):
            source[axis] += index[offset_axis]
        for axis, batch_axis in batching:
            source[axis] = batch[batch_axis]
        if params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
            return x[tuple(source)]
        fill = x.code.constant(params["fill_value"], x.dtype)
        return x.code.select(_fits(x, starts, sizes), x[tuple(source)], fill)

    return Array(x.code, out.shape, x.dtype, element, max(x.depth, indices.depth))


def _scatter(
    combine: Combine, out: ShapedArray, x: Array, indices: Array, new: Array, **params: Any
) -> Array:
    numbers, code = params["dimension_numbers"], x.code
    if numbers.operand_batching_dims or math.prod(indices.shape[:-1]) > _MOST_SCATTERED:
        raise UntranslatableError("it scatters to many places")
    windowed = [axis for axis in range(out.ndim) if axis not in numbers.inserted_window_dims]
    window_axes = dict(zip(numbers.update_window_dims, windowed, strict=True))
    sizes = [1] * out.ndim
    for new_axis, axis in window_axes.items():
        sizes[axis] = new.shape[new_axis]

    def one_place(x: Array, batch: tuple[int, ...]) -> Array:
        starts: list[Any] = [0] * out.ndim
        for entry, axis in enumerate(numbers.scatter_dims_to_operand_dims):
            starts[axis] = indices[(*batch, entry)]
        window = _window(x, starts, sizes)
        old = _slice(out.update(shape=tuple(sizes)), x, window)

        def element(index: Position) -> Value:
            rest = iter(batch)
            axes = range(len(new.shape))
            source = tuple(index[window_axes[a]] if a in window_axes else next(rest) for a in axes)
            entry = combine(old[index], new[source])
            if params["mode"] == lax.GatherScatterMode.CLIP:
                return entry
            return code.select(_fits(x, starts, sizes), entry, old[index])

        part = Array(code, old.shape, x.dtype, element, max(x.depth, new.depth))
        return _patched(x, part, window)

    for batch in np.ndindex(indices.shape[:-1]):
        x = one_place(x, batch)
    return x


def _scatter_set(out: ShapedArray, *operands: Array, update_jaxpr: object, **params: Any) -> Array:
    if update_jaxpr is not None:
        raise UntranslatableError("it uses .at[].apply")
    return _scatter(lambda old, new: new, out, *operands, **params)


def _dot(
    out: ShapedArray,
    left: Array,
    right: Array,
    dimension_numbers: lax.DotDimensionNumbers,
    **_: object,
) -> Array:
    """`dot_general` as full-precision products and sums, which a GPU never rounds to TF32."""
    code, (summed, batched) = left.code, dimension_numbers
    shape = (*out.shape, *(left.shape[axis] for axis in summed[0]))
    factors, first_free = [], len(batched[0])
    for x, own_summed, own_batched in zip((left, right), summed, batched, strict=True):
        free = [axis for axis in range(len(x.shape)) if axis not in (*own_summed, *own_batched)]
        axes = {axis: place for place, axis in enumerate(own_batched)}
        axes |= {axis: place for place, axis in enumerate(free, first_free)}
        axes |= {axis: place for place, axis in enumerate(own_summed, out.ndim)}
        factors.append(_broadcast(out.update(shape=shape), x, [axes[a] for a in sorted(axes)]))
        first_free += len(free)

    def product(first: Value, second: Value) -> Value:
        return code.convert(first, out.dtype) * code.convert(second, out.dtype)

    products = elementwise(product, out.update(shape=shape), *factors)
    add = ELEMENTWISE["or" if out.dtype == bool else "add"]
    return reduced(products, range(out.ndim, len(shape)), add, 0)


def _reduce(name: str, out: ShapedArray, x: Array, axes: Sequence[int], **_: object) -> Array:
    if x.dtype.kind in "iu":
        lowest, highest = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    else:
        lowest, highest = (False, True) if x.dtype == bool else (-np.inf, np.inf)  # type: ignore[assignment]
    identity = {"add": 0, "mul": 1, "or": 0, "and": -1, "max": lowest, "min": highest}[name]
    return reduced(x, axes, ELEMENTWISE[name], identity) if axes else x


def _arg_extreme(name: str, out: ShapedArray, x: Array, axes: Sequence[int], **_: object) -> Array:
    """The index of the first NaN, or else of the first entry that equals the extreme."""
    code, (axis,), x = x.code, axes, x.for_reuse()  # so that both passes see the same rounding
    extreme, last = _reduce(name, out, x, axes), code.constant(x.shape[axis] - 1, out.dtype)

    def candidate(index: Position) -> Value:
        entry, best = x[index], extreme[index[:axis] + index[axis + 1 :]]
        wins = code.apply("eq", entry, best) | code.apply("ne", entry, entry)
        return code.select(wins, code.convert(code.value(index[axis]), out.dtype), last)

    return _reduce("min", out, Array(code, x.shape, out.dtype, candidate, 1), axes)


def iota(code: Code, out: ShapedArray, dimension: int, **_: object) -> Array:
    def element(index: Position) -> Value:
        return code.convert(code.value(index[dimension]), out.dtype)

    return Array(code, out.shape, out.dtype, element)


PRIMITIVES: dict[str, Callable[..., Any]] = {
    **{name: partial(elementwise, function) for name, function in ELEMENTWISE.items()},
    **{name: partial(_elementary, name) for name in ELEMENTARY},
    **{f"reduce_{name}": partial(_reduce, name) for name in ("and", "or", "max", "min")},
    **{f"arg{name}": partial(_arg_extreme, name) for name in ("max", "min")},
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "dot_general": _dot,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "reduce_prod": partial(_reduce, "mul"),
    "reduce_sum": partial(_reduce, "add"),
    "reshape": _reshape,
    "rev": _reverse,
    "scatter": _scatter_set,
    "scatter-add": partial(_scatter, Value.__add__),
    "scatter-max": partial(_scatter, larger),
    "scatter-min": partial(_scatter, smaller),
    "scatter-mul": partial(_scatter, Value.__mul__),
    "slice": _slice,
    "split": _split,
    "squeeze": _reshape,
    "stack": _stack,
    "transpose": _transpose,
    "unstack": _split,
}
