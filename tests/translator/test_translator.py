"""Translated functions beside XLA's, one run at a time, in lanes, and as C built for the host."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random

import dualtd_jax as dtd
import host_cupy
import random_programs
from dualtd_jax.core.vectors import largest_size
from dualtd_jax.translator import native
from dualtd_jax.translator.code import Ramp, UntranslatableError
from dualtd_jax.translator.cuda import THREADS_PER_BLOCK, Source
from dualtd_jax.translator.cuda_warp import WarpSource
from dualtd_jax.translator.llvm import Assembly
from dualtd_jax.translator.program import assign, call

pytestmark = pytest.mark.optimized
RUNS = 8
SIDES = "left", "right"
LANGUAGES = ["alone", "narrow vectors", "lanes", "C", "warps"]
CUDA = {"C": Source, "warps": WarpSource}


def translated(language, function, args, in_place=False):
    """`jax.vmap(function)(*args)`. In place, the results replace the arguments."""
    args = [np.array(arg) for arg in args]
    shapes = jax.eval_shape(jax.vmap(function), *args)
    results = [] if in_place else jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    code = CUDA[language]() if language in CUDA else Assembly(
        32 if language == "narrow vectors" else 64, RUNS if language == "lanes" else 1
    )  # fmt: skip
    parameters = code.parameters((args, results))

    def write(run):
        own = jax.tree.map(lambda buffer: buffer.at(run), parameters)
        assign(code, own[not in_place], call(code, function, *own[0]))

    if language in CUDA:
        with code.when(code.slot < RUNS):
            write(code.slot)
        memory = {x.name: host_cupy.empty(RUNS * x.span, x.dtype) for x in code.slotted}
        arrays = code.in_order(parameters, (args, results), memory | code.constants)
        host_cupy.RawKernel(code.source(), "entry")((2,), (THREADS_PER_BLOCK,), arrays)
    else:
        with code.loop(0, RUNS, code.lanes) as run:
            write(run if code.lanes == 1 else Ramp(run, RUNS))
        native.run([native.Function(code, parameters).bound_to((args, results), 1)])
    return args if in_place else results


@cache
def by_xla(function):
    return jax.jit(jax.vmap(function))


def assert_same(language, function, *args, in_place=False):
    found = translated(language, function, args, in_place)
    expected = by_xla(function)(*args)
    for i, pair in enumerate(zip(*map(jax.tree.leaves, (found, expected)), strict=True)):
        tolerance = 1e-12 if pair[1].dtype.kind == "f" else 0
        which = f"result {i}, {language}"
        np.testing.assert_allclose(*pair, tolerance, tolerance, err_msg=which, strict=True)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=(RUNS, *shape))


def all_pairs(numbers, dtype):
    return np.meshgrid(*[np.array(numbers).astype(dtype)] * 2)


@pytest.mark.slow
def test_floats_with_nan_and_infinity(x64):
    def function(x, y):
        unary = (
            "abs ceil cos cosh exp exp2 expm1 floor isfinite isnan log log1p negative round sign"
        )
        unary += " sin sinh sqrt square tan tanh arcsin arccos arctan cbrt"
        unary += " arcsinh arccosh arctanh cumsum cumprod argmax argmin"
        binary = "add subtract multiply divide maximum minimum fmod power arctan2 less less_equal"
        binary += " greater greater_equal equal not_equal nextafter"
        return (
            [getattr(jnp, name)(x) for name in unary.split()],
            [getattr(jnp, name)(x, y) for name in binary.split()],
            [x**3, x**-2, x**0, lax.rsqrt(x), lax.round(x), lax.erf(x), lax.clamp(-1.0, x, y)],
            [
                lax.erfc(x),
                lax.erf_inv(x / 3),
                lax.cummax(x),
                lax.cummin(x),
                y.argmax(),
                y[:3].argmin(),
            ],
            [jnp.searchsorted(np.array([-np.inf, -1, 0, 0, 3, np.nan]), x, side) for side in SIDES],
            [
                jax.nn.sigmoid(x),
                jax.nn.relu(x),
                jax.nn.softplus(x),
                x.astype(bool),
                x.max(),
                y.min(),
            ],
            [largest_size(x, y[:3]), largest_size(y[:5]), lax.bitcast_convert_type(y[0], np.int64)],
            [x.astype(np.float32).astype(float), jnp.where(jnp.isfinite(x), x, 0).astype(np.int32)],
        )

    numbers = [0, 0.5, -2.5, 3, 0.3, np.inf, -np.inf, np.nan]
    for language in LANGUAGES:  # which share one compilation by XLA
        assert_same(language, function, *all_pairs(numbers, float))


@pytest.mark.parametrize(("dtype", "wider"), [(np.float32, float), (np.float64, np.longdouble)])
def test_functions_of_vectors_are_within_three_ulp(dtype, wider, x64):
    kind, draw = np.finfo(dtype), np.random.default_rng(0)
    if np.finfo(wider).eps == kind.eps:
        pytest.skip("NumPy has no wider float on this processor")
    sizes = np.concatenate([
        [0, 1, np.inf, np.nan, kind.max, kind.tiny, *np.log([kind.max / 1.01, kind.tiny * 1.01])],
        2 ** draw.uniform(kind.minexp, kind.maxexp, 10_000),
        2 ** draw.uniform(-4, 11, 40_000),
        np.arange(1, 99_993) * np.pi / 2,  # where most digits cancel
    ])  # fmt: skip
    x = np.outer([1, -1], sizes).astype(dtype).reshape(RUNS, -1)
    names = "cos", "exp", "expm1", "log", "log1p", "sin", "tanh"
    results = translated("alone", lambda x: {name: getattr(jnp, name)(x) for name in names}, [x])
    for name, found in results.items():
        with np.errstate(all="ignore"):
            exact = getattr(np, name)(x.astype(wider))
            rounded = exact.astype(dtype)
            close = abs(found - exact) <= 3 * abs(np.spacing(rounded))
        flushed = (found == 0) & (abs(rounded) < kind.tiny)
        same = (found == rounded) | np.isnan(found) & np.isnan(rounded)
        assert not x[~(close | flushed | same)].tolist(), name
        assert (np.signbit(found) == np.signbit(rounded))[x == 0].all(), name


def test_an_entry_is_the_same_at_every_width(x64):
    def is_found(x):
        return (jnp.sin(x) == jnp.sin(x)[2]).any()

    assert translated("alone", lambda x: lax.map(is_found, x), [normal(20, 17)]).all()


@pytest.mark.slow
@pytest.mark.parametrize("language", LANGUAGES)
@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int8, np.int64])
def test_integers_that_overflow_or_divide_by_zero(language, dtype, x64):
    def function(x, y):
        names = "add sub mul div rem max min lt ge bitwise_and bitwise_or bitwise_xor shift_left"
        names += " shift_right_logical shift_right_arithmetic"
        return (
            [getattr(lax, name)(x, y) for name in names.split()],
            [x // 3, x % 5, x >> 2, ~x, -x, abs(x), jnp.sign(x), x.sum(), x.max(), (x > y).any()],
            [x.astype(kind) for kind in (float, bool, np.int16, np.uint64)],
            lax.select_n(jnp.clip(x, 0, 2).astype(np.int32), x, y, x + y),
        )

    limits = np.iinfo(dtype)
    assert_same(
        language, function, *all_pairs([0, 1, -1, 7, -9, 64, limits.min, limits.max], dtype)
    )


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2, 3), (5, 17), (1, 131), (35, 9)])
def test_shapes_products_and_reductions(shape, x64):
    table = np.linspace(1, 2, shape[1])

    def function(m, v):
        return (
            [m.T, m[::-1], m[:, 1::2], m.reshape(shape[::-1]), m.ravel(), m[None, :, None]],
            [jnp.concatenate([v, m[0], v[:1]]), jnp.stack([v, table], 1), *jnp.split(v, [1])],
            [m @ v, m[:, 0] @ m, m @ m.T, jnp.outer(v[:2], v), jnp.einsum("ij,ij->i", m, m)],
            [m.sum(), m.sum(0), m.max(1), m.min(), m[:, :2].prod(), (m > -2).all(0), (v + 1).sum()],
            [m - m.mean(1, keepdims=True), jnp.eye(len(v))[1], jnp.arange(len(v)) * v],
            [(m > 0) @ (v > 0), m.argmax(0), m.round().argmin(1), (m > 1).argmax(), m.cumsum(0)],
            [lax.cumlogsumexp(m, 1, reverse=True), jnp.tile(m[:2], (2, 1, 3)), jnp.diag(m)],
            [lax.pad(m, v[0], [(1, -1, 0), (-2, 3, 2)]), lax.reshape(m, shape, (1, 0))],
            [jax.checkpoint(jnp.sin)(v), jnp.linalg.norm(v), jnp.unstack(m[:2])[-1]],
        )

    for language in LANGUAGES:
        assert_same(language, function, normal(*shape), normal(shape[1], seed=1))


@pytest.mark.slow
@pytest.mark.parametrize("language", LANGUAGES)
def test_hundreds_of_pieces(language, x64):
    assert_same(language, lambda x: 2 * jnp.stack([x + i for i in range(400)]), normal())


@pytest.mark.parametrize("language", LANGUAGES)
@pytest.mark.parametrize("size", [3, 40])
def test_indices_in_and_out_of_range(language, size, x64):
    def function(m, i, j):
        pair = jnp.stack([i, j])
        return (
            [m[i], m[i, j], m[:, j], m[pair], m[pair, pair[::-1]], jnp.take(m, pair, axis=1)],
            [jnp.take_along_axis(m[:2], pair[:, None], 1), lax.dynamic_slice(m, (i, j), (2, 2))],
            [m.at[i].set(m[j]), m.at[i, j].add(1), m.at[pair].add(m[:2]), m.at[:, j].multiply(3)],
            [m.at[pair].max(m[:2]), m.at[i].min(0)],
            [m.at[i].set(2, mode="clip")[j], lax.dynamic_update_slice(m, m[:2, :2] + 1, (i, j))],
        )

    first = np.array([0, 1, 2, -1, size, -size - 1, 10**9, 1], np.int32)
    assert_same(language, function, normal(size, size), first, np.roll(first, 1).clip(max=size))


@pytest.mark.parametrize("language", LANGUAGES)
@pytest.mark.parametrize("size", [3, 20, 150])
@pytest.mark.parametrize(
    "function",
    [
        lambda m, v, i: (m, v[::-1], i),
        lambda m, v, i: (m.T, v + m[i], i + 1),
        lambda m, v, i: (m + m[i] * v[:, None], v - v[0], i),
        lambda m, v, i: (m.at[i].add(v).at[1].add(m[i]), m[i] + v.sum(), i),
        lambda m, v, i: (
            m.at[i].set(m[:, i]).at[i, i].set(7),
            v.at[i].set(v[1]).at[1].set(v[i]),
            i,
        ),
        lambda m, v, i: (m.at[1:].set(m[:-1]), v.at[1:].set(v[:-1]), i),
    ],
)
def test_results_may_overwrite_their_arguments(language, size, function, x64):
    args = normal(size, size), normal(size, seed=1), np.arange(RUNS, dtype=np.int32) % 3
    assert_same(language, function, *args, in_place=True)


@pytest.mark.parametrize("language", LANGUAGES)
@pytest.mark.parametrize("size", [2, 70])
def test_branches_and_loops_that_differ_between_runs(language, size, x64):
    def function(v, i):
        def halve(carry):
            return carry[0] + 1, carry[1][::-1] / 2

        return (
            lax.cond(v[0] > 0, lambda: (v.sum(), v), lambda: (v[1], -v)),
            lax.switch(i, [jnp.sin, jnp.negative, lambda v: v[::-1]], v),
            lax.scan(lambda c, x: (c[::-1] + x * i, (c * v, c[0])), v, v[:5], reverse=True),
            lax.fori_loop(0, 3, lambda j, v: v.at[j].add(v[i]), v),
            lax.cond(True, jnp.exp, jnp.cos, v),
            lax.while_loop(lambda carry: abs(carry[1]).sum() > 0.1 * (i + 1), halve, (0, v)),
        )

    assert_same(language, function, normal(size), np.arange(RUNS, dtype=np.int32))


@pytest.mark.parametrize("language", LANGUAGES)
@pytest.mark.parametrize("size", [5, 17, 256])
def test_the_projection_in_a_kernel_is_the_sorted_one(language, size, x64):
    weights = normal(size) * np.array([1, 1e-3, 1e9, 0, 1, 1, 1, 1e-2])[:, None]
    weights[4, 2], weights[5, 1], weights[6], weights[7, 0] = (
        np.nan,
        np.inf,
        -3 - weights[6] ** 2,
        0.9,
    )
    assert_same(language, dtd.project_simplex, weights)


@pytest.mark.parametrize("partitionable", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_keys_give_jaxs_bits(partitionable):
    fixed = random.split(random.key(7))

    def function(raw, i):
        keys = random.split(random.fold_in(random.wrap_key_data(raw), i), (2, 9))
        key = lax.cond(i > 3, lambda: keys[1, i], lambda: jnp.where(i > 1, fixed[1], keys[0, 0]))
        return (
            [random.key_data(keys), random.split(raw), random.PRNGKey(i - 2), key == fixed[1]],
            [random.bits(key, (3, 7)), random.bits(raw, 3, np.uint8), random.uniform(key)],
            [random.randint(key, (), -3, i), jax.vmap(random.bernoulli)(keys[0])],
        )

    raw = np.random.default_rng(0).integers(2**32, size=(RUNS, 2), dtype=np.uint32)
    with jax.threefry_partitionable(partitionable):
        for language in "alone", "lanes", "warps":
            assert_same(language, function, raw, np.arange(RUNS, dtype=np.int32))


@pytest.mark.slow
def test_draws_from_distributions(x64):
    def function(seed, logits):
        key = random.key(seed)
        return (
            [random.normal(key, (33,)), random.truncated_normal(key, -2, logits[0] ** 2)],
            [random.categorical(key, logits), random.choice(key, logits, p=jnp.exp(logits))],
        )

    for language in "alone", "lanes", "C":
        assert_same(language, function, np.arange(RUNS) << 30, normal(5))


@pytest.mark.parametrize("seed", range(32))
def test_random_programs(seed, x64):
    program, shapes = random_programs.random_program(seed)
    args = random_programs.arguments_for(shapes, RUNS, seed + 1)
    found = translated(LANGUAGES[seed % len(LANGUAGES)], program, args, in_place=True)
    expected = jax.jit(jax.vmap(program))(*args)
    if not all(map(np.array_equal, found, expected)):
        # JAX 0.12 miscompiles seed 19. Operation by operation, it is slower and has the last word.
        expected = jax.vmap(program)(*args)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (jnp.sort, "sort"),
        (lambda v: v.astype(jnp.bfloat16).astype(float), "bfloat16"),
        (lambda v: (jax.debug.print("{}", v), v)[1], "side effects"),
        (lambda v: random.uniform(random.key(v.argmax(), impl="rbg")), "key<rbg>"),
        (lambda v: v.at[0].apply(jnp.cos), "apply"),
        (lambda v: lax.mul(*[v.astype(np.int8)] * 2, out_dtype=np.int32), "mul with out_dtype"),
        (lambda v: lax.dynamic_update_slice(v, v[3:], (1,)), "empty"),
    ],
)
def test_what_cannot_be_translated_is_named(function, reason):
    with pytest.raises(UntranslatableError, match=reason):
        translated("alone", function, [np.float32(normal(3))])
