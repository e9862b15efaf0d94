"""Use inside other JAX programs: functions, streams, optimisers, `vmap` and `grad`."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dualtd_jax as dtd
import oracle
import oracle_rules as loops

HYPER = dtd.Hyper(0.8, 0.6, 0.1)


@pytest.fixture
def streams(problem):
    """Steps of three streams, (time, stream). Their episodes run out at different times."""
    keys = jax.random.split(jax.random.key(0), 3)
    sample = jax.vmap(lambda key: dtd.sample(problem, key, 12, 5).broadcast(), out_axes=1)
    return jax.tree.map(np.asarray, sample(keys))


@pytest.mark.slow
@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("form", ["table", "dual", "tdc", "adam"])
def test_streams_share_weights_and_keep_their_own_traces(features, streams, form, double):
    f, scale = np.eye(6) if form == "table" else features, 0.2 if form == "dual" else 1
    learner = {
        "table": dtd.tabular_td(6),
        "dual": dtd.dual_td(lambda s: jnp.asarray(features.tolist())[s]),
        "tdc": dtd.td(f, rule=dtd.TDC()),
        "adam": dtd.td(f, optimizer=optax.adam(1.0)),
    }[form]
    lam = 0 if form == "table" else 0.6
    (h, first, second), z = np.zeros((3, f.shape[1])), np.zeros((3, f.shape[1]))
    w = h + (form == "dual") / 3
    for t in range(1, 61):
        step = jax.tree.map(lambda field, t=t: field[t - 1], streams)
        if not (live := step.valid).any():
            break
        x, x2 = f[step.state], f[step.next_state] * ~step.terminated[:, None]
        z, ended = step.ratio[:, None] * (0.8 * lam * z + x), step.terminated | step.truncated
        changes = z * (scale * step.reward + (0.8 * x2 - x) @ w)[:, None]
        if form == "tdc":
            correction = x2 * (0.8 * (1 - lam * ~ended) * (z @ h))[:, None]
            h, changes = (
                h + 0.1 * (changes - x * (x @ h)[:, None])[live].mean(0),
                changes - correction,
            )
        change, z = changes[live].mean(0), z * ~ended[:, None]
        if form == "adam":
            first, second = 0.9 * first + 0.1 * change, 0.999 * second + 0.001 * change**2
            change = first / (1 - 0.9**t) / (np.sqrt(second / (1 - 0.999**t)) + 1e-8)
        w = oracle.simplex(w + 0.1 * change) if form == "dual" else w + 0.1 * change

    assert len({*streams.valid.sum(0)}) > 1
    with jax.enable_x64(double):
        start, hyper = learner.init(observation=0, streams=3), HYPER.replace(lam=lam)
        found = jax.jit(lambda steps: dtd.learn(learner, steps, hyper, start))(
            jax.tree.map(np.array, streams)
        )
    np.testing.assert_allclose(found.weights, w, atol=1e-7 if double else 2e-5)


@pytest.mark.usefixtures("x64")
def test_lstd_on_streams_solves_for_all_their_steps(features, streams, tmp_path):
    learner = dtd.td(features, rule=dtd.LSTD())
    state = dtd.learn(learner, streams, HYPER, learner.init(streams=3))
    one_by_one = jax.tree.map(lambda x: x.T.ravel(), streams)
    np.testing.assert_allclose(state.weights, dtd.learn(learner, one_by_one, HYPER).weights)

    dtd.save_state(tmp_path / "state.npz", state)
    loaded = dtd.load_state(tmp_path / "state.npz", learner)
    assert jax.tree.all(jax.tree.map(np.array_equal, loaded, state))
    with pytest.raises(ValueError, match=r"has shape \(2,\); pass \(3,\)"):
        learner.update(state, dtd.Transition([0, 1], [0, 0], [1, 2]), HYPER)


@pytest.mark.usefixtures("x64")
def test_an_optimizer_takes_the_place_of_the_plain_step(problem, features):
    steps = dtd.sample(problem, jax.random.key(0), 20, 5)
    samples = loops.samples(steps, features, lambda s, r, *_: r)
    w, z, momentum = np.zeros((3, 3))
    for x, x2, r, rho, ended in samples:
        z = rho * (0.8 * 0.6 * z + x)
        momentum = 0.5 * momentum + (r + 0.8 * x2 @ w - x @ w) * z
        w, z = w + 0.1 * momentum, z * (not ended)
    for rate, hyper in (0.1, HYPER.replace(step_size=None)), (1.0, HYPER):
        learner = dtd.td(features, optimizer=optax.sgd(rate, momentum=0.5))
        np.testing.assert_allclose(dtd.learn(learner, steps, hyper).weights, w)


class Network(NamedTuple):
    matrix: jax.Array
    activation: object

    def __call__(self, observation):
        return self.activation(self.matrix @ observation)


def layer(matrix, observation, size):
    return jnp.tanh(matrix @ observation)[:size]


@pytest.mark.parametrize(
    "function",
    [
        lambda matrix: Network(matrix, jnp.tanh),
        lambda matrix: partial(layer, matrix, size=3),
        lambda matrix: jax.tree_util.Partial(Network.__call__, Network(matrix, jnp.tanh)),
        lambda matrix: dtd.features.fourier(matrix[0], matrix[0] + 1, 1),
    ],
    ids=["pytree", "partial", "Partial", "fourier"],
)
def test_new_parameters_of_function_features_compile_nothing(function, compilations):
    step = dtd.Transition(np.array([0.2, 0.5]), 1.0, np.array([0.1, 0.3]))
    for features in [function(jnp.full((3, 2), x)) for x in (0.5, -1.0)]:
        learner = dtd.td(features)
        compilations.clear()
        state = learner.update(learner.init(observation=step.state), step, HYPER)
        compiled = list(compilations)
        np.testing.assert_allclose(state.weights, 0.1 * features(step.state), atol=1e-7)
    assert not compiled


@pytest.mark.slow
def test_kernel_bases_learn_a_continuous_problem():
    """x′ = 0.8x + noise and r = x², so that v is a known quadratic."""
    noise = np.random.default_rng(0).normal(0, 0.6, 40_001)
    for t in range(1, len(noise)):
        noise[t] += 0.8 * noise[t - 1]
    steps, points = dtd.Transition(noise[:-1], noise[:-1] ** 2, noise[1:]), noise[::200]
    truth = (points**2 - 1) / (1 - 0.8 * 0.64) + 1 / (1 - 0.8)

    bases = dtd.bases.kernel(steps, gammas=[0.5, 0.95], widths=[0.1, 1], anchors=1000)
    rows = bases.rows(0.3)
    np.testing.assert_allclose(rows.sum(1), 1, atol=1e-4)
    assert rows.min() > -1e-6
    np.testing.assert_allclose(dtd.dual_features(bases)(0.3), rows @ bases.steps.reward, rtol=1e-4)

    learner, hyper = dtd.dual_td(dtd.dual_features(bases)), dtd.Hyper(0.8, 0.5)
    errors = [
        np.linalg.norm(jax.vmap(partial(learner.value, state, hyper=hyper))(points) - truth)
        for state in (learner.init(observation=0.0), dtd.learn(learner, steps, hyper))
    ]
    best_constant = np.linalg.norm(truth - truth.mean())
    assert errors[1] < min(best_constant / 3, errors[0] * 2 / 3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [dtd.tabular_td, dtd.dual_q_learning])
def test_vmap_over_problems_of_different_sizes(kind):
    problems = [dtd.problems.gridworld(["S..", "..G"], slip=slip) for slip in (0, 0.3)]
    problems[0] = problems[0].with_policy(behavior=[[0.1, 0.4, 0.4, 0.1]] * 6)

    def run(problem):
        return dtd.simulate(problem, kind(problem), HYPER, jax.random.key(0), 10, 20).error

    with jax.enable_x64(True):
        found = jax.vmap(run)(dtd.Problem.stack(problems))
        np.testing.assert_allclose(found, list(map(run, problems)), rtol=1e-9)


@pytest.mark.slow
def test_vmap_over_features(problem, features):
    def run(features):
        return dtd.simulate(problem, dtd.dual_td(features), HYPER, jax.random.key(0), 10, 5).error

    both = np.stack([features, features[::-1]])
    np.testing.assert_allclose(jax.vmap(run)(both), list(map(run, both)), rtol=1e-5)


def final_error(problem, steps, lam, step_size, features):
    hyper, key = dtd.Hyper(0.8, lam, step_size), jax.random.key(0)
    return dtd.simulate(problem, dtd.td(features), hyper, key, total_steps=steps).error[-1]


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
def test_a_gradient_through_a_million_steps_is_right_and_small(problem, features):
    error, at = partial(final_error, problem, 10**6), (0.5, 1e-4, features)
    gradient = jax.jit(jax.grad(error, (0, 1, 2))).lower(*at).compile()
    assert gradient.memory_analysis().temp_size_in_bytes < 4 * 10**6  # half a number a step

    directions = [(1e-5, 0, 0), (0, 1e-9, 0), (0, 0, 1e-5 * features[::-1])]
    for slope, direction, place in zip(gradient(*at), directions, range(3), strict=True):
        ends = [
            error(*(x + sign * d for x, d in zip(at, direction, strict=True))) for sign in (1, -1)
        ]
        assert np.sum(slope * direction[place]) == pytest.approx(
            float(ends[0] - ends[1]) / 2, rel=1e-4
        )


def test_a_gradient_through_a_long_log_keeps_few_states():
    def error(lam, steps):
        return dtd.learn(dtd.tabular_td(1000), steps, dtd.Hyper(0.8, lam, 0.1)).weights.sum()

    column = np.zeros(10**6 + 7, np.int32)
    compiled = jax.jit(jax.grad(error)).lower(0.5, dtd.Transition(column, 1.0, column)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10**8  # every trace would take 4 GB


def test_unused_observations_may_be_missing_even_under_grad():
    points = np.random.default_rng(0).random((5, 4, 2))
    ends, valid = np.eye(4, k=1, dtype=bool), ~np.eye(4, k=-2, dtype=bool)

    def total(scale, missing):
        learner = dtd.td(lambda x: jnp.sin(scale * x))
        seen = (
            np.where(valid[..., None], points[:-1], missing),
            np.where(ends[..., None], missing, points[1:]),
        )
        steps = dtd.Transition(seen[0], 1.0, seen[1], ends, valid=valid)
        return dtd.learn(
            learner, steps, HYPER, learner.init(observation=points[0, 0], streams=4)
        ).weights.sum()

    slope = jax.value_and_grad(total)
    np.testing.assert_allclose(slope(2.0, np.nan), slope(2.0, 0.5), equal_nan=False)


def test_anchors_do_not_follow_the_episodes_period():
    time = np.arange(5120) % 10
    bases = dtd.bases.kernel(
        dtd.Transition(time, 1.0 * (time == 9), time + 1, time == 9), [0.9], [0.05]
    )
    found = jax.vmap(dtd.dual_features(bases))(jnp.arange(10))[:, 0] / (1 - 0.9)
    np.testing.assert_allclose(found, 0.9 ** np.arange(9, -1, -1), rtol=1e-4)


@pytest.mark.slow
def test_kernel_bases_ignore_padding_and_units():
    points = np.random.default_rng(0).random((41, 2))
    steps, valid = dtd.Transition(points[:-1], points[:-1, 0], points[1:]), np.arange(40) % 3 > 0

    def features(unit, steps):
        steps = steps._replace(state=unit * steps.state, next_state=unit * steps.next_state)
        return dtd.bases.kernel(steps, [0.8], [0.3]).apply()(unit * points[0])[0]

    padded, slope = jax.value_and_grad(features)(3.0, steps._replace(valid=valid))
    unpadded = features(1.0, dtd.Transition(*(field[valid] for field in steps[:3])))
    np.testing.assert_allclose([padded, slope], [unpadded, 0], atol=1e-5)
