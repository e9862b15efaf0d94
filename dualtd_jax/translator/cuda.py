"""The GPU back end, which emits CUDA C that needs no headers. Each thread runs all of it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from dualtd_jax.translator.code import BOOL, INT32, Buffer, Code, Value

WARP = 32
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
    """The kernel `entry`, which takes a pointer for each of its `arguments`."""

    unrolled = 32

    def __init__(self) -> None:
        super().__init__()
        self.thread = Value(self, "thread", INT32)
        self._locals = ["const int thread = blockIdx.x * blockDim.x + threadIdx.x;"]
        self._written: set[str] = set()

    def source(self) -> str:
        # Marking read-only arguments const lets the GPU use its read-only cache.
        signature = ",\n".join(
            f"{'const ' * (x.name not in self._written)}{_type(x.dtype)}* __restrict__ {x.name}"
            for x in self.arguments
        )
        head = f'extern "C" __global__ void entry(\n{signature}) {{'
        return "\n".join([_BITCAST, head, *self._locals, *self.lines, "}\n"])

    def temporary(self, dtype: np.dtype, shape: Sequence[int], width: int | None = None) -> Buffer:
        if math.prod(shape) > _MOST_LOCAL_ENTRIES:
            return self.lasting(self.thread, dtype, shape, 1)
        buffer = Buffer.of(self._name(), dtype, shape)
        self._locals.append(f"{_type(dtype)} {buffer.name}[{max(buffer.span, 1)}];")
        return buffer

    def lasting(self, slot: Value, dtype: np.dtype, shape: Sequence[int], width: int) -> Buffer:
        """Interleave the slots of a warp, so that its threads' reads coalesce."""
        self.slotted.append(self.argument(dtype, (1, *shape, WARP)))
        return self.slotted[-1].at(slot // WARP).at(slot % WARP, -1)

    def _literal(self, number: np.ndarray) -> str:
        text = f"{int(number) % 2**64}ull" if number.dtype.kind != "f" else float(number).hex()
        text = text.replace("inf", "(0x1p1023 * 2)").replace(
            "nan", "bitcast<double>(0xfffull << 51)"
        )
        return f"(({_type(number.dtype)}){text})"

    def _operation(self, name: str, result: Value, operands: list[Value]) -> None:
        names, dtype = [operand.name for operand in operands], operands[0].dtype
        if name == "select":
            text = "{} ? {} : {}".format(*names)
        elif name == "convert":
            text = names[0]
        elif name == "bitcast":
            text = f"bitcast<{_type(result.dtype)}>({names[0]})"
        elif name not in _SYMBOLS:
            text = f"{name}{'f' * (dtype == np.float32)}({', '.join(names)})"
        else:
            if dtype.kind in "iu" and (name in _WRAPPING or name == "ashr"):
                cast = _type(np.dtype(f"{'i' if name == 'ashr' else 'u'}{dtype.itemsize}"))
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

    def _define(self, result: Value, text: str) -> None:
        kind = _type(result.dtype)
        self.lines.append(f"const {kind} {result.name} = ({kind})({text});")


def _type(dtype: np.dtype) -> str:
    if dtype == BOOL:
        return "bool"
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    size = {1: "char", 2: "short", 4: "int", 8: "long long"}[dtype.itemsize]
    return f"{'unsigned' if dtype.kind == 'u' else 'signed'} {size}"
