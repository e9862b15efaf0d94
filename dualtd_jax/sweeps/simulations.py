"""The work of a sweep whose runs sample a problem or a source."""

import math
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr
from numpy.typing import ArrayLike, DTypeLike

from dualtd_jax.core.hyper import Hyper
from dualtd_jax.core.programs import trace
from dualtd_jax.core.transition import Transition
from dualtd_jax.core.types import PyTree
from dualtd_jax.learners.adapter import as_given
from dualtd_jax.learners.contract import Learner, weight_shape
from dualtd_jax.problems.problem import Problem, require_problem
from dualtd_jax.results import layout
from dualtd_jax.results.frame import (
    EPISODE_METRICS,
    require_free_metric_names,
    require_within_limits,
)
from dualtd_jax.run import threads
from dualtd_jax.run.metrics import Kind, Kinds, Metric, own_metric, read_metrics
from dualtd_jax.run.outputs import Recording
from dualtd_jax.run.reference import check_discount, ready_to_run
from dualtd_jax.run.routing import plans_for
from dualtd_jax.run.task import example_step
from dualtd_jax.run.tiling import Tile
from dualtd_jax.sources.budget import Budget
from dualtd_jax.sources.samplers import first_observation
from dualtd_jax.sources.source import Simulator
from dualtd_jax.sweeps import identity
from dualtd_jax.sweeps.batches import batches
from dualtd_jax.sweeps.grid import Entry, Grid, Learners, seed_list
from dualtd_jax.sweeps.optimal_truth import OptimalTruth
from dualtd_jax.sweeps.paths import Path, Runner, side_by_side
from dualtd_jax.sweeps.truth import Truth, Unsolved
from dualtd_jax.sweeps.work import TileJob, Work, read_dtype, size_in_bytes

Sampled: TypeAlias = Problem | Simulator
_SHORT_EPISODE = 30  # steps. Where the length is unknown, a low guess keeps short work on the CPU
_OF_A_SEED = re.compile(r"(.*) of seed ([0-9]+)")


class Simulations(Work):
    def __init__(
        self,
        problem: Sampled | Callable[[int], Sampled],
        learners: Learners,
        axes: Mapping[str, ArrayLike | None],
        seeds: ArrayLike,
        budget: Budget,
        dtype: DTypeLike | None,
        error: Kind | None = None,
        keep_weights: bool = False,
        metrics: Kinds | None = None,
    ) -> None:
        self._asked, self.metrics = Grid.of(learners, axes), read_metrics(error, metrics)
        require_free_metric_names(self._others, self._asked.coordinates)
        self.series: dict[str, tuple[int, ...]] = {}
        seeds = seed_list(seeds)
        self.budget, self._problem, self.width = budget, problem, 0
        self._fresh = {name for name, x in self._asked.entries.items() if _builds(x.learner)}
        self._first = _, grid = self._draw(int(seeds[0]))
        self.acts = any(entry.learner.acts for entry in grid.entries.values())
        attrs: dict[str, Any] = {"max_steps": budget.max_steps}
        if self.acts or self._error.kind != "rms":
            attrs["error_name"] = self._error.title(self.acts)
        series = self.series | dict.fromkeys(EPISODE_METRICS * self.acts, ())
        super().__init__(grid, seeds, budget.records, attrs, read_dtype(dtype))
        self.series = series
        if self._error.plan:
            unsolved: Any = self._solved(self._first[0], grid)
            for gamma in grid.coordinates["gamma"]:
                error = unsolved.standard_error(self._error.plan, gamma)
                self.attrs[layout.monte_carlo_attribute(gamma)] = error
        if keep_weights not in (True, False):
            raise ValueError(f"keep_weights is {keep_weights!r}; pass true or false")
        if keep_weights:
            self.width = _most_weights(*self._first)
        numbers = budget.records * (1 + sum(map(math.prod, series.values()))) + self.width
        require_within_limits(math.prod(grid.shape) * len(self.seeds), numbers)

    @property
    def _error(self) -> Metric:
        return self.metrics["error"]

    @property
    def _others(self) -> dict[str, Metric]:
        return dict(list(self.metrics.items())[1:])

    def drawn(self, seed: int) -> tuple[Sampled, Grid]:
        """The seed's problem, and the grid with the seed's learners."""
        return self._first if seed == self.seeds[0] or not self._fresh else self._draw(seed)

    def problem(self) -> Problem | None:
        return problem if isinstance(problem := self._first[0], Problem) else None

    def for_learner(
        self, name: str, axes: Mapping[str, ArrayLike | None], seeds: np.ndarray
    ) -> Work:
        learners, axes = {name: self._asked.entries[name].learner}, {"step_size": None, **axes}
        given = seeds, self.budget, self.dtype, self._error, False, self._others
        return Simulations(self._problem, learners, axes, *given)

    def time(self) -> tuple[str, np.ndarray]:
        return self.budget.axis

    def description(self) -> dict[str, Any]:
        described = super().description()
        for name, entry in self._first[1].entries.items():
            kind = type(as_given(entry.learner)).__name__
            described["learners"][name] |= {"kind": kind, "fresh": name in self._fresh}
        return {"problem": repr(self._first[0]), **self._length(), **described}

    def hashes(self, seeds: Sequence[int], stored: Collection[str] = ()) -> dict[str, str]:
        hashes = {"the budget": ", ".join(f"{k}={v}" for k, v in self._length().items())}
        hashes["dtype"] = "chosen for each setting" if self.dtype is None else self.dtype.name
        hashes["the number of weights kept"] = str(self.width)
        hashes["the error"] = identity.of_metric(self._error)
        if self._others:
            kinds = (f"{name}: {identity.of_metric(x)}" for name, x in self._others.items())
            hashes["the metrics"] = ", ".join(sorted(kinds))
        task = "control" if self.acts else "prediction"
        hashes["the task"] = task if self.problem() else f"{task} on a source"
        # Whatever is drawn for each seed is also compared on one seed that is already stored.
        witnesses = {x[1]: int(x[2]) for x in map(_OF_A_SEED.fullmatch, stored) if x}

        def of(problem: Sampled, grid: Grid, fresh: bool) -> dict[str, str]:
            found = {}
            if callable(self._problem) == fresh:
                found["the problem"] = identity.of_problem(problem, self.acts)
            for name, entry in grid.entries.items():
                if (name in self._fresh) == fresh:
                    step = _example_step(problem, self.acts)
                    found |= identity.of_learner(name, entry, step, has_states=bool(self.problem()))
                    found |= identity.of_programs(name, self._own_programs(entry.learner, problem))
            return found

        hashes |= of(*self._first, fresh=False)
        for seed in sorted({*seeds, *witnesses.values()}) if self._fresh else ():
            for key, found in of(*self.drawn(seed), fresh=True).items():
                hashes |= {key: "drawn for each seed", f"{key} of seed {seed}": found}
        return hashes

    def held_bytes(self) -> tuple[int, int]:
        learners = [entry.learner for entry in self._first[1].entries.values()]
        states = [size_in_bytes(_first_state(learner, self._first[0])) for learner in learners]
        return size_in_bytes((self.problem(), learners)), max(states)

    def jobs(
        self, pending: np.ndarray, begun: Sequence[Tile] | None, shards: int
    ) -> Iterable[TileJob]:
        runner, workers = Runner(self.machine, self.grid, self.seeds), threads.cores()
        if self._fresh and len(self.seeds) >= workers:
            workers = 1

        def of(paths: list[Path]) -> Iterator[TileJob]:
            steps = 0 if begun is None else self._steps(paths[0].truth, np.inf)
            return runner.jobs(paths, pending, begun or (), workers, steps)

        paths = self._paths(pending, workers, shards)
        if self._fresh:  # A draw is made only shortly before it runs.
            return chain.from_iterable(map(of, side_by_side(paths)))
        return [job for path in paths for job in of([path])]

    def _paths(self, pending: np.ndarray, workers: int, shards: int) -> Iterator[Path]:
        truth: Any = None
        every = np.arange(len(self.seeds))
        for group in every[:, None] if self._fresh else [every]:
            if not pending[:, group].any():
                continue
            problem, grid = self.drawn(int(self.seeds[group[0]]))
            if truth is None or truth.problem is not problem:
                truth = self._solved(problem, grid)
            recording = Recording(
                self.budget,
                np.dtype(self.dtype or np.float32),
                {"error": (), **self.series},
                problem.states * self.acts if isinstance(problem, Problem) else 0,
                self.width,
            )
            made = list(batches(truth, grid, self.budget, self.dtype, self.metrics))
            seeds = steps = 0.0
            if self.machine.accelerators:
                # Only draws of one shape can share a kernel, and so fill a device together.
                is_usual = _shapes(problem, grid) == _shapes(*self._first)
                seeds = len(self.seeds) / shards if is_usual else 1
                steps = self._steps(truth, _SHORT_EPISODE)
            size = math.ceil(len(group) / workers), seeds, steps
            plans = plans_for(self.machine, truth.sampler, recording, made, *size)
            yield from (Path(plan, truth, group) for plan in plans)

    def _steps(self, truth: Truth | Unsolved, guessed_episode: float) -> float:
        """About how many steps a run takes."""
        budget = self.budget
        if budget.episodes is None:
            return budget.most_steps
        return budget.episodes * min(truth.steps_to_terminate(guessed_episode), budget.max_steps)

    def _solved(self, problem: Sampled, grid: Grid) -> Truth | Unsolved:
        if isinstance(problem, Simulator):
            return Unsolved(problem, self.acts, self.dtype, self.budget.max_steps)
        kind = OptimalTruth if self.acts else Truth
        return kind(problem, grid.coordinates["gamma"], self.budget.max_steps)

    def _own_programs(self, learner: Learner, problem: Sampled) -> dict[str, list[ClosedJaxpr]]:
        """The programs of the user's own metrics, by their roles in a message."""
        roles = {name: f"the metric {name!r} of " for name in self._others}
        return {
            roles.get(name, "the error of "): [_traced_metric(name, metric, learner, problem)]
            for name, metric in self.metrics.items()
            if metric.is_own
        }

    def _note_shapes(self, learner: Learner, problem: Sampled) -> None:
        for name, metric in self._others.items():
            shape = ()
            if metric.is_own:
                shape = _traced_metric(name, metric, learner, problem).out_avals[0].shape
            if self.series.setdefault(name, shape) != shape:
                raise ValueError(
                    f"its metric {name!r} has shape {shape}, and another's has "
                    f"{self.series[name]}; pad them to one length, or sweep the learners apart"
                )

    def _length(self) -> dict[str, Any]:
        names = "episodes" if self.budget.episodes else "total_steps", "max_steps"
        every = {"record_every": self.budget.every} if self.budget.every else {}
        return {name: getattr(self.budget, name) for name in names} | every

    def _draw(self, seed: int) -> tuple[Sampled, Grid]:
        problem = self._problem(seed) if callable(self._problem) else self._problem
        if not isinstance(problem, Simulator):
            require_problem(problem)

        settled: dict[str, Metric] = {}

        def prepare(entry: Entry) -> Learner:
            if callable(self._problem) and not _builds(entry.learner):
                raise ValueError(
                    "it was built for one problem, and each seed draws its own; "
                    "pass a function such as lambda problem, seed: dtd.tabular_td(problem)"
                )
            learner = entry.learner(problem, seed) if _builds(entry.learner) else entry.learner
            learner, metrics = ready_to_run(learner, problem, self.metrics)
            settled.update(metrics)
            self._note_shapes(learner, problem)
            return learner

        grid = self._asked.prepared(prepare)
        first, *others = (entry.learner for entry in grid.entries.values())
        if any(other.acts != first.acts for other in others):
            raise ValueError(
                "some learners predict v and others learn to act, so their errors do not compare; "
                "give each kind a sweep of its own"
            )
        self.metrics = settled
        check_discount(problem, first, grid.coordinates["gamma"])
        if self.width and _most_weights(problem, grid) > self.width:
            raise ValueError(f"seed {seed} has more weights than the first; they cannot be kept")
        return problem, grid


def _traced_metric(name: str, metric: Metric, learner: Learner, problem: Sampled) -> ClosedJaxpr:
    hyper = Hyper(0.5, 0.5, 0.5).with_defaults(learner.setting_defaults())
    values = None
    if isinstance(problem, Problem):
        values = np.zeros(problem.policy.size if learner.acts else problem.states)
    given = learner, _first_state(learner, problem), hyper, values
    return trace(partial(own_metric, name, metric.kind), *given)


def _example_step(problem: Sampled, acts: bool) -> Transition:
    if isinstance(problem, Simulator):
        return example_step(acts, first_observation(problem), problem.has_policy).transition
    return example_step(acts).transition


def _first_state(learner: Learner, problem: Sampled) -> PyTree:
    """Only its shapes."""
    return jax.eval_shape(partial(learner.init_for, _example_step(problem, learner.acts).state))


def _most_weights(problem: Sampled, grid: Grid) -> int:
    return max(
        math.prod(weight_shape(_first_state(x.learner, problem))) for x in grid.entries.values()
    )


def _shapes(problem: Sampled, grid: Grid) -> Hashable:
    leaves, structure = jax.tree.flatten((problem, [x.learner for x in grid.entries.values()]))
    return structure, tuple(getattr(leaf, "shape", None) for leaf in leaves)


def _builds(learner: object) -> bool:
    return callable(learner) and not hasattr(learner, "update")
