"""The examples run, and show what they say that they show."""

import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
import xarray

import dualtd_jax as dtd
from dualtd_jax import cli

EXAMPLES = Path(__file__).parents[2] / "examples"
REPRODUCTIONS = {
    "baird", "baird_rewards", "cliff_walking", "collision", "mountain_car_control", "random_walk",
    "tiles_lambdas", "tiles_step_sizes", "tiles_traces",
}  # fmt: skip


def script(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


@pytest.fixture
def experiment(tmp_path):
    def run(name, *replacement):
        text = (EXAMPLES / f"{name}.toml").read_text("utf-8")
        (path := tmp_path / "experiment.toml").write_text(
            text.replace(*replacement or ("", "")), "utf-8"
        )
        assert cli.main(["sweep", str(path), "--out", str(tmp_path)]) == 0
        return xarray.load_dataset(tmp_path / "results.nc").squeeze("gamma")

    return run


def test_the_critic_in_gymnax_bootstraps_at_time_limits():
    pytest.importorskip("gymnax", reason="it needs an older JAX, so .ci/run gives it its own")
    example = script("critic_in_gymnax")
    env, params = example["env"], example["env"].default_params

    def discounted_return(key):
        _, world = env.reset(key, params)

        def step(carry, key):
            world, weight, total = carry
            action = env.action_space(params).sample(key)
            _, world, reward, terminated, *_ = env.step(key, world, action, params)
            return (world, 0.95 * weight * ~terminated, total + weight * reward), None

        world = world.replace(x=0.0, x_dot=0.0, theta=0.0, theta_dot=0.0)
        return jax.lax.scan(step, (world, 1.0, 0.0), jax.random.split(key, 150))[0][2]

    expected = jax.vmap(discounted_return)(jax.random.split(jax.random.key(1), 4000)).mean()
    assert expected > (1 - 0.95**15) / (1 - 0.95) + 2  # the most, were a time limit the end
    assert float(example["upright"]) == pytest.approx(float(expected), abs=0.5)


def test_the_plain_jax_example_equals_the_library():
    example = script("dual_td_in_plain_jax")
    chain, rewards, gamma = example["chain"], example["rewards"], example["GAMMA"]
    problem = dtd.Problem.from_arrays(chain[:, None], rewards)
    learner = dtd.dual_td(dtd.dual_features(dtd.bases.from_matrices(example["bases"]), problem))

    def learn(lam, states, next_states):
        hyper = dtd.Hyper(gamma, lam, example["STEP_SIZE"])
        state = dtd.learn(learner, dtd.Transition(states, rewards[states], next_states), hyper)
        return state.weights, learner.values(state, hyper)

    weights, values = jax.vmap(jax.vmap(learn, (None, 0, 0)))(
        example["lams"], *example["transitions"]
    )
    np.testing.assert_allclose(example["weights"], weights, atol=1e-5)
    np.testing.assert_allclose(example["values"], values, atol=1e-4)
    far = np.random.default_rng(0).normal(size=(20, 5))  # where the projection has to clip
    np.testing.assert_allclose(
        jax.vmap(example["project"])(far), dtd.project_simplex(far), atol=1e-6
    )


@pytest.mark.slow
def test_the_gradient_finds_what_a_sweep_finds():
    example = script("tune_by_gradient")
    grid = {"lam": np.linspace(0, 1, 11), "step_size": np.linspace(0.05, 1, 20)}
    budget = {"total_steps": 1000, "record_every": 100, "seeds": 64}
    errors = dtd.sweep(example["problem"], example["learner"], gamma=1, **grid, **budget)["error"]
    errors = errors.mean(["seed", "step"])
    found = errors.sel({name: float(example[name]) for name in grid}, method="nearest")
    assert found < 1.03 * errors.min() < 0.75 * errors.max()


def test_a_revalued_log_agrees_with_its_own_model():
    example = script("revalue_a_log")
    model = dtd.estimate_model(example["log"])
    expected = dtd.exact.discounted_sum(model, 0.9, model.padded(example["failing"]))
    np.testing.assert_allclose(example["revalued"], expected[:4], atol=1e-3)
    assert expected.max() > 1


def test_a_users_rule_is_short_and_is_swept():
    assert len((EXAMPLES / "own_rule.py").read_text("utf-8").splitlines()) < 30
    diverged = script("own_rule")["results"]["diverged"].mean("seed")
    assert diverged.squeeze().values.tolist() == [1, 0, 0]


def test_the_random_walks_curves(experiment):
    scores = experiment("random_walk")["error"].mean(["episode", "seed"])
    np.testing.assert_allclose(scores.sel(step_size=0), np.sqrt(0.3), rtol=1e-6)
    best = scores.min("step_size")
    assert (best.idxmin("lam") == 0.8).all()
    np.testing.assert_allclose(best.min("lam"), 0.26, atol=0.015)  # as read off the figures
    assert (best.sel(learner="true online") <= best.sel(learner="accumulating") + 1e-6).all()


def test_bairds_star_with_and_without_rewards(experiment, tmp_path):
    results = experiment("baird")
    final = results["error"].isel(step=-1) / results["initial_error"]
    assert final.sel(learner="TD").min() > 1e4
    assert final.drop_sel(learner="TD").max() < 0.05
    (tmp_path / "results.nc").unlink()
    diverged = experiment("baird_rewards")["diverged"].mean(["lam", "step_size", "seed"])
    assert diverged.values.tolist() == [1, 1, 0]


@pytest.mark.slow
def test_on_collision_only_emphatic_td_does_well_at_lambda_0(experiment):
    scores = experiment("collision")["error"].mean(["step", "seed"]).min(["step_size", "eta"])
    assert scores.sel(lam=0.9).max() < 0.11
    assert scores.sel(lam=0, learner="emphatic") < 0.15
    assert scores.sel(lam=0).drop_sel(learner="emphatic").min() > 0.25


@pytest.mark.slow
def test_every_table_finds_the_path_along_the_cliff(experiment, tmp_path):
    results = experiment("cliff_walking")
    optimal = np.isclose(results["greedy_value"], -(1 - 0.95**13) / (1 - 0.95)).all(-1).squeeze()
    assert optimal.tolist() == [[True, True], [True, True], [True, False], [True, False]]
    page = dtd.report(tmp_path).read_text("utf-8")
    assert "Greedy value" in page
    assert "exact optimal values, and what each best setting learned" in page


@pytest.mark.slow
def test_every_table_comes_close_to_optimal_on_mountain_car(experiment):
    results = experiment("mountain_car_control", "seeds = 4", "seeds = 2")
    uniform = dtd.exact.start_value(dtd.problems.mountain_car(), 0.99, np.full((222, 3), 1 / 3))
    regret = results["optimal_value"] - results["greedy_value"]
    assert (regret < 0.01 * (results["optimal_value"] - float(uniform))).all()


@pytest.mark.slow
def test_a_control_experiment_with_a_policy_and_metrics_ends_in_a_report(tmp_path):
    (experiment := tmp_path / "cliff.toml").write_text(
        'seeds = 2\nepisodes = 30\nmetrics = ["max"]\n[problem]\nname = "cliff_walking"\n'
        "[grid]\ngamma = 0.9\ntemperature = [0.1, 1]\n"
        '[learners.q]\nkind = "q_learning"\npolicy = "softmax"\n'
    )
    assert cli.main(["sweep", str(experiment), "--out", str(tmp_path)]) == 0
    assert cli.main(["report", str(tmp_path)]) == 0
    results = xarray.load_dataset(tmp_path / "results.nc").squeeze()
    assert (results["episode_length"].sum("episode") == results["updates"]).all()
    assert (results["max"] > results["error"]).all()
    drawn = {path.name.split("-")[0] for path in tmp_path.glob("report/*.png")}
    assert {"episodes", "metrics"} <= drawn


def mean_steps(results, episodes=slice(None)):
    return results["episode_length"].isel(episode=episodes).mean(["seed", "episode"]).squeeze()


# The expected steps are from an independent loop, whose figures agree with the book's plots.
@pytest.mark.slow
def test_larger_steps_end_lower_on_the_car(experiment):
    results = experiment("tiles_step_sizes", "seeds = 100", "seeds = 30")
    np.testing.assert_allclose(
        np.diag(mean_steps(results, slice(450, None))), [137, 125, 119], 0.04
    )


@pytest.mark.slow
def test_traces_shorten_the_first_episodes_on_the_car(experiment):
    steps = mean_steps(experiment("tiles_lambdas", "seeds = 100", "seeds = 20"))
    np.testing.assert_allclose(steps.sel(lam=0)[1::2], [283, 235, 230], 0.04)
    assert (steps.sel(lam=[0, 0.68, 0.84, 0.92]).diff("lam") < 0).all()


@pytest.mark.slow
def test_only_accumulating_traces_diverge_on_the_car(experiment):
    results = experiment("tiles_traces", "seeds = 100", "seeds = 20")
    steps, diverged = mean_steps(results), results["diverged"].any("seed").squeeze()
    assert steps.sel(learner="replacing", step_size=0.175) == pytest.approx(265, rel=0.04)
    assert (steps.sel(learner="true_online")[:2] < steps.sel(learner="replacing")[:2]).all()
    assert diverged.any("step_size").values.tolist() == [False, False, True]
