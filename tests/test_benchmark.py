"""The benchmark's claim that both sides learn the same thing, and that its checks can fail."""

import json
from types import SimpleNamespace

import matplotlib.image
import numpy as np
import pytest
from click.testing import CliRunner

import dualtd_jax as dtd
import product
import race
import report
import suites
from agreement import require_same_learning, require_same_weights
from peers import plain_jax
from peers.workload import Workload

SMALL = Workload("dual_td", step_sizes=(0.02,), garnet=10, seeds=60, episodes=7, steps=100)


@pytest.mark.slow
@pytest.mark.parametrize(
    "work",
    [
        SMALL._replace(project=7, termination=0.02),
        SMALL._replace(learner="td", step_sizes=(0.003,), garnet=None, k=50),
        SMALL._replace(learner="tabular_td", lams=(0,), dtype="float64"),
        SMALL._replace(learner="dual_tabular_td", termination=0.02),
    ],
    ids=lambda work: work.learner,
)
def test_a_peer_agrees_and_another_step_size_does_not(work):
    ours, theirs = product.run((work,)), plain_jax.prepare(work)()
    require_same_learning("peer", *ours.learned, theirs.learned)
    assert theirs.learned.dtype.name == f"float{ours.precision}" == (work.dtype or "float32")
    assert theirs.updates == pytest.approx(ours.updates, rel=0.15 if work.termination else 0)

    hasty = product.run((work._replace(step_sizes=(4 * work.step_sizes[0],)),))
    with pytest.raises(RuntimeError, match="peer learns something else"):
        require_same_learning("peer", *hasty.learned, theirs.learned)


def test_a_log_gives_the_same_weights_and_another_lambda_does_not():
    work = SMALL._replace(call="learn", seeds=1, project="step")
    theirs = plain_jax.prepare(work)().learned
    require_same_weights("peer", *product.run((work,)).learned, theirs)
    with pytest.raises(RuntimeError, match="peer learns something else"):
        require_same_weights("peer", *product.run((work._replace(lams=(0.6,)),)).learned, theirs)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("termination", "steps"), [(0, 2), (0, 1000), (0.1, 20)])
def test_the_peers_find_the_library_s_exact_solution(termination, steps):
    work = SMALL._replace(termination=termination, steps=steps)
    np.testing.assert_allclose(work.values[0], dtd.exact.values(work.problem, 0.9), atol=1e-8)
    expected = dtd.exact.state_distribution(work.problem, steps)
    np.testing.assert_allclose(work.distribution, expected, atol=1e-8)


@pytest.mark.slow
def test_a_race_refuses_a_peer_that_learns_something_else_even_in_one_run():
    def prepare(work):
        return plain_jax.prepare(work._replace(step_sizes=(0.2,)))

    peers = {"hasty": SimpleNamespace(applies=plain_jax.applies, prepare=prepare)}
    with pytest.raises(RuntimeError, match="hasty in 'one' learns something else"):
        race.measure(suites.case("one", SMALL, learner="tabular_td", seeds=1), peers, 1)


def test_a_race_becomes_a_table_and_a_plot(tmp_path):
    targets = suites.Target(1e-9, suites.FASTEST), suites.Target(1e9, "plain_jax")
    row = race.measure(suites.case("small", SMALL, targets=targets), {"plain_jax": plain_jax}, 1)
    assert row["updates"] == 60 * 7 * 100

    files = []
    for version, rows in {"0.1": [row], "0.2": [row, row | {"case": "new"}]}.items():
        files.append(tmp_path / f"{version}.json")
        run = {"jax": version, "device": "cpu", "cases": rows, "commands": []}
        files[-1].write_text(json.dumps(run))
    picture = tmp_path / "speed.png"
    done = CliRunner().invoke(report.main, [*map(str, files), f"--plot={picture}"])
    heading, _, small, new = done.output.splitlines()
    assert "| JAX 0.1 | JAX 0.2 |" in heading
    assert (small.count("met; MISSED"), new.count("met; MISSED")) == (2, 1)
    assert matplotlib.image.imread(picture).std() > 0.05
