"""Time reading, storing and reporting at two sizes, each beside the plain way to do the least."""

import os
import tempfile
import time
from pathlib import Path
from statistics import median

import click
import numpy as np
import pandas
import xarray

import dualtd_jax as dtd
import tables

PROBLEM = dtd.problems.random_mdp(states=20)
DUAL = dtd.dual_td(dtd.dual_features(dtd.bases.random(PROBLEM), PROBLEM))


def problem_csv(folder, rows, **form):
    outcomes = dtd.problems.garnet(states=rows // 20).outcomes
    table = pandas.DataFrame(outcomes._asdict())
    table[["state", "next_state"]] = "s" + table[["state", "next_state"]].astype(str)
    table.to_csv(path := folder / "problem.csv", index=False, **form)
    return lambda: dtd.load_problem(path), lambda: pandas.read_csv(path, **form)


def _log(rows):
    rng = np.random.default_rng(0)
    states, times = rng.integers(PROBLEM.states, size=rows + 1), np.arange(rows)
    columns = {"state": states[:-1], "reward": rng.normal(size=rows), "next_state": states[1:]}
    return columns | {"terminated": times % 100 == 99, "episode": times // 100}


def log_csv(folder, rows):
    pandas.DataFrame(_log(rows)).to_csv(path := folder / "log.csv", index=False)
    return lambda: dtd.load_log(path), lambda: pandas.read_csv(path)


def log_sweep(folder, rows):
    log = dtd.Log.from_arrays(**_log(rows))
    grid = {"gamma": 0.9, "lam": np.linspace(0.1, 0.8, 8), "step_size": np.geomspace(0.01, 1, 16)}
    hypers = [dtd.Hyper(0.9, lam, size) for lam in grid["lam"] for size in grid["step_size"]]
    return (
        lambda: dtd.sweep_log(log, DUAL, **grid, held_out=log),
        lambda: [dtd.learn(DUAL, log, hyper) for hyper in hypers],
    )


def _sweep(runs, **options):
    grid = {"lam": np.linspace(0, 1, 10), "step_size": np.geomspace(0.01, 1, runs // 1000)}
    learners = {"dual": DUAL, "primal": dtd.td(dtd.features.random(PROBLEM))}
    budget = {"seeds": 50, "episodes": 1000, "max_steps": 10}
    return dtd.sweep(PROBLEM, learners, gamma=0.9, **grid, **budget, **options)


def stored_sweep(folder, runs):
    def plainly():
        _sweep(runs).to_netcdf(path := folder / "plain.nc")
        with path.open("r+b") as file:
            os.fsync(file.fileno())

    return lambda: _sweep(runs, out=tempfile.mkdtemp(dir=folder)), plainly


def report(folder, runs):
    _sweep(runs, out=folder)
    return lambda: dtd.report(folder), lambda: xarray.load_dataset(folder / "results.nc")


CASES = [
    ("`load_problem`", problem_csv, 10**6, "rows", "`pandas.read_csv`"),
    (
        "The same, with decimal commas",
        lambda *x: problem_csv(*x, sep=";", decimal=","),
        10**6,
        "rows",
        "`pandas.read_csv`",
    ),
    ("`load_log`", log_csv, 10**6, "rows", "`pandas.read_csv`"),
    ("`sweep_log` of 128 settings", log_sweep, 10**6, "steps", "`learn` for each, unjudged"),
    ("`sweep(out=)`", stored_sweep, 10**5, "runs", "`sweep`, `to_netcdf` and a flush"),
    ("`report`", report, 10**5, "runs", "Loading `results.nc`"),
]


def _seconds(function):
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--repeats", default=3, type=click.IntRange(1), help="For a median.")
def main(repeats):
    click.echo(
        tables.heading("Task", "Size", "Seconds", "Times a tenth of it", "Beside", "Times that")
    )
    for name, prepare, size, unit, baseline in CASES:
        found = []
        for each in size // 10, size:
            with tempfile.TemporaryDirectory() as folder:
                both = prepare(Path(folder), each)
                rounds = [list(map(_seconds, both)) for _ in range(1 + repeats)][1:]
            found.append(list(map(median, zip(*rounds, strict=True))))
        (small, _), (ours, theirs) = found
        cells = name, f"{size:,} {unit}", f"{ours:.2g}", f"{ours / small:.1f}", baseline
        click.echo(tables.line(*cells, f"{ours / theirs:.2g}"))


if __name__ == "__main__":
    main()
