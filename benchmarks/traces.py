"""Time sparse features and large traces through `sweep`, each beside its own baseline."""

import time

import numpy as np

import dualtd_jax as dtd
import tables
from agreement import require_same_learning
from peers import numba_tiles

SEEDS, TURNS = 30, 3


def on_the_car(lam, step_size, tiles=8, size=2**18, **budget):
    car = dtd.envs.mountain_car()
    learner = dtd.sarsa(car, dtd.features.tile_coding(car, 8, tiles, size=size))
    options = {"gamma": 1, "lam": lam, "step_size": step_size, "epsilon": 0, "max_steps": 10_000}
    return lambda: dtd.sweep(car, learner, **options, seeds=SEEDS, **budget)


def on_a_table(kind, states, lam, steps):
    problem = dtd.problems.garnet(states=states)
    options = {"gamma": 0.9, "lam": lam, "step_size": 0.1, "record_every": steps // 2}
    return lambda: dtd.sweep(problem, kind(problem), **options, seeds=SEEDS, total_steps=steps)


def rates(*runs):
    """Each run's steps per second, from the median of some turns after a first one."""

    def rate(run):
        start, found = time.perf_counter(), run()
        steps = found.sum() if isinstance(found, np.ndarray) else found["updates"].sum()
        return int(steps) / (time.perf_counter() - start)

    return np.median([list(map(rate, runs)) for _ in range(1 + TURNS)][1:], 0).tolist()


def row(name, beside, ours, theirs):
    found = rates(ours, theirs)
    numbers = tables.figure(found[0] / 1e6), beside, f"{tables.figure(found[0] / found[1])}×"
    print(tables.line(name, *numbers), flush=True)


def main():
    print(tables.heading("Case", "Million updates/s", "Beside", "Speed over that"))
    for lam, step_size in (0, 0.5 / 8), (0.9, 0.2 / 8):
        ours = on_the_car(lam, step_size, episodes=2000)
        theirs = numba_tiles.sarsa([lam], [step_size], SEEDS, 2000)
        lengths = ours()["episode_length"].values.reshape(SEEDS, 1, 1, 1, -1)
        require_same_learning("numba_tiles", lengths, theirs()[:, None])
        row(f"Tile-coded Sarsa({lam}) on the car", "`numba_tiles`", ours, theirs)
    many, few = (
        on_the_car(0.9, 0.2 / 8, tiles, size=333_336, total_steps=10**6) for tiles in (256, 8)
    )
    row("The same with 10⁶ weights", "1,944 weights", many, few)
    cases = [("v", dtd.tabular_td, states, 2 * 10**6) for states in (100, 1000, 10**5)]
    cases += [("M", dtd.dual_tabular_td, states, 2 * 10**5) for states in (100, 300)]
    for name, kind, states, steps in cases:
        both = (on_a_table(kind, states, lam, steps) for lam in (0.9, 0))
        row(f"{name} at λ = 0.9, {states:,} states", "λ = 0", *both)


if __name__ == "__main__":
    main()
