"""The CPU back end, which emits LLVM IR with explicit SIMD vectors."""

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from dualtd_jax.translator.arithmetic import LIBRARY
from dualtd_jax.translator.code import BOOL, COMPARISONS, INT32, Buffer, Code, Ramp, Value

ALIGNMENT = 64
_MOST_STACK_BYTES = 2**12
_INTRINSICS = {"ceil", "fabs", "floor", "fma", "rint", "round", "sqrt"}
_RARELY = '!prof !{!"branch_weights", i32 1, i32 100}'


class Assembly(Code):
    """An LLVM function, whose one parameter points to a table of pointers to its `arguments`."""

    has_scalar_library = True

    def __init__(self, vector_bytes: int, lanes: int = 1) -> None:
        super().__init__()
        self.vector_bytes, self.lanes = vector_bytes, lanes
        self.scratch: list[Buffer] = []  # the arguments that hold large temporaries
        self._stack: list[str] = []
        self._declarations: set[str] = set()

    @property
    def unrolled(self) -> int:  # type: ignore[override]
        return 16 if self.lanes > 1 else 7

    def source(self) -> str:
        pointers = [f"%{buffer.name}" for buffer in self.arguments]
        unpack = [
            f"{name}.at = getelementptr ptr, ptr %table, i64 {i}\n{name} = load ptr, ptr {name}.at"
            for i, name in enumerate(pointers)
        ]
        signature = ", ".join(f"ptr noalias {name}" for name in pointers)
        return "\n".join([
            *sorted(self._declarations),
            f"define internal void @body({signature}) noinline #0 {{",
            *self._stack, *self.lines, "ret void\n}",
            "define void @entry(ptr %table) #0 {",
            *unpack, f"call void @body({signature})", "ret void\n}",
            'attributes #0 = { mustprogress nounwind "min-legal-vector-width"="512" }',
        ])  # fmt: skip

    def strip(self, dtype: np.dtype) -> int:
        return 1 if self.lanes > 1 else self.vector_bytes // max(dtype.itemsize, 4)

    def is_many_vectors(self, value: Value | Buffer) -> bool:
        return value.width * value.dtype.itemsize >= 4 * self.vector_bytes

    def working_copy(self, home: Buffer) -> Buffer:
        """Short of registers, LLVM would spill the weights, for which the next step waits."""
        copy = super().working_copy(home)
        is_wide_number = not home.shape and self.is_many_vectors(home)
        return replace(copy, is_volatile=True) if is_wide_number else copy

    def temporary(self, dtype: np.dtype, shape: Sequence[int], width: int | None = None) -> Buffer:
        width = width or self.lanes
        if math.prod(shape) * width * dtype.itemsize > _MOST_STACK_BYTES:
            self.scratch.append(self._vectors(dtype, shape, width))
            return self.scratch[-1]
        buffer = Buffer.of(self._name(), dtype, (*shape, width))
        size = f"[{buffer.span} x {_stored(dtype)}]"
        self._stack.append(f"%{buffer.name} = alloca {size}, align {ALIGNMENT}")
        return buffer.at(Ramp(0, width) if width > 1 else 0, -1)

    def lasting(self, slot: Value, dtype: np.dtype, shape: Sequence[int], width: int) -> Buffer:
        self.slotted.append(self._vectors(dtype, (1, *shape), width))
        return self.slotted[-1].at(slot)

    def _vectors(self, dtype: np.dtype, shape: Sequence[int], width: int) -> Buffer:
        if width > 1:
            return self.argument(dtype, (*shape, width)).at(Ramp(0, width), -1)
        # Pad long rows, since a vector that straddles two cache lines costs two loads.
        return self.argument(dtype, shape, self.strip(dtype) if shape[-1] > self.unrolled else 1)

    def prefetch(self, buffer: Buffer, index: Value) -> None:
        """Start bringing an entry into the cache. The index may be out of range."""
        pointer = self._pointer(buffer, *self._locate(buffer, (index,))[:2])
        options = "i32 0", "i32 3", "i32 1"  # for reading, into every cache level, as data
        self.lines.append(self._call("llvm.prefetch.p0", "void", pointer, *options))

    def any(self, condition: Value) -> Value:
        if condition.width == 1:
            return condition
        bits = self._write(f"bitcast {_typed(condition)} to i{condition.width}")
        return Value(self, self._write(f"icmp ne i{condition.width} %{bits}, 0"), BOOL)

    def shuffle(self, first: Value, second: Value, picks: tuple[int, ...]) -> Value:
        def vector(value: Value) -> str:
            if value.width > 1:
                return _typed(value)
            kind = f"<1 x {_type(value.dtype)}>"
            return f"{kind} %{self._write(f'insertelement {kind} poison, {_typed(value)}, i32 0')}"

        def make() -> Value:
            if len(picks) == 1:
                text = f"extractelement {vector(first)}, i32 {picks[0]}"
            else:
                text = f"shufflevector {vector(first)}, {vector(second)}, {_integers(picks)}"
            return Value(self, self._write(text), first.dtype, len(picks))

        return self.remember((first, second, picks), make)

    def _count(self, width: int) -> Value:
        return Value(self, self._write(f"freeze {_integers(range(width))}"), INT32, width)

    def _literal(self, number: np.ndarray) -> str:
        if number.dtype.kind == "f":
            return "0x" + struct.pack(">d", number).hex()
        return str(number.item()).lower()

    def _operation(self, name: str, result: Value, operands: list[Value]) -> None:
        first, kind = operands[0], operands[0].dtype.kind
        pair = ", ".join([_typed(first), *map(_text, operands[1:])])
        sign = "s" if kind == "i" else "u"
        if name == "select":
            text = f"select {', '.join(map(_typed, operands))}"
        elif name == "convert":
            text = self._conversion(first, result)
        elif name == "bitcast":
            text = f"bitcast {_typed(first)} to {_type_of(result)}"
        elif name in COMPARISONS and kind == "f":
            text = f"fcmp {'u' if name == 'ne' else 'o'}{name} {pair}"
        elif name in COMPARISONS:
            text = f"icmp {'' if name in ('eq', 'ne') else sign}{name} {pair}"
        elif name in _INTRINSICS:
            function = f"llvm.{name}.{_suffix(result)}"
            text = self._call(function, _type_of(result), *map(_typed, operands))
        elif name in LIBRARY or name in ("pow", "fmod"):
            text = self._lane_by_lane(name + "f" * (result.dtype == np.float32), result, operands)
        elif kind == "f":
            text = f"f{name} contract {pair}"
        else:
            text = f"{sign * (name in ('div', 'rem'))}{name} {pair}"
        self._write(text, result.name)

    def _conversion(self, value: Value, result: Value) -> str:
        old, new = value.dtype, result.dtype
        if old.kind == "f" and new.kind != "f":  # saturating, as XLA's is
            name = f"llvm.fpto{'s' if new.kind == 'i' else 'u'}i.sat"
            name = f"{name}.{_suffix(result)}.{_suffix(value)}"
            return self._call(name, _type_of(result), _typed(value))
        grows = old == BOOL or old.itemsize < new.itemsize
        if new.kind == "f":
            way = {"f": "fpext" if grows else "fptrunc", "i": "sitofp"}.get(old.kind, "uitofp")
        elif grows:
            way = "sext" if old.kind == "i" else "zext"
        else:
            way = "trunc" if old.itemsize > new.itemsize else "bitcast"
        return f"{way} {_typed(value)} to {_type_of(result)}"

    def _lane_by_lane(self, function: str, result: Value, operands: list[Value]) -> str:
        kind, gathered = _type(result.dtype), "poison"
        for lane in range(result.width):
            entries = (_typed(self.shuffle(x, x, (lane,))) for x in operands)
            text = self._call(function, kind, *entries, pure=True)
            if result.width > 1:
                entry = f"{kind} %{self._write(text)}, i32 {lane}"
                text = f"insertelement {_type_of(result)} {gathered}, {entry}"
                gathered = f"%{self._write(text)}"
        return text

    def _call(self, function: str, returns: str, *arguments: str, pure: bool = False) -> str:
        kinds = ", ".join(argument.rsplit(" ", 1)[0] for argument in arguments)
        promises = "memory(none) nounwind willreturn" * pure
        self._declarations.add(f"declare {returns} @{function}({kinds}) {promises}")
        return f"call {returns} @{function}({', '.join(arguments)})"

    def _pointer(self, buffer: Buffer, offset: Value, spread: Value | None) -> str:
        step = f"getelementptr {_stored(buffer.dtype)}, ptr %"
        pointer = self._write(f"{step}{buffer.name}, {_typed(offset)}")
        if spread is None:
            return f"ptr %{pointer}"
        return f"<{spread.width} x ptr> %{self._write(f'{step}{pointer}, {_typed(spread)}')}"

    def _load(self, result: Value, buffer: Buffer, offset: Value, spread: Value | None) -> None:
        pointer, size = self._pointer(buffer, offset, spread), buffer.dtype.itemsize
        raw = Value(self, "", np.dtype(np.uint8), result.width) if buffer.dtype == BOOL else result
        if spread is None:
            text = f"load {_volatile(buffer)}{_type_of(raw)}, {pointer}, align {size}"
        else:
            everywhere = _typed(self.spread(self.constant(True, BOOL), raw.width))
            name, kind = f"llvm.masked.gather.{_suffix(raw)}.v{raw.width}p0", _type_of(raw)
            text = self._call(name, kind, pointer, f"i32 {size}", everywhere, f"{kind} poison")
        if raw is not result:
            text = f"trunc {_type_of(raw)} %{self._write(text)} to {_type_of(result)}"
        self._write(text, result.name)

    def _store(
        self, value: Value, buffer: Buffer, offset: Value, spread: Value | None, where: Value | None
    ) -> None:
        pointer, size = self._pointer(buffer, offset, spread), buffer.dtype.itemsize
        value = self.convert(value, np.uint8) if buffer.dtype == BOOL else value
        if spread is None:
            self.lines.append(f"store {_volatile(buffer)}{_typed(value)}, {pointer}, align {size}")
            return
        mask = _typed(self.spread(where or self.constant(True, BOOL), value.width))
        name = f"llvm.masked.scatter.{_suffix(value)}.v{value.width}p0"
        self.lines.append(self._call(name, "void", _typed(value), pointer, f"i32 {size}", mask))

    @contextmanager
    def _if(self, condition: Value, rare: bool) -> Iterator[None]:
        inside, after = self._name(), self._name()
        weights = f", {_RARELY}" * rare
        self.lines += [f"br {_typed(condition)}, label %{inside}, label %{after}{weights}"]
        self.lines += [f"{inside}:"]
        yield
        self.lines += [f"br label %{after}", f"{after}:"]

    @contextmanager
    def _loop(self) -> Iterator[Callable[[Value], None]]:
        top, after = self._name(), self._name()

        def leave_if(condition: Value) -> None:
            onward = self._name()
            self.lines += [f"br {_typed(condition)}, label %{after}, label %{onward}", f"{onward}:"]

        self.lines += [f"br label %{top}", f"{top}:"]
        yield leave_if
        self.lines += [f"br label %{top}", f"{after}:"]

    def _write(self, text: str, name: str | None = None) -> str:
        name = name or self._name()
        self.lines.append(f"%{name} = {text}")
        return name


def _type(dtype: np.dtype) -> str:
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return "i1" if dtype == BOOL else f"i{8 * dtype.itemsize}"


def _volatile(buffer: Buffer) -> str:
    return "volatile " * buffer.is_volatile


def _stored(dtype: np.dtype) -> str:
    return "i8" if dtype == BOOL else _type(dtype)


def _type_of(value: Value) -> str:
    return _type(value.dtype) if value.width == 1 else f"<{value.width} x {_type(value.dtype)}>"


def _suffix(value: Value) -> str:
    entry = f"{'f' if value.dtype.kind == 'f' else 'i'}{8 * value.dtype.itemsize}"
    return entry if value.width == 1 else f"v{value.width}{entry}"


def _text(value: Value) -> str:
    return f"%{value.name}" if value.number is None else value.name


def _typed(value: Value) -> str:
    return f"{_type_of(value)} {_text(value)}"


def _integers(numbers: Sequence[int]) -> str:
    return f"<{len(numbers)} x i32> <{', '.join(f'i32 {number}' for number in numbers)}>"
