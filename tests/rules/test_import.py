"""Rules from a user's file, in experiments."""

from pathlib import Path

import jax
import numpy as np
import pytest
import xarray

import dualtd_jax as dtd
import oracle
from dualtd_jax import cli
from dualtd_jax.experiments import rules

RULE = Path(__file__).parents[2] / "examples" / "clipped_td.py"
EXPERIMENT = str(RULE.with_suffix(".toml"))


@pytest.mark.slow
def test_the_example_sweeps_in_a_kernel_and_reports_without_its_file(tmp_path):
    assert len(RULE.read_text("utf-8").splitlines()) < 30
    assert cli.main(["sweep", EXPERIMENT, "--out", str(tmp_path), "--import", str(RULE)]) == 0
    results = xarray.load_dataset(tmp_path / "results.nc").squeeze()
    clipped = results.sel(learner="Clipped", clip=[0.01, 0.1])
    assert clipped["kernel"].all()
    assert not clipped["diverged"].any()
    assert results["diverged"].sel(learner="TD", step_size=0.9).any()

    walk = dtd.problems.random_walk()
    v, trace = np.zeros((2, walk.states))
    for s, r, s2, terminated, truncated, _ in oracle.rows(dtd.sample(walk, jax.random.key(0), 100)):
        trace = 0.95 * trace + np.eye(len(v))[s]
        v = v + np.clip(0.1 * (r + v[s2] * (not terminated) - v[s]), -0.01, 0.01) * trace
        trace *= not (terminated or truncated)
    squares = (v - dtd.exact.values(walk, 1)) ** 2
    expected = np.sqrt(dtd.exact.state_distribution(walk, 1000) @ squares)
    found = clipped["error"].sel(step_size=0.1, clip=0.01, seed=0)[-1]
    np.testing.assert_allclose(found, expected, rtol=1e-3)

    assert cli.main(["report", str(tmp_path)]) == 0
    assert "needs --import" in (tmp_path / "report" / "index.html").read_text("utf-8")


def test_the_example_inherits_the_default_step_of_td(problem, features):
    with rules.importing([RULE]):
        learner = dtd.td(features, rule=rules.named("clipped"))
    steps = dtd.sample(problem, jax.random.key(0), 30, 5)
    found = dtd.learn(learner, steps, dtd.Hyper(0.8, clip=1e6)).weights
    expected = dtd.learn(dtd.td(features), steps, dtd.Hyper(0.8)).weights
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (None, "there is no rule 'clipped'"),
        ("class Mine(dtd.TD): pass", "no rule with a name of its own"),
        ("class Mine(dtd.TD): name = 'td'", "Mine and TD are both named 'td'"),
        ("dtd.missing", "raised AttributeError at line 2"),
    ],
)
def test_mistakes_are_named(tmp_path, capsys, code, message):
    (file := tmp_path / "mine.py").write_text(f"import dualtd_jax as dtd\n{code}", "utf-8")
    imports = ["--import", str(file)] if code else []
    assert cli.main(["sweep", EXPERIMENT, "--out", str(tmp_path), "--dry-run", *imports]) == 2
    assert message in capsys.readouterr().err
