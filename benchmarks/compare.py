"""Time this library beside its peers, after checking that they learn the same thing."""

import os
import platform
import subprocess
import sys
import tempfile
import time
from statistics import median

import click
import jax
import joblib
import numba
import numpy as np

import product
from agreement import require_same_learning
from peers import numba_loops, plain_jax
from peers.workload import Workload, random_workload

GRID = {
    "gammas": (0.8, 0.9, 0.95),
    "lams": np.linspace(0, 0.875, 8),
    "step_sizes": np.geomspace(0.01, 1, 16),
}
# The work, its learner, its settings, and the least speed that we accept, in units of plain_jax.
SWEEPS = [
    ("dual TD(λ)", "dual_td", {}, 30),
    ("primal TD(λ)", "td", {"step_sizes": (0.01,)}, None),
    ("Ov", "tabular_td", {"lams": (0,)}, 30),
    ("OM", "dual_tabular_td", {"lams": (0,)}, 30),
    ("dual TD(λ), 3 γ × 8 λ × 16 α", "dual_td", GRID, 5),
]
PAPER_MOST_RATIO, PAPER_MOST_BYTES = 12, 10**9


def seconds(run) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def compare_sweep(learner: str, work: Workload, repeats: int) -> tuple[dict[str, float], float]:
    """Each implementation's updates per second, and the seconds of our first call."""
    fastest_loop = "dual_td_simd" if len(work.step_sizes) > 1 else learner
    shorter = work._replace(episodes=max(work.episodes // 10, 1))  # its rate is steady, and low
    contenders = {
        "sweep": (getattr(product, learner)(work), work),
        "plain_jax": (getattr(plain_jax, learner)(shorter), shorter),
        "numba": (getattr(numba_loops, fastest_loop)(work), work),
    }
    jax.clear_caches()
    start = time.perf_counter()
    ours = contenders["sweep"][0]()
    first_call = time.perf_counter() - start
    for name in "plain_jax", "numba":
        require_same_learning(name, ours, contenders[name][0]())

    # In turns, so that a change in the machine's load falls on all alike.
    rounds = [
        [done.updates / seconds(run) for run, done in contenders.values()] for _ in range(repeats)
    ]
    return dict(zip(contenders, np.median(rounds, 0), strict=True)), first_call


def run_paper(episodes: int) -> tuple[float, int]:
    """The seconds and peak bytes of `dualtd paper` in a new process, which compiles everything."""
    # A child's peak starts at its parent's, so a small parent stands between.
    measure = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], check=True, capture_output=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    with tempfile.TemporaryDirectory() as out:
        paper = [
            sys.executable,
            "-m",
            "dualtd_jax",
            "paper",
            f"--out={out}",
            f"--episodes={episodes}",
        ]
        start = time.perf_counter()
        peak = subprocess.check_output(
            [sys.executable, "-c", measure, *paper],
            env=os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"},
        )
        return time.perf_counter() - start, int(peak) * (1 if sys.platform == "darwin" else 1024)


def compare_paper(episodes: int, repeats: int) -> tuple[float, float, int]:
    """The command's seconds, numba's for six learners on the random MDP, and our peak bytes."""
    no_traces = random_workload(lams=(0,), episodes=episodes)
    both = random_workload(lams=(0, 0.5), episodes=episodes)
    loops = [
        numba_loops.tabular_td(no_traces),
        numba_loops.dual_tabular_td(no_traces),
        numba_loops.td(both._replace(step_sizes=np.array([0.01]))),
        numba_loops.dual_td(both),
    ]
    for loop in loops:
        loop()
    rounds = [(*run_paper(episodes), sum(map(seconds, loops))) for _ in range(repeats)]
    ours, peaks, theirs = zip(*rounds, strict=True)
    return median(ours), median(theirs), max(peaks)


def verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else 'MISSED'}"


def row(*cells) -> None:
    click.echo(f"| {' | '.join(cells)} |")


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--episodes", default=1000, type=click.IntRange(1), help="Targets assume 1000.")
@click.option("--repeats", default=3, type=click.IntRange(1), help="The median is reported.")
def main(episodes: int, repeats: int) -> None:
    click.echo(
        f"Python {platform.python_version()}, JAX {jax.__version__} on "
        f"{jax.devices()[0].device_kind}, numba {numba.__version__}, {joblib.cpu_count()} cores\n"
    )
    click.echo(f"Millions of updates per second; 30 seeds × {episodes} episodes × 1000 steps\n")
    columns = (
        "Work",
        "sweep",
        "plain_jax",
        "numba",
        "÷ plain_jax",
        "÷ numba",
        "First call",
        "Target",
    )
    row(*columns)
    row(*["---"] * len(columns))
    for name, learner, settings, least in SWEEPS:
        work = random_workload(**settings, episodes=episodes)
        rates, first_call = compare_sweep(learner, work, repeats)
        over_plain, over_numba = (rates["sweep"] / rates[peer] for peer in ("plain_jax", "numba"))
        row(
            name,
            *(f"{rate / 1e6:,.{int(rate < 1e7)}f}" for rate in rates.values()),
            f"{over_plain:.1f}×",
            f"{over_numba:.2f}×",
            f"{first_call:.1f} s",
            verdict(f"{least}× plain_jax", over_plain >= least) if least else "",
        )

    ours, theirs, peak = compare_paper(episodes, repeats)
    ratio = ours / theirs
    click.echo(
        f"\ndualtd paper: {ours:.1f} s, {ratio:.1f}× numba's {theirs:.2f} s "
        f"({verdict(f'at most {PAPER_MOST_RATIO}×', ratio <= PAPER_MOST_RATIO)}); "
        f"peak {peak / 1e6:.0f} MB ({verdict('under 1 GB', peak < PAPER_MOST_BYTES)})"
    )


if __name__ == "__main__":
    main()
