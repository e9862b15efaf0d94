"""The GPU back end for long arrays: the 32 threads of a warp work along each one together.

A vector is one variable in each thread. A single number is the same in all of them, so they always
take the same branches.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dualtd_jax.translator.code import INT32, Buffer, Ramp, UntranslatableError, Value
from dualtd_jax.translator.cuda import THREADS_PER_BLOCK, WARP, Source, c_type

_BARRIER = "__syncwarp();"
_SHARED_BYTES = 6 * 2**10  # for each warp. More would leave room for too few warps at once


class WarpSource(Source):
    """Each thread has its own copy of a short array. Longer ones are common to the warp."""

    threads_per_slot = WARP
    unrolled = 7

    def __init__(self) -> None:
        super().__init__()
        self._locals.append(f"const int lane = threadIdx.x % {WARP};")
        self._private: set[str] = set()
        self._shared_bytes = 0

    def strip(self, dtype: np.dtype) -> int:
        return WARP

    def _has_room_for(self, buffer: Buffer) -> bool:
        size = math.prod(buffer.shape)
        return (
            size <= self.unrolled
            or self._shared_bytes + size * buffer.dtype.itemsize <= _SHARED_BYTES
        )

    def temporary(self, dtype: np.dtype, shape: Sequence[int], width: int | None = None) -> Buffer:
        buffer = Buffer.of(self._name(), dtype, shape)
        if buffer.span <= self.unrolled:
            buffer = super().temporary(dtype, shape)
            self._private.add(buffer.name)
            # Each thread holds its own lane of a vector, at the same address.
            return replace(buffer, chosen=((Ramp(0, width), 0),)) if width and width > 1 else buffer
        if not self._has_room_for(buffer):
            return self.lasting(self.slot, dtype, shape, 1)
        self._shared_bytes += buffer.span * dtype.itemsize
        warps = THREADS_PER_BLOCK // WARP
        self._locals.append(f"__shared__ {c_type(dtype)} {buffer.name}[{warps * buffer.span}];")
        return Buffer.of(buffer.name, dtype, (warps, *shape)).at(self.slot % warps)

    def lasting(self, slot: Value, dtype: np.dtype, shape: Sequence[int], width: int) -> Buffer:
        self.slotted.append(self.argument(dtype, (1, *shape)))
        return self.slotted[-1].at(slot)

    def any(self, condition: Value) -> Value:
        if condition.width > 1:
            raise UntranslatableError("it branches on each entry of an array")
        return condition

    def shuffle(self, first: Value, second: Value, picks: tuple[int, ...]) -> Value:
        def make() -> Value:
            lanes = dict(enumerate(picks))
            left = {lane: pick for lane, pick in lanes.items() if pick < first.width}
            right = {lane: lanes[lane] - first.width for lane in lanes.keys() - left.keys()}
            parts = [(first, left), (second, right)]
            names = [self._moved(value, own) for value, own in parts if own]
            from_first = f"{sum(1 << lane for lane in left)}u >> lane & 1"
            result = Value(self, self._name(), first.dtype, len(picks))
            self._define(result, f"{from_first} ? {' : '.join(names)}" if names[1:] else names[0])
            return result

        return self.remember((first, second, picks), make)

    def _moved(self, value: Value, picks: dict[int, int]) -> str:
        """A variable in which each of these lanes has the lane of `value` that it picks."""
        sources, shifts = {*picks.values()}, {pick - lane for lane, pick in picks.items()}
        if value.width == 1 or (shifts == {0} and len(sources) > 1):
            return value.name
        if len(sources) > 1 and len(shifts) > 1:
            raise UntranslatableError("it reorders the entries of a vector")
        source = f"lane + {shifts.pop()}" if len(sources) > 1 else sources.pop()
        moved = Value(self, self._name(), value.dtype)
        self._define(moved, f"__shfl_sync(0xffffffffu, {value.name}, {source})")
        return moved.name

    def _count(self, width: int) -> Value:
        return Value(self, "lane", INT32, width)

    def _load(self, result: Value, buffer: Buffer, offset: Value, spread: Value | None) -> None:
        entry = _entry(buffer, offset, spread, result.width)
        self._define(result, f"lane < {result.width} ? {entry} : 0" if result.width > 1 else entry)

    def _store(
        self, value: Value, buffer: Buffer, offset: Value, spread: Value | None, where: Value | None
    ) -> None:
        line = f"{_entry(buffer, offset, spread, value.width)} = {value.name};"
        if buffer.name in self._private:
            self.lines.append(line)
            return
        # Other threads may still have to read the old entry, and may go on to read the new one.
        self._written.add(buffer.name)
        before = [_BARRIER] * (self.lines[-1:] != [_BARRIER])
        self.lines += [*before, f"if (lane < {value.width}) {line}", _BARRIER]

    def _is_unaliased(self, buffer: Buffer) -> bool:
        # The compiler could otherwise move reads of what other threads write across a barrier.
        return buffer.name not in self._written


def _entry(buffer: Buffer, offset: Value, spread: Value | None, width: int) -> str:
    own = "" if width == 1 else f" + {'lane' if spread is None else spread.name}"
    return f"{buffer.name}[{offset.name}{own}]"
