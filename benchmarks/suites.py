"""Everything that is timed, with its targets.

Unless a row says otherwise it is a sweep of one setting on the paper's random MDP, with k = 5, for
30 seeds × 1000 episodes × 1000 steps. Episodes are set so that the fastest peer takes about 0.3 to
0.5 s on two cores.
"""

from typing import NamedTuple

import numpy as np

from peers.workload import Workload


class Target(NamedTuple):
    least: float
    beside: str | None  # whose rate is the unit; None for updates per second


FASTEST, PER_EPISODE, OWN_CORES = "fastest peer", "projection per episode", "our own cores"
PAR, CHEAP_PROJECTION = Target(1, FASTEST), Target(1 / 3, PER_EPISODE)
OVER_PLAIN = Target(30, "plain_jax")


class Case(NamedTuple):
    name: str
    works: tuple[Workload, ...]
    targets: tuple[Target, ...]
    quick: bool  # whether the short run has it


def case(name: str, *works: Workload, targets=(PAR,), quick=False, **changes) -> Case:
    return Case(name, tuple(work._replace(**changes) for work in works), (*targets,), quick)


def grid(work: Workload, gammas: int, lams: int, step_sizes: int) -> Workload:
    """`work` on axes of these sizes. Its step size is the middle one, and the largest is stable."""
    (alpha,) = work.step_sizes
    reach = 10 if work.learner == "dual_td" else 2
    axes = {
        "gammas": np.linspace(0.8, 0.95, gammas),
        "lams": np.linspace(0, 0.875, lams),
        "step_sizes": np.geomspace(alpha / reach, alpha * reach, step_sizes),
    }
    return work._replace(
        **{name: (*x.round(6).tolist(),) for name, x in axes.items() if x.size > 1}
    )


DUAL = Workload("dual_td", project="episode")
STEP = DUAL._replace(project="step")
PRIMAL = Workload("td", step_sizes=(0.01,))
OV, OM = Workload("tabular_td", lams=(0.0,)), Workload("dual_tabular_td", lams=(0.0,))
GRID, STEP_GRID = grid(DUAL, 3, 8, 16), grid(STEP, 3, 8, 16)
SIX = OV, OM, PRIMAL._replace(lams=(0.0, 0.5)), DUAL._replace(lams=(0.0, 0.5))
RULES = {
    "replacing traces": "replacing", "true online": "true_online", "emphatic": "emphatic",
    "GTD2": "gtd2", "TDC": "tdc", "TDRC": "tdrc", "LSTD": "lstd", "Adam": "adam",
}  # fmt: skip
CONTROL = Workload("sarsa", (0.99,), (0.0,), k=0, steps=10_000, control="cliff_walking")
LINEAR_CONTROL = CONTROL._replace(k=5, step_sizes=(0.001,))
OVER_PLAIN_CONTROL = Target(20, "plain_control")


def _control(name: str, problem: str, primal: int, dual: int) -> list[Case]:
    """The four tables on one problem, given the records of each form."""
    work, targets = CONTROL._replace(control=problem), [OVER_PLAIN_CONTROL, PAR]
    records = {"sarsa": primal, "q_learning": primal, "dual_sarsa": dual, "dual_q_learning": dual}
    return [
        case(f"{learner}, {name}", work, learner=learner, episodes=count, targets=targets)
        for learner, count in records.items()
    ]


def _with_k(k: int, single: int, step: int, on_grid: int, step_grid: int) -> list[Case]:
    """Both timings at one setting and on a 2×4×8 grid, given the episodes of each."""
    dual = DUAL._replace(k=k)
    many, per_step = grid(dual, 2, 4, 8), {"project": "step", "targets": [PAR, CHEAP_PROJECTION]}
    return [
        case(f"k={k}", dual, episodes=single),
        case(f"k={k}, per step", dual, episodes=step, **per_step),
        case(f"k={k}, 2×4×8", many, episodes=on_grid),
        case(f"k={k}, 2×4×8, per step", many, episodes=step_grid, **per_step),
    ]


# fmt: off
CPU = [
    # Learners and projection timings
    case("dual", DUAL, episodes=2000),
    case("dual, per step", STEP, targets=[PAR, CHEAP_PROJECTION]),
    case("dual, per 10 steps", DUAL, project=10, episodes=2000),
    case("dual, at the end", DUAL, project="end", episodes=2000),
    case("dual, never projected", DUAL, project=None, episodes=2000),
    case("primal", PRIMAL, episodes=2000),
    case("Ov", OV, episodes=2000),
    case("OM", OM),
    case("Ov with traces", OV, lams=(0.5,)),
    case("OM with traces", OM, lams=(0.5,), episodes=40),
    case("the paper's six learners", *SIX, targets=[Target(2, "numba_loops")], quick=True),
    # Grids, as γ × λ × α
    case("3×8×16", GRID, targets=[Target(2, "numba_simd")]),
    case("3×8×16, per step", STEP_GRID, episodes=25, targets=[PAR, CHEAP_PROJECTION], quick=True),
    case("3×8×16, primal", grid(PRIMAL, 3, 8, 16), episodes=100),
    case("3×1×16, Ov", grid(OV, 3, 1, 16), quick=True),
    case("7×3×5", grid(DUAL, 7, 3, 5), episodes=300),
    case("only γ, 16 of them", grid(DUAL, 16, 1, 1), episodes=800),
    case("2 settings", grid(DUAL, 1, 2, 1), episodes=800),
    case("3 settings", grid(DUAL, 1, 1, 3), episodes=800),
    # Numbers of runs
    case("1 run", DUAL, seeds=1, episodes=30_000, targets=[]),
    case("10³ runs, only seeds", DUAL, seeds=1000, episodes=60),
    case("10⁵ runs, only seeds", DUAL, seeds=100_000, episodes=6, steps=100),
    case("10⁵ runs, 10×10×10", grid(DUAL, 10, 10, 10), seeds=100, episodes=10),
    # Numbers of features
    *_with_k(2, 2000, 1000, 600, 300),
    *_with_k(16, 1500, 300, 120, 30),
    *_with_k(50, 800, 150, 50, 12),
    *_with_k(256, 400, 50, 10, 3),
    # Garnet problems
    case("10 states", DUAL, garnet=10, episodes=2500),
    case("10 states, Ov", OV, garnet=10, episodes=4000),
    case("10 states, OM", OM, garnet=10, episodes=2500),
    case("1000 states", DUAL, garnet=1000, episodes=2000),
    case("1000 states, Ov", OV, garnet=1000, episodes=2500),
    case("1000 states, OM", OM, garnet=1000, episodes=15, steps=10_000),
    case("100,000 states", DUAL, garnet=100_000, episodes=300),
    case("100,000 states, Ov", OV, garnet=100_000, episodes=30, steps=10_000),
    # Lengths of episodes
    case("episodes of 10⁵ steps", DUAL, episodes=20, steps=100_000),
    case("episodes of 2 steps", DUAL, episodes=400_000, steps=2),
    case("episodes that end in about 5", DUAL, garnet=100, termination=0.2, episodes=250_000),
    case("episodes that end in about 10, Ov", OV, garnet=100, termination=0.1, episodes=250_000),
    # Precision
    case("float32, 3×8×16", GRID, dtype="float32", episodes=100),
    case("float32, k=50", DUAL, k=50, dtype="float32", episodes=800),
    case("float32, k=256", DUAL, k=256, dtype="float32", episodes=400),
    case("float32, k=256, per step", STEP, k=256, dtype="float32", episodes=50),
    case("float64, 3×8×16", GRID, dtype="float64", episodes=60),
    case("float64", DUAL, dtype="float64", episodes=1500),
    # Other rules
    *(case(name, PRIMAL, rule=rule, quick=rule == "tdrc") for name, rule in RULES.items()),
    case("dual true online, per step", STEP, rule="true_online"),
    case("dual TDC, per step", STEP, rule="tdc"),
    case("TDC, k=50", PRIMAL, rule="tdc", k=50, step_sizes=(0.001,), episodes=400),
    case("LSTD, k=50", PRIMAL, rule="lstd", k=50, episodes=30),
    # Control
    *_control("cliff", "cliff_walking", 200, 60),
    *_control("car", "mountain_car", 200, 30),
    case("sarsa, car, k=5", LINEAR_CONTROL, control="mountain_car", episodes=150, quick=True),
    case("dual_q_learning, cliff, k=5", LINEAR_CONTROL, learner="dual_q_learning", episodes=80),
    # Other calls
    case("simulate under jit(vmap)", DUAL, call="simulate", targets=[OVER_PLAIN], quick=True),
    case("simulate, 1 run", DUAL, call="simulate", seeds=1, episodes=30_000, targets=[]),
    case("learn, per step", STEP, call="learn", seeds=1, episodes=15_000, targets=[], quick=True),
    case("learn, Ov", OV, call="learn", seeds=1, episodes=30_000, targets=[]),
]

# The most important come first, as scripts/check_gpu.sh has little time. All take the default
# device, so each is long enough that a GPU's start does not outweigh it.
MANY = {"seeds": 10_000, "episodes": 3000, "targets": [OVER_PLAIN]}
GPU = [
    case("dual, 10⁶ runs", grid(DUAL, 10, 10, 10), seeds=1000, episodes=100, steps=10_000,
         targets=[Target(5e11, None), Target(10, OWN_CORES)]),
    case("dual, 10⁴ runs", DUAL, **MANY),
    case("dual, 30 runs", DUAL, targets=[Target(1, OWN_CORES)], quick=True),
    case("Ov, 10⁴ runs", OV, **MANY),
    case("OM, 10⁴ runs", OM, **MANY),
    case("q_learning, cliff, 10⁴ runs", CONTROL, learner="q_learning", seeds=10_000, episodes=150,
         targets=[Target(30, "plain_control")]),
    case("primal, 10⁴ runs", PRIMAL, **MANY),
    case("dual, k=50, 10⁴ runs", DUAL, k=50, **MANY),
    case("Ov with traces, 10⁴ runs", OV, lams=(0.5,), **MANY),
]
# fmt: on

# Whole processes: the most seconds for a small sweep, and the paper's most time and memory.
SMALL_SWEEP_SECONDS = 3
PAPER_RATIO, PAPER_BYTES = 12, 10**9


def shrunk(case: Case) -> Case:
    """`case` at a size that checks agreement and times nothing of worth."""
    works = (
        work._replace(
            seeds=min(work.seeds, 30), episodes=min(work.episodes, 7), steps=min(work.steps, 100)
        )
        for work in case.works
    )
    return case._replace(works=tuple(works))
