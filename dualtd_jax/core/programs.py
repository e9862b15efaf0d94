"""Identifying a function by what it computes: the jaxpr that it traces to, with its constants.

JAX's caches identify a function or an object by its `id`. They would keep using compiled code after
a global, a class attribute or anything else that the code reads has changed.
"""

import hashlib
import re
import uuid
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import lru_cache
from itertools import compress
from types import FunctionType
from typing import Any, TypeAlias, cast

import jax
import numpy as np
from jax.extend import core

from dualtd_jax.core.types import Array

_CALLBACKS = "pure_callback", "io_callback", "buffer_callback"
_cache_token = jax.make_user_context(None)  # part of the key of JAX's caches
with jax.ensure_compile_time_eval():
    _NOT_TRACING = core.get_opaque_trace_state()

Program: TypeAlias = core.ClosedJaxpr


def is_ours(code: object) -> bool:
    """Whether a function, or an object's class, is defined in this package and so never changes."""
    code = getattr(code, "func", getattr(code, "__func__", code))
    plain = isinstance(code, FunctionType) or not callable(code)
    return plain and str(code.__module__).startswith("dualtd_jax.")


def is_tracing() -> bool:
    """Whether this thread is inside a JAX transformation."""
    return core.get_opaque_trace_state() != _NOT_TRACING


def afresh() -> AbstractContextManager[None]:
    """A context that bypasses JAX's caches, so `jit`, `cond` and `scan` retrace their functions."""
    return _cache_token(uuid.uuid4())


def trace(function: Callable[..., object], *args: object) -> core.ClosedJaxpr:
    """The jaxpr of `function(*args)`, traced anew on every call."""
    # The lambda defeats JAX's cache, which would hold stale values of the function's globals.
    return jax.make_jaxpr(lambda *args: function(*args))(*args)


def callbacks(program: core.ClosedJaxpr | core.Jaxpr) -> list[Hashable]:
    """The Python callbacks in a jaxpr, whose code the jaxpr itself does not show."""
    jaxpr: Any = getattr(program, "jaxpr", program)
    own = [step.params["callback"] for step in jaxpr.eqns if step.primitive.name in _CALLBACKS]
    return own + [x for inner in core.subjaxprs(jaxpr) for x in callbacks(inner)]


def used_inputs(program: core.ClosedJaxpr) -> list[bool]:
    """For each input, whether the jaxpr uses it. Passing it to `jit` or `cond` does not count."""
    atoms = list(program.jaxpr.outvars)
    for step in program.jaxpr.eqns:
        if step.primitive.name == "jit":
            atoms += compress(step.invars, used_inputs(step.params["jaxpr"]))
        elif step.primitive.name == "cond":
            by_branch = np.any(list(map(used_inputs, step.params["branches"])), 0)
            atoms += compress(step.invars, [True, *by_branch])
        else:
            atoms += step.invars
    used = set(map(id, atoms))
    return [id(variable) in used for variable in program.jaxpr.invars]


def signature(program: core.ClosedJaxpr) -> str:
    """A hash that is equal only for jaxprs that compute the same results, bit for bit."""
    return digest(program, list(map(_name_of, callbacks(program))), exact=True)


@lru_cache(1024)
def _name_of(callback: Hashable) -> str:
    """A unique name for a callback. Unlike an `id`, it is never reused for another function."""
    return uuid.uuid4().hex


def digest(*parts: object, exact: bool = False) -> str:
    """The SHA-256 hash of arrays, jaxprs, strings and containers of them.

    Unless `exact` is set, numbers are rounded to a 32-bit mantissa first, so that differences
    between machines in the last digits do not change the hash.
    """
    sha = hashlib.sha256()
    for piece in _pieces(parts):
        for chunk in [piece] if isinstance(piece, bytes) else _array_chunks(piece, exact):
            sha.update(b"%d:" % len(chunk))
            sha.update(chunk)
    return sha.hexdigest()


def _pieces(thing: object) -> Iterator[bytes | np.ndarray | np.generic | jax.Array]:
    if isinstance(thing, np.ndarray | np.generic | jax.Array):
        yield thing
    elif isinstance(thing, core.ClosedJaxpr | core.Jaxpr):
        for part in _program_parts(thing):
            yield from _pieces(part)
    elif isinstance(thing, dict):
        yield from _pieces(sorted(thing.items(), key=lambda item: str(item[0])))
    elif isinstance(thing, tuple | list):
        yield b"%d" % len(thing)
        for item in thing:
            yield from _pieces(item)
    elif isinstance(thing, str):
        yield thing.encode()
    elif callable(thing):  # a custom derivative or a callback inside a jaxpr
        yield type(thing).__name__.encode()
    else:
        yield re.sub(" at 0x[0-9a-fA-F]+", "", repr(thing)).encode()


def _array_chunks(array: Array | np.generic, exact: bool) -> Iterator[bytes]:
    if isinstance(array, jax.core.Tracer):  # a cache entry keeps it alive, so its id is unique
        yield b"%d" % id(array)
        return
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            array = jax.random.key_data(cast(jax.Array, array))
    yield repr(array.shape).encode()
    flat = np.ravel(array)
    flat = flat.view(flat.real.dtype)  # both parts of a complex number
    for first in range(0, len(flat), 2**20):
        part = flat[first : first + 2**20]
        if not exact:
            part = ((part.astype(np.float64) + 0.0).view(np.uint64) + 2**19) >> 20
        yield part.tobytes()


def _program_parts(program: core.ClosedJaxpr | core.Jaxpr) -> Iterator[object]:
    """The parts of a jaxpr to hash. Its printed form omits arrays and has paths and addresses."""
    jaxpr: Any = getattr(program, "jaxpr", program)
    numbers: dict[core.Var, int] = {}

    def named(variables: Iterable[core.Var | core.Literal]) -> list[object]:
        return [
            np.asarray(x.val)
            if isinstance(x, core.Literal)
            else (numbers.setdefault(x, len(numbers)), x.aval.str_short())
            for x in variables
        ]

    constants = [
        x if isinstance(x, jax.Array) else np.asarray(x) for x in getattr(program, "consts", ())
    ]
    yield constants, named(jaxpr.constvars), named(jaxpr.invars)
    for step in jaxpr.eqns:
        options = {key: value for key, value in step.params.items() if key != "name"}
        yield step.primitive.name, named(step.invars), named(step.outvars), options
    yield named(jaxpr.outvars)
