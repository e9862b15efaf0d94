"""A JAX function that is traced once, and then emitted into a `Code` wherever it is called."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend import core

from dualtd_jax.core.types import PyTree
from dualtd_jax.core.xla import translating
from dualtd_jax.translator import arrays, expansions, keys
from dualtd_jax.translator.arrays import Array, filled, read
from dualtd_jax.translator.code import Buffer, Code, UntranslatableError, Value, require_plain
from dualtd_jax.translator.primitives import OPTIONS, PRIMITIVES, elementwise, iota

_CALLS = {
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "xla_metadata_call": "jaxpr",
}
_IDENTITIES = {
    "copy",
    "device_put",
    "name",
    "optimization_barrier",
    "random_clone",
    "stop_gradient",
}
_EXPANSIONS = expansions.EXPANSIONS | keys.EXPANSIONS
_DEEPEST = 64  # limits recursion, since computing an element recurses through its operations


@dataclass(eq=False)
class _Node:
    """An array in a program: an input, a constant, or one of an equation's results."""

    aval: Any
    equation: Any = None
    operands: tuple["_Node", ...] = ()
    constant: Any = None
    siblings: list["_Node"] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.aval = keys.as_held(self.aval)


class Program:
    """A jaxpr with its calls inlined and its repeated equations merged."""

    def __init__(self, closed: core.ClosedJaxpr, results: PyTree = None) -> None:
        """`results` is the pytree of the results' shapes. Without it, they are a list."""
        self.results = list(closed.out_avals) if results is None else results
        self._nodes: dict[Any, list[_Node]] = {}
        self._inputs = [_Node(atom.aval) for atom in closed.jaxpr.invars]
        self._outputs = self._inline(closed, self._inputs)

    @classmethod
    def trace(cls, function: Callable[..., object], *args: PyTree) -> "Program":
        """Trace `function` on arguments of these shapes and dtypes, in JAX's current precision."""

        def example(leaf: Array | Buffer | Value | jax.Array) -> jax.ShapeDtypeStruct:
            dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
            return jax.ShapeDtypeStruct(getattr(leaf, "shape", ()), dtype)

        with translating(True):
            return cls(*jax.make_jaxpr(function, return_shape=True)(*jax.tree.map(example, args)))

    def sources(self, outputs: Iterable[int]) -> set[int]:
        """The indices of the inputs that these outputs depend on, among the pytrees' leaves."""
        needed = self._needed([self._outputs[place] for place in outputs])
        return {place for place, node in enumerate(self._inputs) if node in needed}

    def passes_on(self, source: int, output: int) -> bool:
        """Whether an output is just the input `source`, unchanged."""
        return self._inputs[source] is self._outputs[output]

    def __call__(self, code: Code, *args: PyTree, only: Iterable[int] | None = None) -> Any:
        """Emit the code for pytrees of arrays, buffers or values. Unwanted outputs are None."""
        places = range(len(self._outputs)) if only is None else set(only)
        needed = self._needed([self._outputs[place] for place in places])
        known = {
            node: _as_array(code, leaf, node.aval.dtype)
            for node, leaf in zip(self._inputs, jax.tree.leaves(args), strict=True)
            if node in needed
        }
        for nodes in self._nodes.values():
            if not needed.isdisjoint(nodes):
                with _naming(nodes[0]):
                    results = _write(code, nodes[0], [known[x] for x in nodes[0].operands])
                    known.update(zip(nodes, map(_settled, results), strict=True))
        outputs = [known[x] if i in places else None for i, x in enumerate(self._outputs)]
        return jax.tree.unflatten(jax.tree.structure(self.results), outputs)

    def _needed(self, outputs: list[_Node]) -> set[_Node]:
        needed = set(outputs)
        for nodes in reversed(self._nodes.values()):
            if not needed.isdisjoint(nodes):
                needed.update(nodes[0].operands)
        return needed

    def _inline(self, closed: core.ClosedJaxpr, inputs: Sequence[_Node]) -> list[_Node]:
        jaxpr = getattr(closed, "jaxpr", closed)
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, constant in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            known[var] = self._constant(var.aval, constant, id(constant))

        def node(atom: core.Var | core.Literal) -> _Node:
            if isinstance(atom, core.Var):
                return known[atom]
            return self._constant(atom.aval, atom.val, np.asarray(atom.val).tobytes())

        for equation in jaxpr.eqns:
            results = self._results(equation, tuple(map(node, equation.invars)))
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(node, jaxpr.outvars))

    def _results(self, equation: core.JaxprEqn, operands: tuple[_Node, ...]) -> Sequence[_Node]:
        name, params = equation.primitive.name, equation.params
        if name in _CALLS:
            return self._inline(params[_CALLS[name]], operands)
        if equation.effects:
            raise UntranslatableError(f"it uses {name}, which has side effects")
        given: list[Any] = [atom.aval for atom in equation.invars]
        if name in _IDENTITIES or (
            name == "convert_element_type" and params["new_dtype"] == given[0].dtype
        ):
            return operands
        if expand := _expansion(equation):
            return self._inline(jax.make_jaxpr(partial(expand, **params))(*given), operands)
        if not equation.outvars:  # as for a `cond` whose branches all return their arguments
            return []
        nodes = [_Node(var.aval, equation, operands) for var in equation.outvars]
        nodes[0].siblings = nodes
        return self._nodes.setdefault((name, operands, *params.values()), nodes)

    def _constant(self, aval: Any, constant: object, identity: Hashable) -> _Node:
        key = (aval.shape, aval.dtype, identity)
        return self._nodes.setdefault(key, [_Node(aval, constant=constant)])[0]


def call(code: Code, function: Callable[..., object], *args: PyTree) -> Any:
    """Trace `function(*args)` and emit its code."""
    return Program.trace(function, *args)(code, *args)


def assign(code: Code, buffers: PyTree, results: PyTree) -> None:
    """Store a pytree of results in a pytree of buffers, as one simultaneous assignment."""
    buffers = jax.tree.leaves(buffers)
    pairs = zip(buffers, jax.tree.leaves(results), strict=True)
    arrays.assign(buffers, [_as_array(code, leaf, buffer.dtype) for buffer, leaf in pairs])


def _as_array(code: Code, leaf: Array | Buffer | Value | int, dtype: np.dtype) -> Array:
    if isinstance(leaf, Buffer):
        return read(code, leaf, dtype)
    return leaf if isinstance(leaf, Array) else filled(code.convert(code.value(leaf), dtype))


@contextmanager
def _naming(node: _Node) -> Iterator[None]:
    """Add a note to any error, naming the primitive that was being translated."""
    try:
        yield
    except Exception as error:
        error.add_note(node.equation.primitive.name if node.equation else "a constant")
        raise


def _settled(array: Array) -> Array:
    """Evaluate a lazy array now if it fits in registers or its expression is too deep."""
    short = array.short and not (array.home and array.patches)
    return array.computed() if short or array.depth > _DEEPEST else array


def _write(code: Code, node: _Node, operands: list[Array]) -> list[Array]:
    for aval in [node.aval, *(sibling.aval for sibling in node.siblings)]:
        require_plain(aval.dtype)
    if any(0 in x.shape for x in operands):
        raise UntranslatableError("it computes with an empty array")
    if node.equation is None:
        if isinstance(node.constant, jax.core.Tracer):
            raise UntranslatableError("it closes over traced numbers")
        held = keys.packed(node.constant) if keys.is_key(node.constant) else node.constant
        constant = np.asarray(held, node.aval.dtype)
        if not constant.ndim:
            return [filled(code.constant(constant, constant.dtype))]
        return [read(code, code.embedded(constant))]

    primitive, params = node.equation.primitive, node.equation.params
    outs = [sibling.aval for sibling in node.siblings]
    if primitive.name == "iota":
        return [iota(code, *outs, **params)]
    if primitive.name == "cond":
        return _branch(code, outs, *operands, branches=params["branches"])
    if primitive.name == "while":
        return _repeat(code, operands, **params)
    if primitive.name == "scan":
        return _scan(code, outs, operands, **params)
    if refusal := _refusal(node.equation):
        raise UntranslatableError(refusal)
    translate = PRIMITIVES.get(primitive.name) or keys.PRIMITIVES[primitive.name]
    if primitive.multiple_results:
        return translate(outs, *operands, **params)
    return [translate(*outs, *operands, **params)]


def _expansion(equation: core.JaxprEqn) -> Callable[..., object] | None:
    """A JAX function of simpler primitives, to inline in place of an equation."""
    primitive = equation.primitive
    if primitive.name == "call_hi_primitive":  # JAX's own composites, such as `searchsorted`
        return primitive.to_lojax
    known = primitive.name in _EXPANSIONS and not _refusal(equation)
    return _EXPANSIONS[primitive.name] if known else None


def _refusal(equation: core.JaxprEqn) -> str | None:
    """Why an equation cannot be translated, if it cannot."""
    name, params = equation.primitive.name, equation.params
    if name not in {*PRIMITIVES, *keys.PRIMITIVES, *_EXPANSIONS}:
        return f"it uses {name}"
    for aval in (keys.as_held(atom.aval) for atom in (*equation.invars, *equation.outvars)):
        if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
            return f"it uses the type {aval.dtype}"
    for option in params.keys() - OPTIONS:
        if params[option] is not None:
            return f"it uses {name} with {option}"
    return None


def _branch(
    code: Code,
    outs: list["jax.core.ShapedArray"],
    which: Array,
    *operands: Array,
    branches: Sequence[core.ClosedJaxpr],
) -> list[Array]:
    choice = which[()]
    if choice.number is not None:
        return Program(branches[choice.number])(code, operands)
    results = [code.temporary(out.dtype, out.shape) for out in outs]
    for number, branch in enumerate(branches):
        with code.when(taken := code.apply("eq", choice, number)):
            _assign_where(taken, results, Program(branch)(code, operands))
    return [read(code, result) for result in results]


def _repeat(
    code: Code,
    operands: list[Array],
    cond_jaxpr: core.ClosedJaxpr,
    body_jaxpr: core.ClosedJaxpr,
    cond_nconsts: int,
    body_nconsts: int,
    **_: object,
) -> list[Array]:
    """Emit a while loop, which runs until its condition is false in every lane."""
    split = cond_nconsts + body_nconsts
    fixed, first = [x.for_reuse() for x in operands[:split]], operands[split:]
    carry = [code.temporary(x.dtype, x.shape) for x in first]
    arrays.assign(carry, first)
    with code.forever() as leave_if:
        (going,) = Program(cond_jaxpr)(code, fixed[:cond_nconsts], carry)
        leave_if(~code.any(going[()]))
        _assign_where(going[()], carry, Program(body_jaxpr)(code, fixed[cond_nconsts:], carry))
    return [read(code, buffer) for buffer in carry]


def _scan(
    code: Code,
    outs: list["jax.core.ShapedArray"],
    operands: list[Array],
    jaxpr: core.ClosedJaxpr,
    length: int,
    reverse: bool,
    **_: object,
) -> list[Array]:
    """Emit a loop of fixed length. All lanes share its counter, so they read rows as one."""
    # JAX's versions count the operands in different ways, but a scanned one always loses an axis.
    scanned = sum(len(x.shape) > y.ndim for x, y in zip(operands, jaxpr.in_avals, strict=True))
    carried = sum(x.ndim == y.ndim for x, y in zip(outs, jaxpr.out_avals, strict=True))
    split = len(operands) - scanned
    fixed = [x.for_reuse() for x in operands[: split - carried]]
    sequences = [x.for_reuse() for x in operands[split:]]
    results = [code.temporary(out.dtype, out.shape) for out in outs]
    carry, stacked = results[:carried], results[carried:]
    arrays.assign(carry, operands[split - carried : split])
    with code.loop(0, length) as step:
        at = code.constant(length - 1) - step if reverse else step
        found = Program(jaxpr)(code, fixed, carry, [_row(x, at) for x in sequences])
        arrays.assign(carry + [buffer.at(at) for buffer in stacked], found)
    return [read(code, buffer) for buffer in results]


def _row(array: Array, at: Value) -> Array:
    return Array(array.code, array.shape[1:], array.dtype, lambda index: array[(at, *index)])


def _assign_where(lanes: Value, buffers: list[Buffer], results: list[Array]) -> None:
    code = lanes.code
    if lanes.width > 1:
        results = [
            elementwise(code.select, new, filled(lanes), new, read(code, old))
            for old, new in zip(buffers, results, strict=True)
        ]
    arrays.assign(buffers, results)
