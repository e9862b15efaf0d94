"""One case: check that every side learns the same thing, then time them in turns."""

import math
import time
from functools import partial

import numpy as np

import processes
import product
from agreement import require_same_learning, require_same_weights
from peers import plain_control, plain_jax
from peers.workload import Workload
from suites import FASTEST, OWN_CORES, PER_EPISODE, Case, Target

LEAST_SEEDS = 30  # for a test of agreement
TRIAL_SHARE = 30  # a peer's trial has one in this many episodes
PLAIN_STEPS = 400_000  # over all seeds, in a trial that only shows whether plain_jax is the fastest
FINAL_MARGIN = 2  # a peer that is within this factor of the best trial is timed in full
PLAIN = plain_jax, plain_control
DTYPES = {"32": "float32", "64": "float64"}

Works = tuple[Workload, ...]


def measure(case: Case, peers: dict, repeats: int) -> dict:
    """The case's row of results. `peers` maps names to modules."""
    peers = {name: peer for name, peer in peers.items() if all(map(peer.applies, case.works))}
    named = [target.beside for target in case.targets]
    with processes.fresh() as call:
        ours = partial(call, product.run)
        first, peak = ours(case.works), call(product.peak_bytes)

        def checked(name: str, works: Works):
            """The peer's runner and its rate, once it has agreed with the library."""
            run = runner(peers[name], works)
            timing, label = run(), f"{name} in {case.name!r}"
            if works[0].call == "learn":
                same = first if works == case.works else ours(works)
                require_same_weights(label, *same.learned, *timing.learned)
            elif works[0].seeds >= LEAST_SEEDS:
                for mine, theirs in zip(first.learned, timing.learned, strict=True):
                    require_same_learning(label, mine, theirs[: product.CHECKED_SEEDS])
            else:
                wider = _trial(_changed(case.works, seeds=LEAST_SEEDS), brief=True)
                theirs = runner(peers[name], wider)().learned
                require_same_learning(label, *ours(wider).learned, *theirs)
            return run, _rate(timing)

        runs, rates = {"ours": partial(ours, case.works)}, {}
        for name, peer in peers.items():
            brief = peer in PLAIN and name not in named and (len(peers) > 1 or OWN_CORES in named)
            runs[name], rates[name] = checked(name, _trial(case.works, brief))
        best_trial = max(rates.values())
        for name, peer in peers.items():
            if name not in named and rates[name] < best_trial / FINAL_MARGIN:
                del runs[name]
            elif peer not in PLAIN:  # its rate is steady, and low
                runs[name], _ = checked(name, case.works)
        if PER_EPISODE in named:
            # Longer, so that the fixed costs of a call weigh no more on it than on the case.
            longer = {"episodes": 4 * case.works[0].episodes, "dtype": DTYPES.get(first.precision)}
            runs[PER_EPISODE] = partial(ours, _changed(case.works, project="episode", **longer))
            runs[PER_EPISODE]()
        if OWN_CORES in named:
            # Where a GPU should be ten times as fast, a tenth of the episodes saves the time.
            least = next(target.least for target in case.targets if target.beside == OWN_CORES)
            shorter = {"episodes": math.ceil(case.works[0].episodes / least), "device": "cpu"}
            runs[OWN_CORES] = partial(ours, _changed(case.works, **shorter))
            runs[OWN_CORES]()

        # In turns, so that a change in the machine's load falls on all alike.
        rounds = [[_rate(run()) for run in runs.values()] for _ in range(repeats)]
    rates |= zip(runs, np.median(rounds, 0).tolist(), strict=True)
    fastest = max(peers, key=rates.get)
    return {
        "case": case.name,
        "updates": first.updates,
        "rates": rates,
        "fastest": fastest,
        "ratio": rates["ours"] / rates[fastest],
        "targets": [_judged(target, rates | {FASTEST: rates[fastest]}) for target in case.targets],
        "compile_seconds": max(first.seconds - first.updates / rates["ours"], 0),
        "peak_bytes": peak,
        "precision": first.precision,
        "path": first.path,
    }


def runner(peer, works: Works):
    runs = [peer.prepare(work) for work in works]

    def run() -> product.Timing:
        start = time.perf_counter()
        learned, updates = zip(*(run() for run in runs), strict=True)
        return product.Timing(time.perf_counter() - start, sum(updates), [*learned])

    return run


def _rate(timing: product.Timing) -> float:
    return timing.updates / timing.seconds


def _changed(works: Works, **changes) -> Works:
    return tuple(work._replace(**changes) for work in works)


def _trial(works: Works, brief: bool) -> Works:
    seeds, episodes = works[0].seeds, works[0].episodes // TRIAL_SHARE
    if brief:
        seeds = min(seeds, product.CHECKED_SEEDS)
        episodes = min(episodes, PLAIN_STEPS // (len(works) * seeds * works[0].steps))
    return _changed(works, seeds=seeds, episodes=max(episodes, 1))


def _judged(target: Target, rates: dict[str, float]) -> dict:
    found = rates["ours"] / (rates[target.beside] if target.beside else 1)
    return {**target._asdict(), "found": found, "met": found >= target.least}
