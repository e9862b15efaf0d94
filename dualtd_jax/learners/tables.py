"""Learners with a row per state: the paper's Ov and OM."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from numpy.typing import ArrayLike

from dualtd_jax.core import checks, pytrees
from dualtd_jax.core.bits import Words
from dualtd_jax.core.hyper import Hyper, check_dual_discount
from dualtd_jax.core.labelled import labels_of
from dualtd_jax.core.transition import Transition
from dualtd_jax.core.types import Flag, Index, Scalar
from dualtd_jax.core.vectors import Sparse, dot, largest_size, row, rows, when, with_row
from dualtd_jax.core.xla import materialize
from dualtd_jax.learners.contract import DIVERGENCE_FACTOR
from dualtd_jax.learners.incremental import Incremental, Optimizer, Schedule
from dualtd_jax.learners.options import Options, as_built, shared_options
from dualtd_jax.learners.state import LearnerState
from dualtd_jax.problems import Problem
from dualtd_jax.problems.hidden import with_hidden_row
from dualtd_jax.rules.rule import Rule
from dualtd_jax.sources.log import Log
from dualtd_jax.sources.validation import checked_entry

MOST_DUAL_STATES = 30_000  # M then takes 3.6 GB in float32


def tabular_td(
    problem: Problem | Log | int,
    *,
    schedule: Schedule | None = None,
    rule: Rule | None = None,
    optimizer: Optimizer | None = None,
    weights: ArrayLike | None = None,
) -> "ValueTable":
    """Learn v, a value per state (equation 1, with traces when λ > 0).

    Args:
      problem: a problem, a log, or a number of states.
      schedule: an optax schedule, which multiplies the step size. It counts updates from 0.
      rule: the update rule. Default: TD(λ).
      optimizer: an optax optimiser in place of the plain step. A step size multiplies its updates.
      weights: where to start, (S,). Default: 0.

    >>> learner, hyper = tabular_td(2), Hyper(gamma=0.9, step_size=0.5)
    >>> state = learner.update(learner.init(), Transition(0, reward=1, next_state=1), hyper)
    >>> learner.values(state, hyper).tolist()
    [0.5, 0.0]
    """
    options = shared_options(weights, rule, schedule, optimizer)
    return as_built(ValueTable(*options, _state_count(problem), labels=labels_of(problem)))


def dual_tabular_td(
    problem: Problem | Log | int,
    *,
    schedule: Schedule | None = None,
    rule: Rule | None = None,
    optimizer: Optimizer | None = None,
    weights: ArrayLike | None = None,
) -> "OccupancyTable":
    """Learn M, a distribution of discounted visits per state (equation 3).

    Its values are MΠr/(1−γ). A problem supplies Πr; given a log or a number, the learner
    averages the rewards that it sees. M starts uniform, with terminal states absorbing. The
    other arguments are those of `tabular_td`.

    >>> learner, hyper = dual_tabular_td(2), Hyper(gamma=0.5, step_size=1.0)
    >>> state = learner.update(learner.init(), Transition(0, reward=1, next_state=1), hyper)
    >>> state.weights.tolist()
    [[0.75, 0.25], [0.5, 0.5]]
    """
    return _matrix_table(
        OccupancyTable, problem, shared_options(weights, rule, schedule, optimizer)
    )


def successor_td(
    problem: Problem | Log | int,
    *,
    schedule: Schedule | None = None,
    rule: Rule | None = None,
    optimizer: Optimizer | None = None,
    weights: ArrayLike | None = None,
) -> "OccupancyTable":
    """Learn the successor representation Ψ (Dayan 1993), which is M on the scale of visits.

    It starts from the identity, its values are ΨΠr, and γ may be 1 where episodes terminate. The
    arguments are those of `dual_tabular_td`.

    >>> learner, hyper = successor_td(2), Hyper(gamma=0.5, step_size=1.0)
    >>> state = learner.update(learner.init(), Transition(0, reward=1, next_state=1), hyper)
    >>> state.weights.tolist()
    [[1.0, 0.5], [0.0, 1.0]]
    """
    return _matrix_table(
        SuccessorTable, problem, shared_options(weights, rule, schedule, optimizer)
    )


def require_matrix_fits(rows: int, what: str = "states") -> None:
    if rows > MOST_DUAL_STATES:
        raise ValueError(
            f"problem has {rows:,} {what}, and a dual table would have the square of that; "
            f"use bases or a primal table above {MOST_DUAL_STATES:,}"
        )


def _matrix_table(
    kind: type["OccupancyTable"], problem: Problem | Log | int, options: Options
) -> "OccupancyTable":
    require_matrix_fits(states := _state_count(problem))
    known = (
        (problem.expected_reward, problem.terminal)
        if isinstance(problem, Problem)
        else (None, None)
    )
    hidden = getattr(problem, "hidden", False)
    return as_built(kind(*options, states, *known, labels=labels_of(problem), hidden=hidden))


def _state_count(problem: Problem | Log | int) -> int:
    if isinstance(problem, Problem):
        return problem.states
    if isinstance(problem, Log):
        return problem.states or len(problem.state_labels)  # this raises if a log has no states
    return checks.whole_number("the number of states", problem)


@pytrees.register
@dataclass(frozen=True, eq=False, repr=False)
class ValueTable(Incremental):
    states: int = field(metadata=pytrees.STATIC)
    labels: Any = field(default=None, kw_only=True, metadata=pytrees.UNSEEN)

    is_tabular = has_exact_limit = True
    stored_name = "ValueTable"

    def stored_attributes(self) -> dict[str, object]:
        return {"states": self.states}

    def initial_weights(self, observation: object, bits: Words) -> jax.Array:
        return jnp.zeros(self.states)

    def linearize(self, weights: jax.Array, observation: Index) -> tuple[jax.Array, Sparse]:
        features = self._features(observation)
        return dot(features, weights), features

    def active_features(self) -> Sparse:
        return Sparse(self.states, ((0, 0.0),))

    def state_count(self) -> int:
        return self.states

    def check_log(self, log: Log) -> None:
        log.require_labels(self.labels)

    def values(self, state: LearnerState, hyper: Hyper) -> jax.Array:
        return self.read_out(state.weights, state, hyper)

    def value(self, state: LearnerState, observation: Index, hyper: Hyper) -> jax.Array:
        return self.read_out(checked_entry(state.weights, observation), state, hyper)

    def block_values(
        self, state: LearnerState, first: Index, count: int, hyper: Hyper
    ) -> jax.Array:
        return self.read_out(rows(state.weights, first, count), state, hyper)

    def magnitude(self, state: LearnerState, hyper: Hyper) -> jax.Array:
        return largest_size(state.weights, state.peak_error / 2)

    def _weights_like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.states,) * (2 if self.learns_matrix else 1), float)

    def _features(self, observation: Index) -> Sparse:
        return Sparse.unit(self.states, observation)


@pytrees.register
@dataclass(frozen=True, eq=False, repr=False)
class OccupancyTable(ValueTable):
    """The tabular dual form, equation 3: M(s,·) ← M(s,·) + α[(1−γ)e_s + γM(s′,·) − M(s,·)].

    Without a problem, `state.extra` holds each state's mean reward and its sum of ratios.
    """

    expected_reward: Any
    terminal: Any
    hidden: bool = field(default=False, kw_only=True, metadata=pytrees.UNSEEN)

    is_dual = learns_matrix = True
    stored_name = "OccupancyTable"

    def stored_attributes(self) -> dict[str, object]:
        known = {"expected_reward": self.expected_reward, "terminal": self.terminal}
        return super().stored_attributes() | known

    def check_discount(self, hyper: Hyper) -> None:
        check_dual_discount(hyper.gamma)

    @property
    def learns_model(self) -> bool:
        return self.expected_reward is None

    def visit(self, hyper: Hyper) -> jax.Array | float:
        """What one visit adds to its state's entry."""
        return 1 - hyper.gamma

    def revalue(self, state: LearnerState, reward: ArrayLike, hyper: Hyper) -> jax.Array:
        """The values of another reward per state, (S,), or of each column of one, (S, n)."""
        self.check_discount(hyper)
        reward = with_hidden_row(reward, self.states, self.hidden)
        reward, terminal = checks.per_state("reward", reward, self.states), self.terminal
        if terminal is None:  # then take the states that it has seen to be absorbing
            left = state.extra[1] > 0
            terminal = left.any() & ~left & (state.weights.diagonal() == 1)
        reward = jnp.where(terminal, 0, reward.T).T
        return jnp.matmul(state.weights, reward, precision="highest") / self.visit(hyper)

    def magnitude(self, state: LearnerState, hyper: Hyper) -> jax.Array:
        # The matrix can blow up in directions that the rewards do not show.
        bounded = super().magnitude(state, hyper) <= DIVERGENCE_FACTOR * self._row_sum(hyper)
        return jnp.where(bounded, largest_size(self.values(state, hyper)), jnp.inf)

    def read_out(self, estimate: jax.Array, state: LearnerState, hyper: Hyper) -> jax.Array:
        self.check_discount(hyper)
        reward = state.extra[0] if self.learns_model else self.expected_reward
        total = jnp.matmul(estimate, jnp.asarray(reward, estimate.dtype), precision="highest")
        return total / self.visit(hyper)

    def _row_sum(self, hyper: Hyper) -> Scalar:
        """The largest sum of a row of the exact matrix."""
        return 1

    def initial_weights(self, observation: object, bits: Words) -> jax.Array:
        absorbing = False if self.terminal is None else self.terminal[:, None]
        return jnp.where(absorbing, jnp.eye(self.states), 1 / self.states)

    def signal(self, state: LearnerState, step: Transition, hyper: Hyper) -> jax.Array:
        # The terminal state's row is e_T, so a step that does not bootstrap still adds γe_T.
        visit = self.visit(hyper) * self._features(step.state).dense()
        end = self._features(step.next_state)
        return when(self._absorbed(state, step), lambda x: x + hyper.gamma * end.dense(), visit)

    def _absorbed(self, state: LearnerState, step: Transition) -> Flag:
        """Whether the step ends in a terminal state. A log may name an ordinary one instead."""
        if step.terminated is False:
            return False
        if self.terminal is not None:
            return step.terminated & row(jnp.asarray(self.terminal), step.next_state)
        never_left = (row(state.extra[1], step.next_state) == 0) & (step.next_state != step.state)
        return step.terminated & never_left

    def initial_extra(self, weights: jax.Array) -> Any:
        return (jnp.zeros(self.states), jnp.zeros(self.states)) if self.learns_model else None

    def constrain(self, state: LearnerState, step: Transition) -> LearnerState:
        """Without a problem, update the mean reward, and make a terminal state's row absorbing."""
        if not self.learns_model:
            return state

        def average(sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            mean, total = sums[0], sums[1] + step.ratio
            return mean + step.ratio / jnp.where(total > 0, total, 1) * (step.reward - mean), total

        def absorb(_: jax.Array) -> jax.Array:
            return self._features(step.next_state).dense()

        sums = when(step.valid, average, tuple(row(table, step.state) for table in state.extra))
        extra = jax.tree.map(lambda table, new: with_row(table, step.state, new), state.extra, sums)
        state = state._replace(extra=extra)
        if (absorbed := step.valid & self._absorbed(state, step)) is False:
            return state
        end_row = materialize(when(absorbed, absorb, row(state.weights, step.next_state)))
        return state._replace(weights=with_row(state.weights, step.next_state, end_row))


@pytrees.register
@dataclass(frozen=True, eq=False, repr=False)
class SuccessorTable(OccupancyTable):
    is_dual = False
    stored_name = "SuccessorTable"

    def check_discount(self, hyper: Hyper) -> None:
        pass

    def visit(self, hyper: Hyper) -> jax.Array | float:
        return 1.0

    def _row_sum(self, hyper: Hyper) -> Scalar:
        return 1 / jnp.maximum(1 - hyper.gamma, 1 / DIVERGENCE_FACTOR)

    def initial_weights(self, observation: object, bits: Words) -> jax.Array:
        return jnp.eye(self.states)
