"""Lazy arrays. An element's code is emitted on demand, which fuses operations into one loop."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple, cast

import numpy as np

from dualtd_jax.translator import rows
from dualtd_jax.translator.code import Buffer, Code, Index, Ramp, Value, width_of

Position = tuple[Index, ...]
Combine = Callable[[Value, Value], Value]

_UNROLLED_STRIPS = 8
_RUNNING_TOTALS = 4  # independent accumulators, so that additions need not wait for each other


@dataclass(eq=False, repr=False)
class Array:
    """An array that is given by a function which emits the code for any one of its elements.

    `depth` counts the operations since the last load from memory. If there is a `home`, the array
    equals that buffer except for `patches`, each of which is a start position and an array.
    """

    code: Code
    shape: tuple[int, ...]
    dtype: np.dtype
    element: Callable[[Position], Value]
    depth: int = 0
    home: Buffer | None = None
    patches: tuple[tuple[Position, "Array"], ...] = ()

    def __getitem__(self, index: Position) -> Value:
        return self.code.remember((self, index), lambda: self.element(index))

    @property
    def short(self) -> bool:
        return math.prod(self.shape) <= self.code.unrolled

    def computed(self) -> "Array":
        """Evaluate the array now, into registers if it is short and otherwise into memory."""
        if self.short:
            for index in np.ndindex(self.shape):
                self[index]
            return self
        return self.code.remember((self, "computed"), self.copied)

    def copied(self, by_strips: bool = True) -> "Array":
        copy = self.code.temporary(self.dtype, self.shape)
        for index in positions(self, by_strips):
            self.code.store(copy, index, self[index])
        return read(self.code, copy)

    def for_reuse(self) -> "Array":
        return self.computed() if self.depth else self


def read(code: Code, buffer: Buffer, dtype: np.dtype | None = None) -> Array:
    """A lazy view of a buffer. It and arrays derived from it go stale if the buffer changes."""
    dtype = dtype or buffer.dtype

    def element(index: Position) -> Value:
        if rows.differ_by_lane(code, buffer, index):
            row = code.remember(
                (element, index[:-1]), lambda: rows.columns(code, buffer, index[:-1])
            )
            return code.convert(row[cast(int, index[-1])], dtype)
        return code.convert(code.load(buffer, index), dtype)

    return Array(code, buffer.shape, dtype, element, home=buffer)


def filled(value: Value, shape: Sequence[int] = ()) -> Array:
    return Array(value.code, tuple(shape), value.dtype, lambda _: value)


def positions(array: Array, by_strips: bool = True) -> Iterator[Position]:
    """Emit loops over an array, and yield each index for which the caller must emit a body."""
    if array.short:
        yield from np.ndindex(array.shape)
        return
    code, last = array.code, _last_long_axis(array.shape)

    def along(index: Position) -> Iterator[Position]:
        if len(index) == len(array.shape):
            yield index
            return
        innermost = len(index) == last
        strip = code.strip(array.dtype) if innermost and by_strips else 1
        for at in _steps(code, array.shape[len(index)], strip, innermost and by_strips):
            yield from along((*index, at))

    yield from along(())


def reduced(array: Array, axes: Sequence[int], combine: Combine, identity: float) -> Array:
    """Reduce an array along `axes` with `combine`, whose neutral element is `identity`."""
    code, last = array.code, _last_long_axis(array.shape)
    kept = [axis for axis in range(len(array.shape)) if axis not in axes]
    neutral = code.constant(identity, array.dtype)
    along_rows = last in axes and array.shape[last] > code.unrolled

    def element(index: Position) -> Value:
        strip = code.strip(array.dtype) if along_rows and width_of(*index) == 1 else 1
        strip = min(strip, 2 ** (array.shape[last] - 1).bit_length())
        width = max(code.lanes, strip, width_of(*index))

        def term(chosen: dict[int, Index]) -> Value:
            if len(chosen) == len(array.shape):
                entry = array[tuple(chosen[axis] for axis in sorted(chosen))]
                return _padded(entry, width_of(chosen[last]), strip, neutral)
            axis = min(set(axes) - chosen.keys())
            length, innermost = array.shape[axis], len(chosen) + 1 == len(array.shape)
            step = strip if axis == last else 1
            if length == 1 or (innermost and _is_unrolled(code, length, step)):
                terms = [term(chosen | {axis: at}) for at in _steps(code, length, step, True)]
                if terms and code.is_many_vectors(terms[0]):  # A chain takes fewer registers.
                    return reduce(combine, terms)
                return _in_pairs(combine, terms or [neutral])
            ways = _RUNNING_TOTALS if innermost else 1
            totals = [code.variable(code.spread(neutral, width)) for _ in range(ways)]
            for turn, at in enumerate(_steps(code, length, step, False, ways)):
                total = totals[turn % ways]
                entry = term(chosen | {axis: at})
                code.store(total, (), combine(code.load(total), entry))
            return _in_pairs(combine, [code.load(total) for total in totals])

        total = term(dict(zip(kept, index, strict=True)))
        while strip > 1:
            strip //= 2
            halves = (tuple(range(start, start + strip)) for start in (0, strip))
            total = combine(*(code.shuffle(total, total, half) for half in halves))
        return total

    result = Array(code, tuple(array.shape[axis] for axis in kept), array.dtype, element, depth=1)
    return result.computed() if result.short else result.copied(by_strips=last in kept)


class _Write(NamedTuple):
    buffer: Buffer
    start: tuple[Any, ...]
    array: Array

    def place(self, index: Position) -> Position:
        return tuple(start + at for start, at in zip(self.start, index, strict=True))

    def own(self, long: Position) -> Position:
        """The array's index that has the entries `long` on its axes longer than 1."""
        entries = iter(long)
        return tuple(next(entries) if size > 1 else 0 for size in self.array.shape)

    @property
    def extent(self) -> tuple[int, ...]:
        return tuple(size for size in self.array.shape if size > 1)


def assign(buffers: Sequence[Buffer], arrays: Sequence[Array]) -> None:
    """Store arrays in buffers as one simultaneous assignment, as they may read those buffers."""
    writes = []
    for buffer, array in zip(buffers, arrays, strict=True):
        whole = (((0,) * len(buffer.shape), array),)
        writes += [_Write(buffer, *x) for x in (array.patches if array.home is buffer else whole)]
    extent = max((write.extent for write in writes), key=math.prod, default=())
    together = [write for write in writes if write.extent == extent and not write.array.short]
    later = [write for write in writes if write not in together]
    if not _can_overwrite(together, later):
        together, later = [], writes

    later = [write._replace(array=write.array.computed()) for write in later]
    for group in [together] * bool(together) + [[write] for write in later]:
        first = group[0].array
        for index in positions(first):
            long = tuple(at for at, size in zip(index, first.shape, strict=True) if size > 1)
            entries = [write.array[write.own(long)] for write in group]
            for write, entry in zip(group, entries, strict=True):
                first.code.store(write.buffer, write.place(write.own(long)), entry)


def _can_overwrite(writes: list[_Write], others: list[_Write]) -> bool:
    """Whether one loop can write in place, with no iteration reading another one's result."""
    if not writes or {w.buffer for w in writes} & {w.buffer for w in others}:
        return False
    code = writes[0].array.code
    with code.rehearsal() as loads:
        long = tuple(Value(code, "any", np.dtype(np.int32)) for _ in writes[0].extent)
        for write in writes:
            write.array[write.own(long)]
        touched = loads + [(write.buffer, write.place(write.own(long))) for write in writes]
        return all(
            at is own
            for write in writes
            for buffer, index in touched
            if buffer is write.buffer
            for at, own, size in zip(
                index, write.place(write.own(long)), write.array.shape, strict=True
            )
            if size > 1
        )


def _steps(code: Code, length: int, strip: int, unroll: bool, ways: int = 1) -> Iterator[Index]:
    """Indices that cover an axis: a loop of `ways` strips per iteration, then the remainder."""

    def at(start: int | Value, width: int) -> Index:
        return Ramp(start, width) if width > 1 else start

    looped = length - length % (strip * ways)
    if length == 1 or (unroll and _is_unrolled(code, length, strip)):
        looped = 0
    if looped:
        with code.loop(0, looped, strip * ways) as start:
            yield from (at(start + way * strip, strip) for way in range(ways))
    yield from (at(first, min(strip, length - first)) for first in range(looped, length, strip))


def _is_unrolled(code: Code, length: int, strip: int) -> bool:
    return length <= max(code.unrolled, strip * _UNROLLED_STRIPS)


def _last_long_axis(shape: tuple[int, ...]) -> int:
    return max((axis for axis, size in enumerate(shape) if size > 1), default=len(shape) - 1)


def _padded(entry: Value, count: int, strip: int, neutral: Value) -> Value:
    """Pad a strip of `count` entries to the full width with the neutral element."""
    if strip == 1:
        return entry
    code = entry.code
    entry = code.spread(entry, count)
    picks = tuple(min(lane, count) for lane in range(strip))
    return entry if count == strip else code.shuffle(entry, code.spread(neutral, count), picks)


def _in_pairs(combine: Combine, parts: list[Value]) -> Value:
    while len(parts) > 1:  # a tree, since in a chain each result would wait for the last
        parts = [*parts[2:], combine(*parts[:2])]
    return parts[0]
