"""The GPU back end, which emits CUDA C that needs no headers."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from dualtd_jax.core.types import PyTree
from dualtd_jax.translator.code import BOOL, INT32, INT64, Buffer, Code, Value

WARP = 32
THREADS_PER_BLOCK = 4 * WARP
_ALIGNMENT = 16  # of every argument, and the most bytes that one instruction reads
_MOST_LOCAL_ENTRIES = 64
_SYMBOLS = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|"},
    **{"xor": "^", "shl": "<<", "lshr": ">>", "ashr": ">>"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
}
_WRAPPING = {"add", "sub", "mul", "shl", "lshr"}  # C leaves signed overflow undefined
_BITCAST = """template <class To, class From> __device__ To bitcast(From from) {
union { From from; To to; } both = {from};
return both.to;
}"""


class Source(Code):
    """The kernel `entry`, which takes a pointer for each of its `arguments`.

    Each `slot` of a launch runs all of the code. Here that is one thread.
    """

    threads_per_slot = 1
    unrolled = 32

    def __init__(self) -> None:
        super().__init__()
        self.slot = Value(self, "slot", INT32)
        slots = THREADS_PER_BLOCK // self.threads_per_slot
        self._locals = [
            f"const int slot = blockIdx.x * {slots} + threadIdx.x / {self.threads_per_slot};"
        ]
        self._written: set[str] = set()

    @property
    def slots_per_warp(self) -> int:
        """Each of `slotted` has the size that so many slots need."""
        return WARP // self.threads_per_slot

    def source(self) -> str:
        # Marking read-only arguments const lets the GPU use its read-only cache.
        kinds = [
            f"{'const ' * (x.name not in self._written)}{c_type(x.dtype)}*" for x in self.arguments
        ]
        pairs = list(zip(kinds, self.arguments, strict=True))
        signature = ",\n".join(
            f"{kind} {'__restrict__ ' * self._is_unaliased(x)}{x.name}" for kind, x in pairs
        )
        head = f'extern "C" __global__ void entry(\n{signature}) {{'
        aligned = [
            f"{x.name} = ({kind})__builtin_assume_aligned({x.name}, {_ALIGNMENT});"
            for kind, x in pairs
        ]
        return "\n".join([_BITCAST, head, *aligned, *self._locals, *self.lines, "}\n"])

    def padded_parameters(self, arrays: PyTree) -> Any:
        """Like `parameters`, for arrays that will be `padded`."""
        return jax.tree.map(
            lambda x: self.argument(x.dtype, x.shape, _row_multiple(x.shape)), arrays
        )

    def temporary(self, dtype: np.dtype, shape: Sequence[int], width: int | None = None) -> Buffer:
        if math.prod(shape) > _MOST_LOCAL_ENTRIES:
            return self.lasting(self.slot, dtype, shape, 1)
        buffer = Buffer.of(self._name(), dtype, shape)
        self._locals.append(f"{c_type(dtype)} {buffer.name}[{max(buffer.span, 1)}];")
        return buffer

    def lasting(self, slot: Value, dtype: np.dtype, shape: Sequence[int], width: int) -> Buffer:
        """Interleave the slots of a warp, so that its threads' reads coalesce."""
        self.slotted.append(self.argument(dtype, (1, *shape, WARP)))
        return self.slotted[-1].at(slot // WARP).at(slot % WARP, -1)

    def anchored(self, view: Buffer) -> Buffer:
        """A view that is only read, with a pointer of its own.

        An address in it then takes one instruction and not three, but the pointer takes registers.
        """
        kind, size, name = f"const {c_type(view.dtype)}*", view.dtype.itemsize, self._name()
        alignment = math.gcd(_ALIGNMENT, *(stride * size for _, stride in view.chosen))
        offset = self._offset(view.chosen, INT64).name
        moved = (
            f"__cvta_global_to_generic(__cvta_generic_to_global({view.name}) + {offset} * {size})"
        )
        self.lines.append(
            f"{kind} {name} = ({kind})__builtin_assume_aligned({moved}, {alignment});"
        )
        return replace(view, name=name, chosen=())

    def either(self, condition: Value, rare: Callable[[], None], usual: Callable[[], None]) -> None:
        """CUDA's compiler would not merge two tests of one condition."""
        with self.when(condition):
            rare()
        self.lines.append("else {")
        with self._scope():
            usual()
        self.lines.append("}")

    def _literal(self, number: np.ndarray) -> str:
        text = f"{int(number) % 2**64}ull" if number.dtype.kind != "f" else float(number).hex()
        text = text.replace("inf", "(0x1p1023 * 2)")
        text = text.replace("nan", "bitcast<double>(0xfffull << 51)")
        return f"(({c_type(number.dtype)}){text})"

    def _operation(self, name: str, result: Value, operands: list[Value]) -> None:
        names, dtype = [operand.name for operand in operands], operands[0].dtype
        if name == "select":
            text = "{} ? {} : {}".format(*names)
        elif name == "convert":
            text = names[0]
        elif name == "bitcast":
            text = f"bitcast<{c_type(result.dtype)}>({names[0]})"
        elif name not in _SYMBOLS:
            text = f"{name}{'f' * (dtype == np.float32)}({', '.join(names)})"
        else:
            if dtype.kind in "iu" and (name in _WRAPPING or name == "ashr"):
                cast = c_type(np.dtype(f"{'i' if name == 'ashr' else 'u'}{dtype.itemsize}"))
                names = [f"({cast}){operand}" for operand in names]
            text = f" {_SYMBOLS[name]} ".join(names)
        self._define(result, text)

    def _load(self, result: Value, buffer: Buffer, offset: Value, spread: Value | None) -> None:
        self._define(result, f"{buffer.name}[{offset.name}]")

    def _store(
        self, value: Value, buffer: Buffer, offset: Value, spread: Value | None, where: Value | None
    ) -> None:
        self._written.add(buffer.name)
        self.lines.append(f"{buffer.name}[{offset.name}] = {value.name};")

    @contextmanager
    def _if(self, condition: Value, rare: bool) -> Iterator[None]:
        self.lines.append(f"if ({condition.name}) {{")
        yield
        self.lines.append("}")

    @contextmanager
    def _loop(self) -> Iterator[Callable[[Value], None]]:
        self.lines.append("for (;;) {")
        yield lambda condition: self.lines.append(f"if ({condition.name}) break;")
        self.lines.append("}")

    def _is_unaliased(self, buffer: Buffer) -> bool:
        return True

    def _define(self, result: Value, text: str) -> None:
        kind = c_type(result.dtype)
        self.lines.append(f"const {kind} {result.name} = ({kind})({text});")


def padded(array: np.ndarray) -> np.ndarray:
    """The array with longer rows, so that one instruction can read four entries of any row."""
    missing = array.ndim and -array.shape[-1] % _row_multiple(array.shape)
    return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, missing)]) if missing else array


def _row_multiple(shape: Sequence[int]) -> int:
    return 4 if len(shape) > 1 and shape[-1] > 2 else 1


def c_type(dtype: np.dtype) -> str:
    if dtype == BOOL:
        return "bool"
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    size = {1: "char", 2: "short", 4: "int", 8: "long long"}[dtype.itemsize]
    return f"{'unsigned' if dtype.kind == 'u' else 'signed'} {size}"
