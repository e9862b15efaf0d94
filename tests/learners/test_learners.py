import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray

import cases
import dualtd_jax as dtd
import oracle
from dualtd_jax.rules.step_sizes import Visits

KEY = jax.random.key(3)
STEP_SIZES = {
    "constant": (0.1, None, lambda t: 0.1),
    "scheduled": (0.2, optax.exponential_decay(1.0, 10, 0.5), lambda t: 0.2 * 0.5 ** (t / 10)),
    "default": (None, None, None),
}


@pytest.fixture
def steps(problem, x64):
    steps = jax.tree.map(np.asarray, dtd.sample(problem, KEY, episodes=15, max_steps=5))
    assert all(flags.any() for flags in (steps.terminated, steps.truncated, ~steps.valid))
    return steps


def one(steps, time):
    return jax.tree.map(lambda field: field[time], steps)


@pytest.mark.parametrize("size", STEP_SIZES)
@pytest.mark.parametrize("lam", [0, 0.7])
@pytest.mark.parametrize("kind", cases.KINDS)
def test_every_step_follows_the_equations(arrays, problem, features, steps, kind, lam, size):
    step_size, schedule, alpha = STEP_SIZES[size]
    learner, loop = cases.pair(kind, arrays, problem, features, schedule=schedule)
    hyper, state = dtd.Hyper(0.9, lam, step_size), learner.init()
    # optax computes its decay from an int32 count in float32.
    close = {"rtol": 0, "atol": 1e-6 if schedule else 1e-12}
    for time, (weights, values) in enumerate(loop(steps, gamma=0.9, lam=lam, alpha=alpha)):
        state = learner.update(state, one(steps, time), hyper)
        np.testing.assert_allclose(state.weights, weights, **close)
        np.testing.assert_allclose(learner.values(learner.finalize(state), hyper), values, **close)
    assert learner.value(state, 2, hyper) == pytest.approx(learner.values(state, hyper)[2])


@pytest.mark.slow
@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("kind", cases.KINDS)
def test_learn_in_parts_with_gaps(arrays, problem, features, steps, kind, double):
    learner, loop = cases.pair(kind, arrays, problem, features)
    *_, (expected, _) = loop(steps, gamma=0.9, lam=0.7, alpha=None)
    junk = dtd.Transition(-7, np.nan, 99, True, True, 0, None, np.inf, False)
    log = jax.tree.map(lambda field, gap: np.insert(field, [0, 3, 3, 20, 20], gap), steps, junk)
    with jax.enable_x64(double), jax.numpy_dtype_promotion("strict"):
        state = None
        for part in slice(40), slice(40, 40), slice(40, 80):
            state = dtd.learn(learner, one(log, part), dtd.Hyper(0.9, 0.7), state)
    assert state.weights.dtype == (np.float64 if double else np.float32)
    np.testing.assert_allclose(state.weights, expected, rtol=0, atol=1e-12 if double else 1e-5)


@pytest.mark.parametrize("kind", cases.KINDS)
def test_an_invalid_step_changes_nothing(arrays, problem, features, kind):
    learner, hyper = cases.pair(kind, arrays, problem, features)[0], dtd.Hyper(0.9, 0.7)
    state = learner.update(learner.init(), dtd.Transition(0, 30.0, 1), hyper)
    junk = dtd.Transition(99, np.nan, -1, True, True, ratio=np.nan, valid=False)
    for update in learner.update, jax.jit(learner.update):
        jax.tree.map(np.testing.assert_array_equal, update(state, junk, hyper), state)


def test_dual_td_without_projection_is_primal_td_scaled(features, steps):
    hyper, dual, primal = dtd.Hyper(0.9, 0.7, 0.1), dtd.dual_td(features, None), dtd.td(features)
    start = primal.init(weights=dual.init().weights / 0.1)
    scaled = 0.1 * dtd.learn(primal, steps, hyper, start).weights
    np.testing.assert_allclose(dtd.learn(dual, steps, hyper).weights, scaled, rtol=0, atol=1e-13)


@pytest.mark.parametrize("lam", [0, 0.7])
def test_the_dual_table_is_the_table_fed_expected_rewards(problem, steps, lam):
    hyper, dual = dtd.Hyper(0.9, lam, 0.1), dtd.dual_tabular_td(problem)
    table = dtd.tabular_td(problem, weights=dual.values(dual.init(), hyper))
    expected = dtd.learn(table, steps._replace(reward=problem.expected_reward[steps.state]), hyper)
    state = dtd.learn(dual, steps, hyper)
    np.testing.assert_allclose(dual.values(state, hyper), expected.weights, rtol=0, atol=1e-13)
    np.testing.assert_allclose(state.weights.sum(1), 1, rtol=1e-13)


def test_a_dual_table_without_a_problem_learns_the_reward(problem, steps):
    hyper, learner = dtd.Hyper(0.9, 0.7, 0.1), dtd.dual_tabular_td(6)
    state = dtd.learn(learner, steps, hyper)
    told = dtd.learn(dtd.dual_tabular_td(problem), steps, hyper)
    np.testing.assert_allclose(state.weights, told.weights, atol=1e-13)
    weight, paid = (np.bincount(steps.state, steps.ratio * x, 6) for x in (1, steps.reward))
    expected = state.weights @ (paid / np.where(weight, weight, 1)) / 0.1
    np.testing.assert_allclose(learner.values(state, hyper), expected, atol=1e-12)


def test_function_features_take_any_observation(features, steps):
    hyper = dtd.Hyper(0.9, 0.7, 0.1)
    features = np.where(np.arange(6)[:, None] == 5, 0, features)
    learner = dtd.dual_td(lambda observation: observation["x"] / observation["alive"])
    observe = lambda state: {"x": features[state], "alive": np.float64(state != 5)}  # noqa: E731
    log = steps._replace(state=observe(steps.state), next_state=observe(steps.next_state))
    state = dtd.learn(learner, log, hyper)  # the terminal state's features are 0/0
    *_, (weights, values) = oracle.linear(steps, features, 0.9, 0.7, lambda t: 0.1, True, "step")
    np.testing.assert_allclose(state.weights, weights, atol=1e-12)
    assert learner.value(state, observe(1), hyper) == pytest.approx(values[1])
    with pytest.raises(ValueError, match=r"init\(observation="):
        learner.init()


def test_learn_and_a_users_own_scan_agree_under_vmap_and_grad(features, steps):
    learner = dtd.dual_td(features, "episode")

    def by_scan(lam):
        update = lambda state, step: (learner.update(state, step, dtd.Hyper(0.9, lam, 0.1)), None)  # noqa: E731
        return jax.lax.scan(update, learner.init(), steps)[0].weights[0]

    def by_learn(lam):
        return dtd.learn(learner, steps, dtd.Hyper(0.9, lam, 0.1)).weights[0]

    lams = np.array([0, 0.6])
    for transform in jax.vmap, lambda f: jax.vmap(jax.grad(f)):
        np.testing.assert_allclose(transform(by_learn)(lams), transform(by_scan)(lams), atol=1e-12)


@pytest.mark.optimized
@pytest.mark.parametrize(
    "learner", [dtd.tabular_td(1, weights=[900]), dtd.td([[1]], weights=[900])], ids=repr
)
def test_float32_does_not_stall(learner):
    """Plain float32 would never leave 900, where a step changes the value by 1e-5."""
    steps = dtd.Transition(0, np.ones(10**6), 0)
    state = dtd.learn(learner, steps, dtd.Hyper(0.999, 0, 1e-4))
    assert state.weights[0] == pytest.approx(1000 - 100 * (1 - 1e-7) ** 10**6, abs=0.01)


@pytest.mark.optimized
def test_float32_does_not_stall_on_the_simplex():
    learner, hyper = dtd.dual_td([[1, 0.2, -0.5]]), dtd.Hyper(0.9, 0, 1e-7)
    steps = dtd.Transition(0, np.full(10**6, 0.4), 0)
    with jax.enable_x64(True):
        moved = np.asarray(dtd.learn(learner, steps, hyper).weights) - 1 / 3
    np.testing.assert_allclose(dtd.learn(learner, steps, hyper).weights - 1 / 3, moved, atol=1e-6)
    assert moved[0] > 1e-3


def test_counters_stop_before_they_wrap():
    learner, hyper = dtd.tabular_td(1, schedule=lambda t: 1 / (1.0 + t)), dtd.Hyper(0.5)
    most = jnp.int32(2**31 - 1)
    state = learner.init()._replace(steps=most, statistics=Visits(most[None], most, most, most))
    state = learner.update(state, dtd.Transition(0, 1.0, 0), hyper)
    assert (state.steps, state.statistics.counts[0]) == (most, most)
    assert state.weights[0] > 0


@pytest.mark.parametrize("state", [-1, 6])
def test_a_traced_state_out_of_range_is_not_clamped(features, state):
    hyper, log = dtd.Hyper(0.9, 0, 0.1), dtd.Transition(np.array([0, state]), np.ones(2), 1)
    for learner in dtd.tabular_td(6), dtd.dual_td(features):
        assert np.isnan(jax.jit(dtd.learn)(learner, log, hyper).weights).any()
        assert np.isnan(jax.jit(learner.value)(learner.init(), state, hyper))


HYPER, TABLE = dtd.Hyper(0.9), dtd.tabular_td(3)
LOG = dtd.Transition([0, 1, 2], [1, 1, 1], [1, 2, 0])
MISTAKES = [
    (lambda: dtd.Hyper(1.5), "gamma is 1.5; pass a number from 0 to 1"),
    (lambda: dtd.Hyper(0.9, [0, -0.1]), r"lam\[1\] is -0.1"),
    (lambda: dtd.Hyper(0.9, 0, -1), "step_size is -1"),
    (lambda: dtd.Hyper(0.9, 0, np.nan), "step_size is nan"),
    (lambda: dtd.Hyper(0.9, 0, optax.constant_schedule(1)), "as schedule="),
    (lambda: dtd.td([1, 2]), r"features has shape \(2,\)"),
    (lambda: dtd.td([[1], [np.nan]]), r"features\[1, 0\] is nan"),
    (lambda: dtd.td([[1]], schedule=0.1), "schedule is 0.1"),
    (lambda: dtd.td([[1]], rule=dtd.TD), "pass an instance"),
    (lambda: dtd.dual_td([[1]], "always"), "project is 'always'"),
    (lambda: dtd.dual_td([[1]], 0), "project is 0"),
    (lambda: dtd.dual_tabular_td(10**6), "1,000,000 states"),
    (lambda: TABLE.init(weights=[1, 2]), r"weights has shape \(2,\); pass \(3,\)"),
    (lambda: TABLE.update(TABLE.init(), dtd.Transition(3, 1, 0), HYPER), "state is 3; .* 0 to 2"),
    (lambda: TABLE.update(TABLE.init(), LOG, HYPER), "use learn for many"),
    (lambda: TABLE.value(TABLE.init(), -1, HYPER), "observation is -1"),
    (lambda: dtd.learn(dtd.dual_tabular_td(3), LOG, dtd.Hyper(1)), "gamma is 1; the dual form"),
    (lambda: dtd.learn(dtd.dual_td(np.eye(3)), LOG, dtd.Hyper(1)), "gamma is 1; the dual form"),
    (lambda: dtd.learn(TABLE, LOG._replace(state=[0, 3, 1]), HYPER), r"state\[1\] is 3"),
    (lambda: dtd.learn(TABLE, LOG._replace(state=[0, 0.5, 1]), HYPER), r"state\[1\] is 0.5"),
    (
        lambda: dtd.learn(TABLE, LOG._replace(state=[0, 2**32, 1]), HYPER),
        r"state\[1\] is 4294967296",
    ),
    (
        lambda: dtd.learn(TABLE, LOG._replace(next_state=[0, 1, -1]), HYPER),
        r"next_state\[2\] is -1",
    ),
    (lambda: dtd.learn(TABLE, LOG._replace(reward=[0, np.nan, 1]), HYPER), r"reward\[1\] is nan"),
    (lambda: dtd.learn(TABLE, LOG._replace(reward=[0, 1]), HYPER), r"reward has shape \(2,\)"),
    (lambda: dtd.learn(TABLE, LOG._replace(ratio=[1, -1, 1]), HYPER), r"ratio\[1\] is -1"),
    (lambda: dtd.learn(TABLE, LOG._replace(terminated=[0, 2, 0]), HYPER), r"terminated\[1\] is 2"),
    (lambda: dtd.learn(TABLE, LOG, dtd.Hyper([0.5, 0.9])), r"gamma has shape \(2,\)"),
    (lambda: dtd.learn(TABLE, LOG, HYPER, dtd.tabular_td(2).init()), r"state.weights has shape"),
    (lambda: dtd.learn(dtd.dual_td(np.eye(3)), LOG, HYPER, TABLE.init()), "another kind"),
    (lambda: dtd.Hyper(0.9, alpha=0.1), "alpha is not a setting; pass it as step_size"),
    (lambda: dtd.Hyper(0.9, lambda_=0.1), "lambda_ is not a setting; pass it as lam"),
    (lambda: dtd.Hyper(0.9, 1 + 2**-52), r"lam is 1.0000000000000002"),
    (lambda: dtd.learn(TABLE, LOG, dtd.Hyper(1 - 1e-9)), "float32 rounds that to 1"),
    (
        lambda: dtd.learn(dtd.td(jnp.sin), dtd.Transition([[0, np.nan]], [1], [[1, 1]]), HYPER),
        r"state\[0, 1\] is nan",
    ),
    (lambda: dtd.learn(dtd.tabular_td, LOG, HYPER), "no method init"),
]


@pytest.mark.parametrize(("mistake", "message"), MISTAKES)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


def test_learn_from_a_log_of_many_blocks(problem, features, x64):
    count = 10_007
    steps = dtd.sample(problem, jax.random.key(3), max_steps=50, total_steps=count)
    state = dtd.learn(dtd.td(features), steps, dtd.Hyper(0.9, 0.5, 0.01))
    *_, (weights, _) = oracle.linear(steps, features, 0.9, 0.5, lambda t: 0.01)
    assert state.steps == count
    np.testing.assert_allclose(state.weights, weights, rtol=1e-10)


@pytest.mark.parametrize("model", [False, True])
def test_the_dual_table_reads_a_log_that_resets_itself(model):
    """A terminating step names the next episode's first state, which does not absorb."""
    loop = dtd.Problem.from_arrays([[[0, 1]], [[1, 0]]], rewards=[1, 2])
    learner = dtd.dual_tabular_td(loop if model else 2)
    log = dtd.Transition([0, 1] * 200, [1, 2] * 200, [1, 0] * 200, terminated=[0, 1] * 200)
    hyper = dtd.Hyper(0.9, 0, 0.1)
    np.testing.assert_allclose(
        learner.values(dtd.learn(learner, log, hyper), hyper), [2.8, 2], 1e-5
    )


@pytest.mark.parametrize("kind", cases.KINDS)
def test_a_schedule_of_lambdas_may_pass_through_zero(arrays, problem, features, steps, kind):
    learner = cases.pair(kind, arrays, problem, features)[0]
    expected = by_update = by_learn = learner.init()
    traced = jax.jit(learner.update)
    for part, lam in enumerate([0.9, 0, 0.9, 0, 0, 0.5] * 2):
        hyper, log = dtd.Hyper(0.9, lam, 0.1), one(steps, slice(3 * part, 3 * part + 3))
        by_learn = dtd.learn(learner, log, hyper, by_learn)
        for time in range(3):
            expected = traced(expected, one(log, time), hyper)
            by_update = learner.update(by_update, one(log, time), hyper)
    np.testing.assert_allclose(by_update.weights, expected.weights, atol=1e-12)
    np.testing.assert_allclose(by_learn.weights, expected.weights, atol=1e-12)


def test_logs_as_people_write_them():
    log = dtd.Transition(state=(0, 1), reward=(1, 2), next_state=(1, 2))
    hyper, start = dtd.Hyper(0.9, 0.5, 0.5), TABLE.init()._replace(weights=np.zeros(3, int))
    arrays = dtd.Transition(*map(np.array, log[:3])).broadcast()
    for state in (
        dtd.learn(TABLE, log, hyper, start),
        jax.jit(dtd.learn)(TABLE, dtd.Transition(*map(list, log[:3])), hyper),
        jax.lax.scan(lambda s, x: (TABLE.update(s, x, hyper), None), TABLE.init(), arrays)[0],
    ):
        np.testing.assert_allclose(state.weights, [0.95, 1, 0], rtol=1e-6)


def test_grad_of_a_vmap_of_learn(features, steps):
    def loss(size):
        return dtd.learn(dtd.td(features), steps, dtd.Hyper(0.9, 0.5, size)).weights.sum()

    sizes = jnp.array([0.01, 0.1])
    differences = (jax.vmap(loss)(sizes + 1e-7) - jax.vmap(loss)(sizes - 1e-7)) / 2e-7
    np.testing.assert_allclose(
        jax.grad(lambda x: jax.vmap(loss)(x).sum())(sizes), differences, 1e-6
    )


@pytest.mark.parametrize("traced", ["valid", "state"])
def test_narrow_states_reach_a_large_table(traced):
    log = dtd.Transition(np.uint8([1, 200]), 1, np.uint8([1, 200]), valid=np.ones(2, bool))

    @jax.jit
    def weights(field):
        steps = log._replace(**{traced: field})
        return dtd.learn(dtd.tabular_td(256), steps, dtd.Hyper(0.9, 0, 0.5)).weights

    np.testing.assert_array_equal(weights(getattr(log, traced))[log.state], 0.5)


def test_numbers_too_large_for_their_type_do_not_wrap():
    def weights(log, valid=True):
        return dtd.learn(dtd.tabular_td(9), log._replace(valid=valid), dtd.Hyper(0.9)).weights

    log = dtd.Transition(np.array([2**32 + 5]), 1, 0)
    assert np.isnan(jax.jit(lambda valid: weights(log, valid))(np.ones(1, bool))).any()
    with pytest.raises(ValueError, match=r"reward\[0\] is 1e\+300; .* float32"):
        weights(dtd.Transition([0], [1e300], 0))


def test_a_log_of_columns_in_both_precisions():
    column = xarray.DataArray(np.ones((2, 1)))
    log = dtd.Transition(column, [1, 1], column, action=column.to_pandas()[0])
    run = jax.jit(lambda size: dtd.learn(dtd.td(lambda x: x), log, dtd.Hyper(0, 0, size)).weights)
    for double in False, True:
        with jax.enable_x64(double):
            assert run(0.5) == 0.75
