import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.extend.random import threefry_2x32
from scipy import stats

import dualtd_jax as dtd
import oracle
from dualtd_jax.core.bits import threefry
from dualtd_jax.problems.alias import AliasTable
from dualtd_jax.sources import stream, walk
from dualtd_jax.sources.budget import Budget
from dualtd_jax.sources.samplers import sampler_of

KEY = jax.random.key(0)
chances = st.one_of(st.sampled_from([0.0, 1e-7, 0.25, 1.0]), st.floats(1e-3, 1))


def test_threefry_is_jaxs_own():
    key, counter = np.random.default_rng(0).integers(2**32, size=(2, 2, 50), dtype=np.uint32)
    expected = jax.vmap(threefry_2x32, 1, 1)(key, counter)
    np.testing.assert_array_equal(threefry(jnp.asarray(key), jnp.asarray(counter)), expected)


@given(st.lists(st.lists(chances, min_size=1, max_size=20).filter(any), min_size=1, max_size=6))
def test_alias_tables_hold_each_probability_to_32_bits(rows):
    row = np.repeat(np.arange(len(rows)), [len(x) for x in rows])
    table = AliasTable.build(row, np.concatenate(rows), len(rows))
    cells = table.cells.view(np.uint32).reshape(-1, 3)
    for index, handle in enumerate(table.handles):
        width = handle & -handle
        threshold, below, above = cells[(handle - width) // 2 :][:width].T
        held = np.bincount(below, threshold / 2**32, len(row))
        held += np.bincount(above, 1 - threshold / 2**32, len(row))
        expected = np.zeros(len(row))
        expected[row == index] = np.divide(rows[index], sum(rows[index]))
        np.testing.assert_allclose(held / width, expected, rtol=0, atol=2**-32)
        np.testing.assert_array_equal(held == 0, expected == 0)


def test_frequencies_of_outcomes_starts_and_states(arrays, problem):
    steps = jax.tree.map(np.asarray, dtd.sample(problem, KEY, total_steps=400_000, max_steps=7))
    counts = np.zeros((6, 2, 6))
    np.add.at(counts, (steps.state, steps.action, steps.next_state), 1)
    chance = arrays["behavior"][:, :, None] * arrays["transitions"]
    expected = counts.sum((1, 2), keepdims=True) * chance
    assert stats.chisquare(counts[:5].ravel(), expected[:5].ravel(), ddof=4).pvalue > 1e-3

    starts = np.bincount(steps.state[1:][(steps.terminated | steps.truncated)[:-1]])
    assert stats.chisquare(starts, starts.sum() * arrays["initial"][:3]).pvalue > 1e-3
    shares = counts.sum((1, 2)) / counts.sum()
    np.testing.assert_allclose(shares, oracle.distribution(arrays, 7), atol=3e-3)


def test_steps_chain_end_and_pad(arrays, problem):
    steps = jax.tree.map(np.asarray, dtd.sample(problem, KEY, episodes=2000, max_steps=4))
    taken = steps.valid.sum()
    assert steps.valid.shape == (8000,)
    assert 4096 < taken < 8000
    assert steps.valid[:taken].all()
    s, r, s2, terminated, truncated, a, ratio, _, *chances = (
        x[:taken] for x in jax.tree.leaves(steps)
    )
    np.testing.assert_allclose(chances, [arrays[x][s, a] for x in ("policy", "behavior")], 1e-6)
    ends = np.flatnonzero(terminated | truncated)
    lengths = np.diff(ends, prepend=-1)
    assert (len(ends), ends[-1], lengths.max()) == (2000, taken - 1, 4)
    np.testing.assert_array_equal(terminated, s2 == 5)
    np.testing.assert_array_equal(truncated[ends], (lengths == 4) & ~terminated[ends])
    np.testing.assert_array_equal(np.delete(s2, ends), s[np.delete(np.arange(taken), ends) + 1])
    np.testing.assert_allclose(r, arrays["rewards"][s, a, s2], rtol=1e-6)
    np.testing.assert_allclose(ratio, (arrays["policy"] / arrays["behavior"])[s, a], rtol=1e-6)


def test_a_trajectory_ignores_precision_length_and_the_kind_of_budget(problem):
    long = dtd.sample(problem, KEY, total_steps=5000, max_steps=4)
    with jax.enable_x64(True):
        short = dtd.sample(problem, jax.random.PRNGKey(0), episodes=20, max_steps=4)
    taken = int(short.valid.sum())
    np.testing.assert_array_equal(short.state[:taken], long.state[:taken])
    np.testing.assert_array_equal(short.action[:taken], long.action[:taken])


def test_the_stream_does_not_repeat_after_2_to_the_32_steps():
    problem, budget = dtd.problems.random_mdp(states=1, actions=50), Budget.of(10**4, None, 10**9)
    first = walk.start(sampler := sampler_of(problem), budget.limits, stream.one_key(KEY))
    blocks = jnp.uint32([0, 2**32 // budget.block_size])
    drawn = [stream.next_block(sampler, budget, first, block)[1].event.number for block in blocks]
    assert np.mean(drawn[0] == drawn[1]) < 0.1


def test_sample_under_jit_and_vmap(problem):
    keys = jax.random.split(KEY, 3)
    together = jax.jit(jax.vmap(lambda p, key: dtd.sample(p, key, 5, 6), (None, 0)))(problem, keys)
    np.testing.assert_array_equal(together.state[2], dtd.sample(problem, keys[2], 5, 6).state)
    assert not np.array_equal(together.state[0], together.state[1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": 0}, r"key is a int .*jax.random.key"),
        ({"key": jax.random.split(KEY)}, "pass one key"),
        ({"episodes": 0}, "episodes is 0"),
        ({"max_steps": 2.5}, "max_steps is 2.5"),
        ({"total_steps": 5}, "pass exactly one"),
        ({"episodes": 10**9}, "sample at most"),
    ],
)
def test_bad_arguments(problem, change, message):
    with pytest.raises(ValueError, match=message):
        dtd.sample(problem, **{"key": KEY, "episodes": 3} | change)
