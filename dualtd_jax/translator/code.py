"""A code builder that is independent of the back end: values, memory, loops and branches."""

import itertools
import math
from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import numpy as np
from numpy.typing import DTypeLike

from dualtd_jax.core.types import PyTree

BOOL, INT32, INT64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)
COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})


class UntranslatableError(Exception):
    """The function uses something that the translator does not support."""


def require_plain(dtype: object) -> None:
    """Reject dtypes other than booleans, integers, float32 and float64."""
    if getattr(dtype, "kind", "") not in tuple("biuf") or dtype == np.float16:
        raise UntranslatableError(f"it uses the type {dtype}")


Number = np.ndarray | np.generic | float  # a constant that is known while the code is generated
T = TypeVar("T")


def _operator(name: str) -> Callable[["Value", "Value | Number"], "Value"]:
    return lambda self, other: self.code.apply(name, self, other)


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar in the generated code, or a SIMD vector of `width` scalars."""

    code: "Code"
    name: str
    dtype: np.dtype
    width: int = 1
    number: Any = None  # the value if it is a constant, and otherwise None

    def __add__(self, other: "Value | Ramp | Number") -> Any:
        if isinstance(other, Ramp):
            return other + self
        return self if type(other) is int and not other else self.code.apply("add", self, other)

    __radd__ = __add__
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __floordiv__, __mod__ = map(_operator, ("sub", "div", "rem"))
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __and__, __or__, __xor__ = map(_operator, ("and", "or", "xor"))
    __lshift__, __rshift__ = map(_operator, ("shl", "lshr"))

    def __invert__(self) -> "Value":
        return self ^ self.code.constant(~np.zeros((), self.dtype), self.dtype)


@dataclass(frozen=True)
class Ramp:
    """The indices start, start + 1, …, which address a vector that is contiguous in memory."""

    start: "int | Value"
    width: int

    def __add__(self, other: "int | Value") -> "Ramp | Value":
        if isinstance(other, Value) and other.width > 1:
            return other + other.code.value(self)
        return Ramp(self.start + other, self.width)

    __radd__ = __add__


Index = int | Value | Ramp


def width_of(*indices: Index) -> int:
    return max((getattr(index, "width", 1) for index in indices), default=1)


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array in memory, or the view of one that is left by fixing the `chosen` indices."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    span: int  # the number of entries in the whole array, with padding
    chosen: tuple[tuple[Index, int], ...] = ()  # pairs of an index and its stride
    is_volatile: bool = False  # whether the compiler must leave its entries in memory

    @classmethod
    def of(
        cls, name: str, dtype: np.dtype, shape: Sequence[int], row_multiple: int = 1
    ) -> "Buffer":
        require_plain(dtype)
        padded = [*shape[:-1], *(size + -size % row_multiple for size in shape[-1:])]
        strides = tuple(math.prod(padded[axis + 1 :]) for axis in range(len(shape)))
        return cls(name, dtype, tuple(shape), strides, math.prod(padded))

    @property
    def padded_shape(self) -> tuple[int, ...]:
        """Of a whole array."""
        return (*self.shape[:-1], self.strides[-2]) if len(self.shape) > 1 else self.shape

    @property
    def width(self) -> int:
        return width_of(*(index for index, _ in self.chosen))

    def at(self, index: Index, axis: int = 0) -> "Buffer":
        shape, strides = list(self.shape), list(self.strides)
        del shape[axis]
        chosen = (*self.chosen, (index, strides.pop(axis)))
        return replace(self, shape=tuple(shape), strides=tuple(strides), chosen=chosen)


class Code(ABC):
    """A function under construction. A subclass emits the instructions of one language.

    A SIMD vector holds one number from each of `lanes` runs. With a single lane, it instead holds a
    strip of consecutive entries of an array.
    """

    lanes = 1
    has_scalar_library = False  # whether `exp` and the like take a vector's lanes one at a time
    unrolled: int  # arrays up to this size are kept in registers

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.arguments: list[Buffer] = []
        self.constants: dict[str, np.ndarray] = {}  # the arguments that a function closed over
        self.slotted: list[Buffer] = []  # the arguments made by `lasting`, each sized for one slot
        self._known: ChainMap[Hashable, Any] = ChainMap()
        self._numbers = itertools.count()
        self._loads: list[tuple[Buffer, tuple[Index, ...]]] = []

    def remember(self, key: Hashable, make: Callable[[], T]) -> T:
        """Memoise `make()` by key in this block and those inside it, to reuse subexpressions."""
        if (known := self._known.get(key)) is None:
            known = self._known[key] = make()
        return known

    def constant(self, number: Number, dtype: DTypeLike = INT32) -> Value:
        array = np.asarray(number).astype(dtype)
        return self.remember(
            (array.dtype, array.tobytes()),
            lambda: Value(self, self._literal(array), array.dtype, number=array.item()),
        )

    def value(self, index: Index) -> Value:
        if isinstance(index, Ramp):
            return self._count(index.width) + index.start
        return index if isinstance(index, Value) else self.constant(index)

    def apply(self, name: str, *operands: Value | Number, dtype: np.dtype | None = None) -> Value:
        """Emit an elementwise operation. A Python number takes the dtype of the last `Value`."""
        last = [operand for operand in operands if isinstance(operand, Value)][-1]
        values = [x if isinstance(x, Value) else self.constant(x, last.dtype) for x in operands]
        kind = np.dtype(dtype or (BOOL if name in COMPARISONS else last.dtype))

        def make() -> Value:
            result = Value(self, self._name(), kind, width_of(*values))
            self._operation(name, result, [self.spread(x, result.width) for x in values])
            return result

        return self.remember((name, kind, *values), make)

    def select(self, condition: Value, yes: Value, no: Value) -> Value:
        if condition.number is not None or yes is no:
            return yes if condition.number else no
        return self.apply("select", condition, yes, no)

    def convert(self, value: Value, dtype: DTypeLike) -> Value:
        if value.dtype == dtype:
            return value
        if value.number is not None and value.dtype.kind != "f":
            return self.constant(np.array(value.number, value.dtype), dtype)
        if dtype == BOOL:
            return self.apply("ne", value, 0)
        return self.apply("convert", value, dtype=np.dtype(dtype))

    def argument(self, dtype: np.dtype, shape: Sequence[int], row_multiple: int = 1) -> Buffer:
        self.arguments.append(Buffer.of(self._name(), dtype, shape, row_multiple))
        return self.arguments[-1]

    def parameters(self, arrays: PyTree) -> Any:
        """Declare an argument for each array of a pytree."""
        return jax.tree.map(lambda array: self.argument(array.dtype, array.shape), arrays)

    def in_order(
        self, parameters: PyTree, arrays: PyTree, others: Mapping[str, object]
    ) -> tuple[Any, ...]:
        """List the arrays to pass: `arrays` for the `parameters`, and `others` by name."""
        given = dict(others)
        for buffer, array in zip(*map(jax.tree.leaves, (parameters, arrays)), strict=True):
            # Native code would not notice a mismatch. The first axis may have any length.
            if array.dtype != buffer.dtype or array.shape[1:] != buffer.padded_shape[1:]:
                raise TypeError(f"{buffer} cannot be a {array.dtype} array of shape {array.shape}")
            given[buffer.name] = array
        return tuple(given[buffer.name] for buffer in self.arguments)

    @property
    def slot_bytes(self) -> int:
        return sum(buffer.span * buffer.dtype.itemsize for buffer in self.slotted)

    def embedded(self, array: np.ndarray) -> Buffer:
        """Declare an argument that always holds this constant array."""
        buffer = self.argument(array.dtype, array.shape)
        self.constants[buffer.name] = array.copy(order="C")
        return buffer

    def variable(self, first: Value) -> Buffer:
        buffer = self.temporary(first.dtype, (), first.width)
        self.store(buffer, (), first)
        return buffer

    def load(self, buffer: Buffer, index: tuple[Index, ...] = ()) -> Value:
        self._loads.append((buffer, index))
        offset, spread, width = self._locate(buffer, index)
        result = Value(self, self._name(), buffer.dtype, width)
        self._load(result, buffer, offset, spread)
        return result

    def store(
        self, buffer: Buffer, index: tuple[Index, ...], value: Value, where: Value | None = None
    ) -> None:
        offset, spread, width = self._locate(buffer, index)
        value = self.spread(self.convert(value, buffer.dtype), width)
        self._store(value, buffer, offset, spread, where)

    @contextmanager
    def rehearsal(self) -> Iterator[list[tuple[Buffer, tuple[Index, ...]]]]:
        """A dry run: a block whose code is discarded. It yields the list of loads that it makes."""
        lines, loads = self.lines, self._loads
        self.lines, self._loads = [], []
        with self._scope():
            yield self._loads
        self.lines, self._loads = lines, loads

    @contextmanager
    def when(self, condition: Value, rare: bool = False) -> Iterator[None]:
        """A block that runs, for all lanes, if the condition holds in any."""
        with self._if(self.any(condition), rare), self._scope():
            yield

    def either(self, condition: Value, rare: Callable[[], None], usual: Callable[[], None]) -> None:
        """Write one block for when the condition holds, and another for when it does not."""
        with self.when(~condition):
            usual()
        with self.when(condition, rare=True):
            rare()

    @contextmanager
    def forever(self) -> Iterator[Callable[[Value], None]]:
        """An endless loop. It yields a function that breaks if a condition holds in any lane."""
        with self._loop() as leave_if, self._scope():
            yield lambda condition: leave_if(self.any(condition))

    @contextmanager
    def loop(self, start: int | Value, stop: int | Value, step: int = 1) -> Iterator[Value]:
        counter = self.variable(self.value(start))
        with self.forever() as leave_if:
            index = self.load(counter)
            leave_if(index >= stop)
            yield index
            self.store(counter, (), index + step)

    def strip(self, dtype: np.dtype) -> int:
        """How many consecutive entries of an array to process in one vector."""
        return 1

    def is_many_vectors(self, value: Value | Buffer) -> bool:
        """Whether it fills so many registers that each one's operations hide the others' waits."""
        return False

    def working_copy(self, home: Buffer) -> Buffer:
        """Where a loop should keep an array: in a `temporary` if that is faster, or at home."""
        return (
            self.temporary(home.dtype, home.shape, home.width) if self._has_room_for(home) else home
        )

    def _has_room_for(self, buffer: Buffer) -> bool:
        return math.prod(buffer.shape) <= self.unrolled

    def spread(self, value: Value, width: int) -> Value:
        """Change a value's width, by repeating its lanes or by dropping repeated ones."""
        if value.width == width:
            return value
        return self.shuffle(value, value, tuple(lane % value.width for lane in range(width)))

    def any(self, condition: Value) -> Value:
        return condition

    def shuffle(self, first: Value, second: Value, picks: tuple[int, ...]) -> Value:
        """Pick lanes from the concatenation of two vectors."""
        raise UntranslatableError("this language has no vectors")

    def _count(self, width: int) -> Value:
        raise UntranslatableError("this language has no vectors")

    def _locate(self, buffer: Buffer, index: tuple[Index, ...]) -> tuple[Value, Value | None, int]:
        """The address of an entry: a shared offset, per-lane offsets, and the vector's width.

        The per-lane offsets are None if the lanes are contiguous in memory.
        """
        terms = (*buffer.chosen, *zip(index, buffer.strides, strict=True))
        vectors = [(at, stride) for at, stride in terms if width_of(at) > 1]
        terms = tuple((at, stride) for at, stride in terms if width_of(at) == 1)
        width = width_of(*(at for at, _ in vectors))
        if len(vectors) == 1 and isinstance(vectors[0][0], Ramp) and vectors[0][1] == 1:
            return self._offset((*terms, (vectors[0][0].start, 1)), INT64), None, width
        spread = None
        if vectors:  # narrow offsets halve the number of gathers
            wide = buffer.span >= 2**31 or any(self.value(at).dtype == INT64 for at, _ in vectors)
            spread = self._offset(vectors, INT64 if wide else INT32)
        return self._offset(terms, INT64), spread, width

    def _offset(self, terms: Sequence[tuple[Index, int]], dtype: np.dtype) -> Value:
        fixed = sum(at * stride for at, stride in terms if isinstance(at, int))
        parts = [
            self.convert(self.value(at), dtype) * stride
            for at, stride in terms
            if not isinstance(at, int)
        ]
        return sum(parts[1:], parts[0]) + fixed if parts else self.constant(fixed, dtype)

    @contextmanager
    def _scope(self) -> Iterator[None]:
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents

    def _name(self) -> str:
        return f"v{next(self._numbers)}"

    @abstractmethod
    def temporary(self, dtype: np.dtype, shape: Sequence[int], width: int | None = None) -> Buffer:
        """Allocate an array whose entries are vectors of this width. Default: `lanes`."""

    @abstractmethod
    def lasting(self, slot: Value, dtype: np.dtype, shape: Sequence[int], width: int) -> Buffer:
        """Like `temporary`, but in one of many slots that keep their contents between calls."""

    @abstractmethod
    def _literal(self, number: np.ndarray) -> str: ...

    @abstractmethod
    def _operation(self, name: str, result: Value, operands: list[Value]) -> None: ...

    @abstractmethod
    def _load(self, result: Value, buffer: Buffer, offset: Value, spread: Value | None) -> None: ...

    @abstractmethod
    def _store(
        self, value: Value, buffer: Buffer, offset: Value, spread: Value | None, where: Value | None
    ) -> None: ...

    @abstractmethod
    def _if(self, condition: Value, rare: bool) -> AbstractContextManager[None]: ...

    @abstractmethod
    def _loop(self) -> AbstractContextManager[Callable[[Value], None]]: ...
