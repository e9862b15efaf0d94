"""Whole processes, timed with their imports and compilation."""

import tempfile
from pathlib import Path
from statistics import median

import race
import suites
from processes import time_python


def small_sweep(peers: dict, repeats: int, quick: bool) -> dict:
    script = str(Path(__file__).with_name("small_sweep.py"))
    seconds, peaks = zip(*(time_python(script) for _ in range(repeats)), strict=True)
    target = _at_most(suites.SMALL_SWEEP_SECONDS, median(seconds), " s")
    return {"seconds": median(seconds), "peak_bytes": max(peaks), "targets": [target]}


def paper(peers: dict, repeats: int, quick: bool) -> dict:
    """Beside numba, already compiled, for the six learners on the random MDP alone."""
    episodes = 5 if quick else 1000
    loops = race.runner(peers["numba_loops"], [w._replace(episodes=episodes) for w in suites.SIX])
    with tempfile.TemporaryDirectory() as out:
        command = "-m", "dualtd_jax", "paper", f"--out={out}", f"--episodes={episodes}"
        rounds = [(*time_python(*command), loops().seconds) for _ in range(repeats)]
    seconds, peaks, theirs = zip(*rounds, strict=True)
    targets = [
        _at_most(suites.PAPER_RATIO, median(seconds) / median(theirs), "× numba_loops"),
        _at_most(suites.PAPER_BYTES / 1e6, max(peaks) / 1e6, " MB"),
    ]
    return {"seconds": median(seconds), "peak_bytes": max(peaks), "targets": targets}


def _at_most(most: float, found: float, unit: str) -> dict:
    return {"most": most, "unit": unit, "found": found, "met": found <= most}


ALL = {"first result of a small sweep": small_sweep, "dualtd paper": paper}
