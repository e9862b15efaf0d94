"""Metrics. Each prepares an exact reference on the host, and measures the learner during a run."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax.bases import Bases
from dualtd_jax.core import checks, pytrees
from dualtd_jax.core.hyper import Hyper
from dualtd_jax.core.isolation import isolated
from dualtd_jax.core.types import Array, PyTree, Scalar
from dualtd_jax.exact import limits
from dualtd_jax.learners.adapter import as_given
from dualtd_jax.learners.contract import Learner
from dualtd_jax.problems import Problem
from dualtd_jax.results.frame import EPISODE_METRICS
from dualtd_jax.run import distances
from dualtd_jax.run.distances import Prepared
from dualtd_jax.run.episodes import Episodes
from dualtd_jax.run.regret import Layout, Regret, regret_numbers
from dualtd_jax.sources import monte_carlo
from dualtd_jax.sources.monte_carlo import Rollouts
from dualtd_jax.sources.source import Simulator

NAMES = {
    "rms": "RMS error",
    "unweighted": "Unweighted RMS error",
    "max": "Largest error",
    "bellman": "Projected Bellman error",
    "limit": "Distance to the limit",
    "occupancy": "Error of M",
}
CONTROL_NAMES = {
    "rms": "RMS error against q*",
    "unweighted": "RMS error against q*",
    "max": "Largest error against q*",
    "regret": "Regret of the greedy policy",
    "negative_return": "Negative return",
}


class Solved(NamedTuple):
    """A problem and its solution at one setting, from which a metric is prepared."""

    problem: Problem
    learner: Any
    hyper: Hyper
    values: Any  # v, or q* by pair, with 0 where sampling cannot reach
    distribution: Any
    features: Any  # the learner's table of them, or None
    covered: Any  # a mask of the states or pairs that errors cover

    @classmethod
    def of(
        cls, problem: Problem, learner: Learner, hyper: Hyper, values: Array, distribution: Array
    ) -> "Solved":
        covered = distribution > 0 if learner.acts else problem.reachable & ~problem.terminal
        return cls(problem, learner, hyper, values, distribution, learner.feature_table(), covered)


@pytrees.register
@dataclass(frozen=True, eq=False)
class Metric:
    """A metric as it was asked for."""

    kind: Any = field(metadata=pytrees.STATIC)  # a name, a function, or None for the default
    bases: Bases | None = None
    sampled: bool = field(default=False, metadata=pytrees.STATIC)
    layout: Layout | None = field(default=None, metadata=pytrees.STATIC)  # for the regret
    plan: Rollouts | None = field(default=None, metadata=pytrees.STATIC)  # for Monte Carlo

    @classmethod
    def of(cls, given: "Kind", what: str) -> "Metric":
        if not isinstance(given, Metric) and not callable(given):
            checks.require_known(what, [given], NAMES | CONTROL_NAMES)
        return given if isinstance(given, Metric) else cls(given)

    @property
    def is_own(self) -> bool:
        return callable(self.kind)

    def title(self, control: bool) -> str:
        if self.plan:
            return "RMS error against Monte Carlo"
        return "Error" if callable(self.kind) else (CONTROL_NAMES if control else NAMES)[self.kind]

    def settled(self, on_simulator: bool, acts: bool) -> "Metric":
        """The metric that the default, or "rms", stands for in such runs."""
        if self.kind is None and on_simulator and acts:
            return Metric("negative_return")
        if self.kind in (None, "rms"):
            return monte_carlo_error() if on_simulator and not acts else Metric("rms")
        return self

    def sized(self, problem: Problem) -> "Metric":
        """The metric with the sizes that only a problem which is not traced can tell."""
        return replace(self, layout=Layout.of(problem)) if self.kind == "regret" else self

    def check(self, problem: Problem, learner: Learner, what: str) -> None:
        names, kind = (CONTROL_NAMES, "control") if learner.acts else (NAMES, "prediction")
        if self.plan:
            raise ValueError(f"a finite problem has exact values; let {what} be 'rms'")
        if not callable(self.kind) and self.kind not in names:
            raise ValueError(f"{what} is {self.kind!r}; for {kind}, choose from {', '.join(names)}")
        if self.kind == "bellman" and learner.has_sparse_features:
            raise ValueError(
                f"{what} is 'bellman', which cannot project onto sparse features; "
                "pass the features as an array"
            )
        if self.kind == "limit":
            limits.require_known_limit(learner)
        elif self.kind == "occupancy" and not learner.learns_matrix:
            if not learner.is_dual or self.bases is None:
                raise ValueError(
                    "the error of M needs a dual table, or in Python, error=occupancy_error(bases)"
                )
            features: Any = learner.feature_table()
            shape = jax.eval_shape(self.bases.apply, problem.expected_reward).shape
            checks.require_shape("features", features, shape, "those of the bases")
            if not self.sampled and not checks.is_traced((problem, learner, self)):
                with jax.ensure_compile_time_eval():
                    own = np.asarray(self.bases.apply(problem.expected_reward))
                if not np.allclose(features, own, 0, 1e-4 * np.abs(own).max()):
                    raise ValueError(
                        "its features are not the Γ of these bases; pass its own bases, "
                        "with sampled=True if its Γ is an estimate"
                    )

    def prepared(self, name: str, solved: Solved, max_steps: int) -> Prepared | None:
        """A JAX function. It gives None for the weighted RMS error, which every run has."""
        problem, learner, hyper, values, distribution, features, covered = solved
        with jax.default_matmul_precision("highest"):
            match self.kind:
                case "rms":
                    return None
                case "unweighted":
                    return Prepared((values, covered / covered.sum()), distances.root_mean_square)
                case "max":
                    return Prepared((values, 1.0 * covered), distances.largest)
                case "limit":
                    limit = limits.limit_values(problem, learner, hyper, max_steps)
                    return Prepared((limit, distribution), distances.root_mean_square)
                case "bellman":
                    return distances.bellman(problem, features, hyper.gamma, distribution)
                case "occupancy":
                    return distances.occupancy(
                        problem, learner, hyper.gamma, distribution, self.bases
                    )
                case "regret":
                    return self.for_regret(problem, hyper.gamma, values, covered, max_steps)
        return self.unprepared(name, values)

    def on_simulator(self, name: str, source: Simulator, gamma: Scalar, max_steps: int) -> Prepared:
        if self.plan is None:
            return self.unprepared(name)
        found = monte_carlo.estimates(source, gamma, max_steps, self.plan)
        return Prepared(found[:3], distances.at_sampled_states)

    def unprepared(self, name: str, true_values: Array | None = None) -> Prepared:
        """The return and a user's function need no preparation."""
        if not self.is_own:
            return Prepared(None, Episodes.negative_return, of_episodes=True)
        return Prepared(true_values, _Own(name, self.kind), is_own=True)

    def for_regret(
        self,
        problem: Problem,
        gamma: Scalar,
        optimal: jax.Array,
        covered: jax.Array,
        max_steps: int,
    ) -> Prepared:
        layout = self.layout or Layout.of(problem)
        numbers = regret_numbers(problem, gamma, optimal, covered, layout, max_steps)
        return Prepared(numbers, Regret(layout.band))


Kind: TypeAlias = str | Callable[..., Array] | Metric
Kinds: TypeAlias = str | Iterable[str] | Mapping[str, Kind]


def read_metrics(error: Kind | None, metrics: Kinds | None) -> dict[str, Metric]:
    """The arguments `error` and `metrics` as one mapping, where the first is named "error"."""
    if not isinstance(metrics, Mapping):
        is_list = isinstance(metrics, Iterable) and not isinstance(metrics, str)
        names: Any = list(metrics) if is_list else [] if metrics is None else [metrics]  # type: ignore[arg-type]
        if not all(isinstance(name, str) for name in names):
            raise ValueError("metrics holds more than names; pass a mapping, as {'mine': function}")
        metrics = {name: name for name in names}
    for name in metrics:
        if not isinstance(name, str) or name in ("error", *EPISODE_METRICS):
            raise ValueError(f"a metric cannot be named {name!r}; give it another name")
    others = {name: Metric.of(given, "metric") for name, given in metrics.items()}
    return {"error": Metric(None) if error is None else Metric.of(error, "error"), **others}


def occupancy_error(bases: Bases, sampled: bool = False) -> Metric:
    """The error of M = Σ wᵢΥ⁽ⁱ⁾, for `error=`. A dual linear learner has only its bases' Γ."""
    if not isinstance(bases, Bases):
        raise ValueError(f"bases is a {type(bases).__name__}; pass the learner's bases")
    return Metric("occupancy", bases, sampled)


def monte_carlo_error(
    states: int = 256, rollouts: int = 64, horizon: int = 10_000, seed: int = 0
) -> Metric:
    """The RMS error against Monte Carlo values, for `error=`. It is the default in an environment.

    Args:
      states: how many states to measure at. Each is from another episode of the behaviour policy,
        and is weighted by that episode's length.
      rollouts: how many returns of the target policy to average from each.
      horizon: the most steps in a rollout. Time limits do not end one.
      seed: draws the states and the rollouts, independently of any run.
    """
    states = checks.whole_number("states", states, most=2**20)
    rollouts = checks.whole_number("rollouts", rollouts, 2, 2**26 // states)
    others = checks.whole_number("horizon", horizon), checks.seed_number("seed", seed)
    return Metric("monte_carlo", plan=Rollouts(states, rollouts, *others))


@dataclass(frozen=True)
class _Own:
    name: str
    function: Callable[..., Array]

    def __call__(
        self, values: Array, learner: Learner, state: PyTree, hyper: Hyper, scale: Scalar
    ) -> jax.Array:
        return own_metric(self.name, self.function, learner, state, hyper, values)


def own_metric(
    name: str,
    function: Callable[..., Array],
    learner: Learner,
    state: PyTree,
    hyper: Hyper,
    values: Array | None,
) -> jax.Array:
    """A user's metric. The error is one number, and any other may be a vector."""
    if learner.acts and values is not None:
        values = values.reshape(-1, learner.actions)  # type: ignore[attr-defined]
    if name == "error":
        return own_number(name, function, learner, state, hyper, values)
    found = _traced(f"the metric {name!r}", function, learner, state, hyper, values)
    if not isinstance(found, jax.Array | np.ndarray | np.generic | float | int) or (
        np.ndim(found) > 1 or not np.size(found)
    ):
        shapes = jax.tree.map(np.shape, found)
        raise ValueError(f"the metric {name!r} has shape {shapes}; return a number or a vector")
    return jnp.asarray(found, float)


def own_number(
    name: str, function: Callable[..., Array], learner: Learner, *args: PyTree
) -> jax.Array:
    """The one number that a user's function gives for a learner."""
    found = _traced(name, function, learner, *args)
    checks.require_shape(f"the {name}", found, (), "one number")
    return jnp.asarray(found, float)


def _traced(what: str, function: Callable[..., Array], learner: Learner, *args: PyTree) -> Array:
    try:
        return isolated(function, as_given(learner), *args)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise ValueError(f"{what} cannot be traced; write it with jax.numpy") from error
