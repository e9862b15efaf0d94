"""Each rule beside its source's equations, and beside its exact limit."""

from functools import partial

import jax
import numpy as np
import optax
import pytest

import dualtd_jax as dtd
import oracle
import oracle_rules as loops

pytestmark = pytest.mark.usefixtures("x64")
GAMMA = 0.8
RULES = {
    "replacing": (dtd.ReplacingTD(), loops.replacing, {}),
    "true online": (dtd.TrueOnlineTD(), loops.true_online, {}),
    "emphatic": (dtd.EmphaticTD(), loops.emphatic, {}),
    "gtd2": (dtd.GTD2(), partial(loops.gradient, gtd2=True), {"eta": 2.0}),
    "tdc": (dtd.TDC(), loops.gradient, {"eta": 0.5}),
    "tdrc": (dtd.TDRC(), loops.gradient, {"eta": 2.0, "beta": 0.7}),
    "lstd": (dtd.LSTD(), loops.lstd, {"ridge": 0.3}),
}


@pytest.fixture(scope="module")
def sparse_features(features):
    """With zeros, so that replacing traces last, and largest entries of 1, as LSTD's loop takes."""
    kept = features * (np.abs(features) > 0.45)
    return kept / np.abs(kept).max(0)


@pytest.mark.parametrize("form", ["table", "dual table", "linear", "dual"])
@pytest.mark.parametrize("name", RULES)
def test_a_rule_follows_its_equations(problem, sparse_features, name, form):
    (rule, loop, settings), features, unit = RULES[name], sparse_features, np.eye(6)
    schedule = None if name == "lstd" else optax.linear_schedule(1, 0.5, 100)
    options, project, signal = {"rule": rule, "schedule": schedule}, lambda w: w, lambda s, r, *_: r
    if form == "table":
        learner, features = dtd.tabular_td(problem, **options), unit
    elif form == "dual table":
        learner, features = dtd.dual_tabular_td(problem, **options), unit
        signal = lambda s, r, s2, ends: (1 - GAMMA) * unit[s] + GAMMA * ends * unit[s2]  # noqa: E731
    elif form == "linear":
        learner = dtd.td(features, **options)
    else:
        learner = dtd.dual_td(features, "end" if name == "lstd" else "step", **options)
        project, signal = (
            project if name == "lstd" else oracle.simplex,
            lambda s, r, *_: (1 - GAMMA) * r,
        )

    steps, start = dtd.sample(problem, jax.random.key(0), 30, 5), np.asarray(learner.init().weights)
    for lam in (0.7, 0) if "table" in form else (0.7,):
        found = dtd.learn(learner, steps, dtd.Hyper(GAMMA, lam, 0.1, **settings)).weights
        alpha = lambda t: 0.1 * (1 - min(t, 100) / 200)  # noqa: E731
        given = loops.samples(steps, features, signal), start, GAMMA, lam, alpha
        # The schedule itself is computed in float32.
        np.testing.assert_allclose(found, loops.last(loop(*given, **settings), project), atol=1e-6)


def test_true_online_td_is_the_online_lambda_return(problem, features):
    on_policy = problem.with_policy(behavior=problem.policy)
    steps, w = dtd.sample(on_policy, jax.random.key(1), 6, 12), np.zeros(3)
    samples = list(loops.samples(steps, features, lambda s, r, *_: r))
    ends = [t + 1 for t, sample in enumerate(samples) if sample[-1]]
    for first, stop in zip([0, *ends], ends, strict=False):
        w = loops.online_lambda_return(samples[first:stop], w, GAMMA, 0.9, 0.2)

    hyper = dtd.Hyper(GAMMA, 0.9, 0.2)
    found = dtd.learn(dtd.td(features, rule=dtd.TrueOnlineTD()), steps, hyper).weights
    np.testing.assert_allclose(found, w, atol=1e-12)
    assert np.abs(dtd.learn(dtd.td(features), steps, hyper).weights - w).max() > 0.05


def inverse_time(count):
    return 1 / (1 + count / 3000)


@pytest.mark.slow
@pytest.mark.parametrize("name", RULES)
def test_a_rule_reaches_its_limit(problem, name):
    rule, _, settings = RULES[name]
    options = {"rule": rule, "schedule": None if name == "lstd" else inverse_time}
    features = np.array([[-1, 0, -1], [0, 1, 0], [0, 1, 1], [-1, -1, 0], [1, 0, -1], [0, 0, 0]])
    learners = {"linear": dtd.td(features, **options), "dual": dtd.dual_td(features, **options)}
    hyper = dtd.Hyper(GAMMA, 0.7, **settings)
    budget = {"total_steps": 4_000_000, "max_steps": 4, "record_every": 4_000_000, "seeds": 8}
    grid = {"gamma": GAMMA, "lam": 0.7, "step_size": 0.02, **settings}
    weights = dtd.sweep(problem, learners, **grid, **budget, keep_weights=True)["weights"]
    for key, plain in ("linear", dtd.td(features)), ("dual", dtd.dual_td(features)):
        found = weights.sel(learner=key).mean("seed").squeeze()
        limit = dtd.exact.fixed_point(problem, learners[key], hyper, 4)
        np.testing.assert_allclose(found, limit, atol=0.004)
        # Where the limit is not TD's, it is far enough away for the line above to tell.
        differs = name in ("replacing", "emphatic") or (key == "dual" and name != "true online")
        gap = np.abs(dtd.exact.fixed_point(problem, plain, hyper, 4) - limit).max()
        assert gap > 0.008 if differs else gap < 1e-9


@pytest.mark.slow
@pytest.mark.parametrize("rule", [dtd.ReplacingTD(), dtd.EmphaticTD()], ids=repr)
def test_the_limit_of_unbounded_episodes_is_that_of_long_ones(problem, sparse_features, rule):
    learner, hyper = dtd.td(sparse_features, rule=rule), dtd.Hyper(GAMMA, 0.7)
    found = [dtd.exact.fixed_point(problem, learner, hyper, steps) for steps in (None, 400, 4)]
    np.testing.assert_allclose(found[0], found[1], atol=1e-10)
    assert np.abs(found[0] - found[2]).max() > 1e-3


@pytest.mark.slow
def test_on_bairds_star_td_diverges_and_the_off_policy_rules_do_not():
    star = dtd.problems.baird_star()
    start, features = [1, 1, 1, 1, 1, 1, 10, 1], dtd.features.baird(star)
    rules = dtd.TD(), dtd.GTD2(), dtd.TDC(), dtd.TDRC(), dtd.LSTD(), dtd.EmphaticTD()
    learners = {repr(rule): dtd.td(features, rule=rule, weights=start) for rule in rules}
    limits = [dtd.exact.fixed_point(star, x, dtd.Hyper(0.99)) for x in learners.values()]
    assert np.isinf(limits[0]).all()
    np.testing.assert_allclose(features @ np.transpose(limits[1:]), 0, atol=1e-7)

    del learners["EmphaticTD()"]  # its mean converges, but its variance is infinite
    runs = {"gamma": 0.99, "step_size": 0.005, "seeds": 2, "episodes": 30}
    results = dtd.sweep(star, learners, **runs, error="bellman")
    final = results["error"].isel(episode=-1).max(["gamma", "lam", "step_size", "seed"]).values
    assert np.isinf(final[0])
    assert (final[1:] < 0.02 * results["initial_error"].max().item()).all()


@pytest.mark.slow
def test_the_simplex_bounds_the_dual_form_on_the_star_with_rewards():
    star = dtd.problems.baird_star(reward=2)
    bases = np.zeros((8, 7, 7))  # each row has a share on the state that pays, and the rest on 0
    bases[:, :, 6] = dtd.features.baird(star).T / 2
    bases[:, :, 0] = 1 - bases[:, :, 6]
    features = dtd.dual_features(dtd.bases.from_matrices(bases), star)
    np.testing.assert_allclose(features, dtd.features.baird(star))

    learners = {str(project): dtd.dual_td(features, project) for project in (None, "step")}
    results = dtd.sweep(star, learners, gamma=0.99, step_size=[0.01, 0.1], seeds=2, episodes=50)
    assert results["diverged"].sel(learner="None").all()
    assert results["error"].sel(learner="step").max() < 2 / (1 - 0.99)


@pytest.mark.parametrize("double", [False, True])
def test_lstd_does_not_depend_on_the_features_units(problem, features, double):
    with jax.enable_x64(double):
        steps, hyper = dtd.sample(problem, jax.random.key(0), 100, 5), dtd.Hyper(GAMMA, 0.5)
        plain, *scaled = (
            scale
            * np.asarray(dtd.learn(dtd.td(scale * features, rule=dtd.LSTD()), steps, hyper).weights)
            for scale in (1, 1e-6, np.array([1, 1e6, 1e-3]))
        )
    np.testing.assert_allclose(scaled, [plain, plain], rtol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dtd.td([[1]], rule=dtd.LSTD(), schedule=inverse_time), "has no step size"),
        (lambda: dtd.td([[1]], rule=dtd.TrueOnlineTD(), optimizer=optax.sgd(1)), "its own steps"),
        (lambda: dtd.td([[1]], optimizer=optax.adam), r"such as optax.adam\(0.01\)"),
        (lambda: dtd.td([[1]], rule=dtd.TDC), r"such as dtd.TDC\(\)"),
        (lambda: step(dtd.TDC(), eta=0), "eta is 0; pass more than 0"),
        (lambda: step(dtd.TDRC(), beta=-1), "beta is -1"),
        (lambda: step(dtd.LSTD(), ridge=[1, 2]), r"ridge has shape \(2,\)"),
        (lambda: step(dtd.TDC(), beta=2), "no setting 'beta'; did you mean 'eta'"),
        (lambda: step(dtd.TDC(), dtd.td([[1]]).init()), "from another kind of learner"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def step(rule, state=None, **settings):
    learner = dtd.td([[1]], rule=rule)
    return learner.update(
        state or learner.init(), dtd.Transition(0, 1, 0), dtd.Hyper(0.5, **settings)
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tiles", "more than states", "function"])
def test_lstd_bears_dependent_features_in_float32(kind):
    grid, hyper = dtd.problems.gridworld(), dtd.Hyper(0.99 if kind == "more than states" else 0.9)
    table = dtd.features.tile_coding(grid) if kind == "tiles" else dtd.features.random(grid, 30)
    steps = jax.tree.map(np.asarray, dtd.sample(grid, jax.random.key(0), 200))
    exact = dtd.learn(dtd.tabular_td(grid, rule=dtd.LSTD()), steps, hyper).weights
    features = (lambda s: jax.numpy.asarray(np.float32(table))[s]) if kind == "function" else table
    with jax.enable_x64(False):
        weights = dtd.learn(dtd.td(features, rule=dtd.LSTD()), steps, hyper).weights
    sampling_error = np.abs(exact - dtd.exact.values(grid, hyper.gamma)).max()
    assert np.abs(table @ np.asarray(weights) - exact).max() < sampling_error / 4


def test_the_emphatic_tables_default_step_allows_for_the_emphasis():
    grid = dtd.problems.gridworld()
    learners = {repr(x): dtd.tabular_td(grid, rule=x) for x in (dtd.TD(), dtd.EmphaticTD())}
    results = dtd.sweep(grid, learners, gamma=0.99, total_steps=10**6, seeds=8)
    plain, emphatic = results["error"].isel(step=-1).mean("seed").squeeze().values
    assert emphatic < 2 * plain


def test_lstd_bears_nearly_dependent_bases_in_float32():
    car, hyper = dtd.problems.mountain_car(), dtd.Hyper(0.99)
    features = dtd.dual_features(dtd.bases.discounts(car, [0.5, 0.8, 0.95, 0.98, 0.995]), car)
    learner, errors = dtd.td(features, rule=dtd.LSTD()), []
    for double in True, False:
        with jax.enable_x64(double):
            errors.append(
                float(dtd.simulate(car, learner, hyper, jax.random.key(0), 1000).error[-1])
            )
    assert errors[1] == pytest.approx(errors[0], rel=0.05)
