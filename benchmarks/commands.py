"""Whole processes, timed with their imports and compilation."""

import tempfile
from functools import partial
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


def beside_hidden_gpu(commands: list[list[str]], peers: dict, repeats: int, quick: bool) -> dict:
    """Some `dualtd` commands in all, beside the same on a machine that seems to have no GPU."""

    def timed(**environment: str) -> tuple[float, int]:
        found = []
        for command in commands:
            with tempfile.TemporaryDirectory() as out:
                found.append(
                    time_python("-m", "dualtd_jax", *command, f"--out={out}", **environment)
                )
        return sum(seconds for seconds, _ in found), max(peak for _, peak in found)

    rounds = [(*timed(), timed(JAX_PLATFORMS="cpu")[0]) for _ in range(repeats)]
    seconds, peaks, hidden = zip(*rounds, strict=True)
    target = _at_most(1, median(seconds) / median(hidden), "× the time with the GPU hidden")
    return {"seconds": median(seconds), "peak_bytes": max(peaks), "targets": [target]}


def _sweep(experiment: Path) -> list[str]:
    own_code = experiment.with_suffix(".py")
    return ["sweep", str(experiment), *[f"--import={own_code}"] * own_code.exists()]


def _at_most(most: float, found: float, unit: str) -> dict:
    return {"most": most, "unit": unit, "found": found, "met": found <= most}


EXAMPLES = sorted(Path(__file__).parents[1].glob("examples/*.toml"))
CPU = {"first result of a small sweep": small_sweep, "dualtd paper": paper}
GPU = {
    "dualtd paper": partial(beside_hidden_gpu, [["paper"]]),
    "every example": partial(beside_hidden_gpu, list(map(_sweep, EXAMPLES))),
}
