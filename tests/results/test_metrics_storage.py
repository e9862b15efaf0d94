"""Named metrics are stored beside the error, however a folder is filled."""

import numpy as np
import pytest

from dualtd_jax.results.assembly import Assembly
from dualtd_jax.results.frame import Frame, Piece, Runs, require_free_metric_names

METRICS = {"max": (), "probes": (2,)}
TIMES = np.arange(1, 4)


def frame_of(seeds=2, lams=(0, 0.5), metrics=METRICS):
    """Learner b leaves out the first λ."""
    axes = {"gamma": [0.9], "lam": lams, "step_size": [0.1]}
    settings = {"learner": np.array(["a", "b"])} | {x: np.array(axes[x], float) for x in axes}
    wanted = np.arange(2 * len(lams)) != len(lams)
    given = np.arange(seeds), "episode", TIMES, np.dtype(np.float32), wanted
    return Frame(settings, *given, metrics=metrics)


def curves(is_b, lam, seed, episode):
    """What each run records: a formula of its coordinates, with NaN and inf in finished runs."""
    error = 1000 * is_b + 100 * lam + 10 * seed + episode
    gaps = np.where(episode == 1, np.nan, np.where(episode == 3, np.inf, -error))
    return {"error": error, "max": gaps, "probes": np.stack([2 * error, 3 * error], -1)}


def piece_of(frame, places, seed):
    labels = frame.labels(places, np.array([seed]))
    is_b, lam = (x[:, None, None] for x in (labels["learner"] == "b", labels["lam"]))
    found = curves(is_b, lam, seed, TIMES)
    metrics = {name: found[name] for name in frame.metrics}
    return Piece(labels, Runs(found["error"], 1.0, 3, 32, True, metrics=metrics))


def assert_complete(results, frame):
    axes = [0, 1], frame.settings["lam"], frame.seeds, TIMES
    for name, expected in curves(*np.ix_(*axes)).items():
        expected[1, 0] = np.nan
        last = ["probes_index"] * (name == "probes")
        assert list(results[name].dims) == [*results["error"].dims, *last]
        assert results[name].dtype == np.float32
        np.testing.assert_array_equal(results[name].squeeze(["gamma", "step_size"]), expected)


def test_metrics_are_assembled_in_memory():
    assembly = Assembly(frame := frame_of())
    for seed in frame.seeds:
        assembly.add(piece_of(frame, np.flatnonzero(frame.wanted), seed))
    assert_complete(assembly.dataset(), frame)
    assert frame.run_bytes == frame_of(metrics={}).run_bytes + 3 * len(TIMES) * 4


@pytest.mark.parametrize(
    "names",
    [["error"], ["lam"], ["eta"], ["episode_return"], ["a", "a_index"], ["a/b"], [""], [3]],
)
def test_names_that_results_cannot_hold_are_refused(names):
    require_free_metric_names(["max", "mean", "value at start"], ["eta"])
    with pytest.raises(ValueError, match=r"metric .*; .*name"):
        require_free_metric_names(names, ["eta"])
