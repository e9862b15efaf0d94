"""The errors on offer besides the weighted RMS. Each is prepared exactly, then judged by."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dualtd_jax import exact
from dualtd_jax.bases import Bases
from dualtd_jax.core import checks, pytrees
from dualtd_jax.core.hyper import Hyper
from dualtd_jax.core.isolation import isolated
from dualtd_jax.core.vectors import safe_root
from dualtd_jax.exact import limits, theory
from dualtd_jax.exact.moves import is_dense
from dualtd_jax.exact.precision import in_float64
from dualtd_jax.exact.solutions import mean_rewards, outcome_chances
from dualtd_jax.exact.traces import following
from dualtd_jax.learners.dual import DualLinear
from dualtd_jax.learners.tables import OccupancyTable, SuccessorTable
from dualtd_jax.problems import Problem
from dualtd_jax.run.acting import acts
from dualtd_jax.run.regret import Layout, Regret, regret_numbers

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
}
_HUGE = 2.0**24


class Case(NamedTuple):
    problem: Problem
    learner: Any
    hyper: Hyper
    values: Any  # v, or q* by pair, with 0 where sampling cannot reach
    distribution: Any
    features: Any  # the learner's table of them, or None
    seen: Any  # a mask of the states or pairs that errors cover

    @classmethod
    def of(
        cls, problem: Problem, learner: Any, hyper: Hyper, values: Any, distribution: Any
    ) -> "Case":
        seen = distribution > 0 if acts(learner) else problem.reachable & ~problem.terminal
        return cls(problem, learner, hyper, values, distribution, learner.feature_table(), seen)


@pytrees.register
@dataclass(frozen=True, eq=False)
class Prepared:
    """`judge(numbers, learner, state, hyper, scale)` is the error of a finalized state."""

    numbers: Any
    judge: Callable[..., jax.Array] = field(metadata=pytrees.STATIC)

    @property
    def is_own(self) -> bool:
        return isinstance(self.judge, _Own)


@pytrees.register
@dataclass(frozen=True, eq=False)
class Measure:
    kind: Any = field(metadata=pytrees.STATIC)  # a name, or the user's function
    bases: Bases | None = None
    sampled: bool = field(default=False, metadata=pytrees.STATIC)
    layout: Layout | None = field(default=None, metadata=pytrees.STATIC)  # for the regret

    @classmethod
    def of(cls, error: Any) -> "Measure":
        if not isinstance(error, Measure) and not callable(error):
            checks.require_known("error", [error], NAMES | CONTROL_NAMES)
        return error if isinstance(error, Measure) else cls(error)

    def name(self, control: bool) -> str:
        return "Error" if callable(self.kind) else (CONTROL_NAMES if control else NAMES)[self.kind]

    def sized(self, problem: Problem) -> "Measure":
        """The measure with what it can learn only from a problem that is not traced."""
        return replace(self, layout=Layout.of(problem)) if self.kind == "regret" else self

    def check(self, problem: Problem, learner: Any) -> None:
        names, kind = (CONTROL_NAMES, "control") if acts(learner) else (NAMES, "prediction")
        if not callable(self.kind) and self.kind not in names:
            raise ValueError(f"error is {self.kind!r}; for {kind}, choose from {', '.join(names)}")
        if self.kind == "limit":
            limits.require_known_limit(learner)
        elif self.kind == "occupancy" and not isinstance(learner, OccupancyTable):
            if not isinstance(learner, DualLinear) or self.bases is None:
                raise ValueError(
                    "the error of M needs a dual table, or in Python, error=occupancy_error(bases)"
                )
            shape = jax.eval_shape(self.bases.apply, problem.expected_reward).shape
            checks.require_shape("features", learner.features, shape, "those of the bases")
            if not self.sampled and not checks.is_traced((problem, learner, self)):
                with jax.ensure_compile_time_eval():
                    own = np.asarray(self.bases.apply(problem.expected_reward))
                if not np.allclose(learner.features, own, 0, 1e-4 * np.abs(own).max()):
                    raise ValueError(
                        "its features are not the Γ of these bases; pass its own bases, "
                        "with sampled=True if its Γ is an estimate"
                    )

    def prepared(self, case: Case, max_steps: int) -> Prepared | None:
        """A JAX function. The weighted RMS needs nothing more than the case."""
        problem, learner, hyper, values, distribution, features, seen = case
        with jax.default_matmul_precision("highest"):
            match self.kind:
                case "rms":
                    return None
                case "unweighted":
                    return Prepared((values, seen / seen.sum()), _root_mean_square)
                case "max":
                    return Prepared((values, 1.0 * seen), _largest)
                case "limit":
                    limit = _values_in_the_limit(problem, learner, hyper, max_steps)
                    return Prepared((limit, distribution), _root_mean_square)
                case "bellman":
                    return _bellman(problem, features, hyper.gamma, distribution)
                case "occupancy":
                    return _occupancy(problem, learner, hyper.gamma, distribution, self.bases)
                case "regret":
                    return self.for_regret(problem, hyper.gamma, values, seen, max_steps)
        return Prepared(values, _Own(self.kind))

    def for_regret(
        self, problem: Problem, gamma: Any, optimal: jax.Array, seen: jax.Array, max_steps: int
    ) -> Prepared:
        layout = self.layout or Layout.of(problem)
        numbers = regret_numbers(problem, gamma, optimal, seen, layout, max_steps)
        return Prepared(numbers, Regret(layout.band))


def occupancy_error(bases: Bases, sampled: bool = False) -> Measure:
    """The error of M = Σ wᵢΥ⁽ⁱ⁾, for `error=`. A dual linear learner has only its bases' Γ."""
    if not isinstance(bases, Bases):
        raise ValueError(f"bases is a {type(bases).__name__}; pass the learner's bases")
    return Measure("occupancy", bases, sampled)


def root_of_squares(gaps: jax.Array, weights: Any, scale: Any, floor: Any = 0.0) -> jax.Array:
    # In units of the scale, the squares cannot overflow before the run counts as diverged.
    # Beside a huge penalty, those of ordinary gaps would underflow, so the unit is then smaller.
    scale = jnp.where(scale > _HUGE, scale * (1 / _HUGE), scale)
    gaps = gaps * (1 / scale)
    return scale * safe_root((weights * gaps * gaps).sum() + (floor / scale) ** 2)


def _root_mean_square(numbers: Any, learner: Any, state: Any, hyper: Hyper, scale: Any) -> Any:
    values, weights = numbers
    return root_of_squares(learner.values(state, hyper) - values, weights, scale)


def _largest(numbers: Any, learner: Any, state: Any, hyper: Hyper, scale: Any) -> Any:
    values, seen = numbers
    return (seen * jnp.abs(learner.values(state, hyper) - values)).max()


def _within_span(numbers: Any, learner: Any, state: Any, hyper: Hyper, scale: Any) -> Any:
    """An error that is the length of an affine function of the weights."""
    features, target, floor = numbers
    gaps = learner.with_feature_table(features).values(state, hyper) - target
    return root_of_squares(gaps, 1.0, scale, floor)


@in_float64
def _values_in_the_limit(problem: Problem, learner: Any, hyper: Hyper, max_steps: int) -> jax.Array:
    """Read out before any rounding, as the weights of nearly dependent features cancel."""
    state = learner.init()._replace(weights=exact.fixed_point(problem, learner, hyper, max_steps))
    if getattr(learner, "expected_reward", ()) is None:  # it learns that too
        state = state._replace(extra=(mean_rewards(problem), None))
    return learner.values(state, hyper)


@in_float64
def _bellman(problem: Problem, features: Any, gamma: Any, distribution: jax.Array) -> Prepared:
    reward = mean_rewards(problem)
    if features is not None:
        features = jnp.asarray(features, float)
        coordinates = theory.orthonormal(features, distribution).T * distribution
        drop = features - gamma * following(problem, features)
        return Prepared((coordinates @ drop, coordinates @ reward, jnp.zeros(())), _within_span)
    state, _, next_state, *_, terminated = problem.outcomes
    moves: Any = state, next_state, outcome_chances(problem) * ~terminated
    if is_dense(problem):
        moves = exact.chain(problem) * ~problem.terminal
    return Prepared((moves, reward, distribution), _residual)


def _residual(numbers: Any, learner: Any, state: Any, hyper: Hyper, scale: Any) -> Any:
    (moves, reward, weights), values = numbers, learner.values(state, hyper)
    if isinstance(moves, tuple):
        ahead = jax.ops.segment_sum(moves[2] * values[moves[1]], moves[0], len(values))
    else:
        ahead = moves @ values
    return root_of_squares(reward + hyper.gamma * ahead - values, weights, scale)


@in_float64
def _occupancy(
    problem: Problem, learner: Any, gamma: Any, distribution: jax.Array, bases: Bases | None
) -> Prepared:
    solve = exact.successor_representation if type(learner) is SuccessorTable else exact.occupancy
    truth = jnp.where(problem.reachable[:, None], solve(problem, gamma), 0)
    if isinstance(learner, OccupancyTable) or bases is None:
        return Prepared((truth, distribution), _between_matrices)
    # Each entry of M is a state of a larger problem, on which the bases are features.
    features, weights = bases.matrices().reshape(-1, truth.size).T, distribution.repeat(len(truth))
    basis = theory.orthonormal(features, weights)
    inside = (basis.T * weights) @ truth.ravel()
    floor = root_of_squares(basis @ inside - truth.ravel(), weights, 1.0)
    return Prepared(((1 - gamma) * (basis.T * weights) @ features, inside, floor), _within_span)


def _between_matrices(numbers: Any, learner: Any, state: Any, hyper: Hyper, scale: Any) -> Any:
    truth, weights = numbers
    return root_of_squares(state.weights - truth, weights[:, None], 1.0)


@dataclass(frozen=True)
class _Own:
    function: Callable[..., Any]

    def __call__(self, values: Any, learner: Any, state: Any, hyper: Hyper, scale: Any) -> Any:
        return own_error(self.function, learner, state, hyper, values)


def own_error(
    function: Callable[..., Any], learner: Any, state: Any, hyper: Any, values: Any
) -> Any:
    if acts(learner):
        state, values = state.learned, values.reshape(-1, learner.original.actions)
    return own_number("error", function, learner, state, hyper, values)


def own_number(name: str, function: Callable[..., Any], learner: Any, *args: Any) -> jax.Array:
    """The one number that a user's function gives for a learner."""
    try:
        found = isolated(function, getattr(learner, "original", learner), *args)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise ValueError(f"{name} cannot be traced; write it with jax.numpy") from error
    checks.require_shape(f"the {name}", found, (), "one number")
    return jnp.asarray(found, float)
