"""Held-out returns that are cut off, and the settings that `sweep_log` then prefers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dualtd_jax as dtd
from dualtd_jax.sweeps.targets import Targets

pytestmark = pytest.mark.usefixtures("x64")
GRID = {"lam": [0, 0.8], "step_size": np.geomspace(1e-3, 0.1, 5)}
STEP_RIGHT = np.eye(9, k=1) + np.diag(np.arange(9) == 8)
STEP_LEFT = np.eye(9, k=-1) + np.diag(np.arange(9) == 0)


def corridor(behavior=None):
    """Each step pays −1 until the right end. Episodes last about 30 steps."""
    return dtd.Problem.from_arrays(
        np.stack([STEP_LEFT, STEP_RIGHT], 1),
        -np.ones((9, 2)),
        policy=np.tile([0.4, 0.6], (9, 1)),
        behavior=None if behavior is None else np.tile(behavior, (9, 1)),
        initial=np.arange(9) == 0,
        terminal=np.arange(9) == 8,
    )


def logged(problem, limit, seed=0, count=20_000):
    steps = dtd.sample(problem, jax.random.key(seed), max_steps=limit, total_steps=count)
    return dtd.Log.from_steps(steps, problem)


def observed(log):
    """The same log with noisy readings of the states, a useless coordinate and a constant one."""
    rng, steps = np.random.default_rng(0), log.steps
    noise = rng.uniform(-0.5, 0.5, (len(log) + 1, 3)) * [1, 1000, 0]
    state, next_state = (np.outer(x, [1, 0, 0]) for x in (steps.state, steps.next_state))
    columns = state + noise[:-1], steps.reward, next_state + noise[1:]
    return dtd.Log.from_arrays(*columns, steps.terminated, steps.truncated, ratio=steps.ratio)


def targets(log, gamma):
    found = Targets.of(log.steps, np.array([gamma]))
    return found.means[:, 0], found.weights[:, 0]


def episodes(lengths, limit, timed):
    """Each step pays 1. The state is the step's number in its episode if `timed`, or else 0."""
    ages = np.concatenate([np.arange(min(length, limit)) for length in lengths])
    terminated = ages + 1 == np.repeat(lengths, np.minimum(lengths, limit))
    return dtd.Log.from_arrays(ages * timed, 1, (ages + 1) * timed, terminated, ages + 1 == limit)


@pytest.mark.slow
@pytest.mark.parametrize("gamma", [0.95, 1])
@pytest.mark.parametrize("limit", [14, 30])
@pytest.mark.parametrize("behavior", [None, [0.45, 0.55]])
@pytest.mark.parametrize("as_observations", [False, True])
def test_completed_returns_average_to_the_values(as_observations, behavior, limit, gamma):
    problem = corridor(behavior)
    log = logged(problem, limit, count=100_000)
    assert log.steps.truncated.sum() > log.ended.sum() / 4
    means, _ = targets(observed(log) if as_observations else log, gamma)
    if as_observations:
        means = np.bincount(log.steps.state, means) / np.bincount(log.steps.state)
    np.testing.assert_allclose(means, dtd.exact.values(problem, gamma)[:8], rtol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("problem", "gamma", "limit", "as_observations"),
    [
        (corridor(), 1, 14, False),
        (corridor(), 1, 14, True),
        (corridor([0.45, 0.55]), 0.99, 14, False),
        (dtd.problems.garnet(states=30, termination=0.03), 1, 10, False),
    ],
)
def test_the_preferred_setting_is_nearly_the_best(problem, gamma, limit, as_observations):
    log, other = logged(problem, limit), logged(problem, limit, seed=1)
    learner, points = dtd.tabular_td(problem), np.arange(problem.states)
    values = dtd.exact.values(problem, gamma)
    shares = np.bincount(log.steps.state, minlength=problem.states) / len(log)
    if as_observations:
        log, other, points = observed(log), observed(other), np.outer(points, [1.0, 0, 0])
        learner = dtd.td(lambda x: 1.0 * (jnp.round(x[0]) == jnp.arange(9)))

    def true_error(learner, state, hyper):
        learned = jax.vmap(lambda x: learner.value(state, x, hyper))(points)
        return jnp.sqrt(shares @ (learned - values) ** 2)

    def final_errors(**judge):
        results = dtd.sweep_log(log, learner, gamma=gamma, **GRID, records=1, **judge)
        return results["error"].mean("seed").values.ravel()

    truth = final_errors(score=true_error)
    for judge in {"folds": 5}, {"held_out": other}:
        assert truth[final_errors(**judge).argmin()] < 1.5 * truth.min()


@pytest.mark.parametrize("limit", [1, 3, 40])
def test_one_state_is_its_own_continuation(limit):
    # The returns of a stretch of n steps sum to n(n + 1)/2, plus nv if it is cut off.
    lengths = np.random.default_rng(0).geometric(0.05, 300)
    seen = np.minimum(lengths, limit)
    value = (seen * (seen + 1) / 2).sum() / seen[lengths <= limit].sum()
    np.testing.assert_allclose(targets(episodes(lengths, limit, timed=False), 1)[0], value)


@pytest.mark.parametrize("limit", [2, 5])
def test_a_log_without_next_states_terminates_no_more_often(limit):
    lengths = np.random.default_rng(0).geometric(0.1, 20_000)
    seen = np.minimum(lengths, limit)
    terminated, truncated = np.zeros((2, seen.sum()), bool)
    terminated[seen.cumsum() - 1], truncated[seen.cumsum() - 1] = lengths <= limit, lengths > limit
    log = dtd.Log.from_arrays(np.zeros(seen.sum(), int), 1, None, terminated, truncated)
    assert len(log.omitted["time limit"]) == (lengths == limit).sum()
    assert dtd.exact.values(dtd.estimate_model(log), 1)[0] == pytest.approx(10, rel=0.05)


def test_terminations_that_only_the_limit_shows_are_kept():
    states, last = np.tile([0, 1], 100), np.arange(200) % 2 == 1
    slipped = last & (np.arange(200) < 6)
    log = dtd.Log.from_arrays(states, last & ~slipped, None, last & ~slipped, slipped)
    assert log.steps.terminated.sum() == 97


def test_returns_that_terminate_stay_as_sampled():
    # The last episode is cut off in state 1, whose two returns are 2 and 6.
    log = dtd.Log.from_arrays([0, 1, 1, 2], [1, 2, 6, 10], [1, 3, 3, 1], [0, 1, 1, 0])
    np.testing.assert_allclose(targets(log, 0.5)[0], [1 + 2 / 2, 4, 10 + 4 / 2])


def test_a_cut_is_continued_by_the_target_policy():
    log = dtd.Log.from_arrays([1, 1, 0], [2, 6, 0], [2, 2, 1], [1, 1, 0], ratio=[1.5, 0.5, 2])
    np.testing.assert_allclose(targets(log, 1)[0], [2 * 3, 3])


def test_an_episode_does_not_repeat_its_own_last_steps_for_ever():
    # After 99 episodes of one step, another goes from 1 to 2 and back to 1, and is cut off.
    states, next_states = [0] * 99 + [1, 2], [0] * 99 + [2, 1]
    log = dtd.Log.from_arrays(states, 1, next_states, np.arange(101) < 99)
    for gamma in 0.9999, 1:
        assert (targets(log, gamma)[0] < 10).all()


def test_a_continuing_task_needs_no_termination():
    log = dtd.Log.from_arrays(np.arange(2001) % 2, 3.0 * (np.arange(2001) % 2))
    means, weights = targets(log, 0.5)
    np.testing.assert_allclose(means, [2, 4], rtol=1e-5)
    assert weights.tolist() == [0.5, 0.5]


def test_steps_near_a_state_that_is_never_left_are_left_out_whatever_their_outcome():
    log = episodes(np.random.default_rng(0).geometric(0.02, 4000), 60, timed=True)
    means, weights = targets(log, 0.9)
    kept, counts = weights > 0, np.bincount(log.steps.state)
    assert kept[:20].all()
    assert not kept[45:].any()
    np.testing.assert_allclose(weights[kept], counts[kept] / counts[kept].sum())
    np.testing.assert_allclose(means[kept], 1 / (1 - 0.9 * 0.98), rtol=0.03)
    with pytest.raises(ValueError, match="mark its last step as terminated"):
        targets(log, 1)


def test_states_that_never_recur_are_judged_by_the_returns_that_are_complete():
    rows = np.arange(40)
    unfinished = dtd.Log.from_arrays(rows, 1, rows + 1, terminated=rows == 19)
    means, weights = targets(unfinished, 1)
    assert (means[:20].tolist(), weights[20:].sum()) == (list(range(20, 0, -1)), 0)
    with_gaps = dtd.Log.from_arrays(rows, 1, np.where(rows % 10 == 9, 40, rows + 1))
    assert ((targets(with_gaps, 0.5)[1] > 0) == (rows % 10 < 4)).all()  # 0.5⁷ is below 1%


def test_ratios_that_overflow_are_refused():
    log = dtd.Log.from_arrays(np.arange(2000) % 2, 0, ratio=2)
    with pytest.raises(ValueError, match="returns overflow"):
        targets(log, 0.9)
