"""Bases built from the Markov chain of a problem, or from the chain estimated from a log."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import ArrayLike

from dualtd_jax.bases.contract import Bases
from dualtd_jax.core import checks, pytrees
from dualtd_jax.core.hyper import check_dual_discount, check_unit_interval
from dualtd_jax.core.types import Array, Scalar
from dualtd_jax.exact.solutions import discounted_sum, outcome_chances, state_distribution
from dualtd_jax.features import group_numbers
from dualtd_jax.problems.problem import Problem
from dualtd_jax.sources.log import Log
from dualtd_jax.sources.model import model_of

MOST_POWER = 10**6
MOST_GROUPS = 10_000


def discounts(source: Problem | Log, gammas: ArrayLike) -> Bases:
    """A basis for each of `gammas`: the target policy's occupancy matrix M at that discount.

    >>> loop = Problem.from_arrays([[[0, 1]], [[1, 0]]], rewards=[3, 0])
    >>> discounts(loop, [0, 0.5]).apply([3, 0]).tolist()
    [[3.0, 2.0], [0.0, 1.0]]
    """
    model, states = model_of(source)
    return _Occupancies(model, states, checked_discounts("gammas", listed("gammas", gammas)), None)


def policies(source: Problem | Log, policies: Iterable[ArrayLike], gamma: Scalar) -> Bases:
    """A basis for each of `policies`, (k, S, A): its occupancy matrix M at the discount `gamma`.

    A log must have its actions. Each policy is then restricted to the actions seen in each state.
    """
    model, states = model_of(source)
    if isinstance(source, Log):
        if source.steps.action is None:
            raise ValueError("the log has no actions, so it says nothing of other policies")
        policies = [_among_seen(model, states, policy) for policy in policies]
    # Each policy is also passed as the behaviour policy, since nothing here is sampled.
    checked = [model.with_policy(policy, policy).policy for policy in policies]
    if not checked:
        raise ValueError("policies is empty; pass at least one")
    checks.require_shape("gamma", gamma, (), "one number")
    gammas = (jnp if checks.is_traced(gamma) else np).full(len(checked), gamma)
    return _Occupancies(model, states, checked_discounts("gamma", gammas), np.stack(checked))


def powers(source: Problem | Log, exponents: ArrayLike = (0, 2, 5, 12, 30)) -> Bases:
    """A basis for each n in `exponents`: the n-step transition matrix (ΠP)ⁿ."""
    numbers = listed("exponents", exponents)
    steps = tuple(checks.whole_number("exponents", n, 0, MOST_POWER) for n in numbers)
    return _Powers(*model_of(source), steps)


def aggregation(
    source: Problem | Log, partitions: Sequence[ArrayLike] | np.ndarray, gamma: Scalar = 0.0
) -> Bases:
    """A basis for each partition of the states: the occupancy matrix M of the aggregated chain.

    A group's occupancy is divided among its states in proportion to their visits. With `gamma` 0, a
    state's row is just that distribution over its own group. Each terminal state is its own group.

    Args:
      partitions: a list of partitions, each given like `groups` in `features.aggregation`.
    """
    model, states = model_of(source)
    if not isinstance(partitions, list | tuple | np.ndarray) or not len(partitions):
        raise ValueError(f"partitions is {partitions!r}; pass a list with an entry for each basis")
    if checks.is_traced(model) or (np.shape(partitions[0]) == () and len(partitions) == states > 2):
        raise ValueError("partitions must be a list of them, for a problem that is not traced")
    partitions = [model.padded(x) if states == model.states else x for x in partitions]
    groups = np.stack([group_numbers(x, model.terminal[:states]) for x in partitions])
    groups = np.pad(groups, ((0, 0), (0, model.states - states)))
    groups = np.where(model.terminal, -1 - np.arange(model.states), groups)
    groups = np.stack([np.unique(row, return_inverse=True)[1] for row in groups])
    if (count := int(groups.max()) + 1) > MOST_GROUPS:
        raise ValueError(f"a partition has {count:,} groups; use at most {MOST_GROUPS:,}")
    checks.require_shape("gamma", gamma, (), "one number")
    # An estimated model's start distribution is the log's visits. The 1e-20 makes a group that was
    # never visited uniform.
    visits = model.initial if isinstance(source, Log) else state_distribution(model)
    return _Aggregated(
        model, states, groups, visits + 1e-20, checked_discounts("gamma", gamma), count
    )


def listed(name: str, values: ArrayLike) -> Any:
    """Check for a non-empty list of finite numbers, one per basis."""
    values = checks.finite_array(name, values)
    if values.ndim != 1 or not values.size:
        raise ValueError(f"{name} has shape {values.shape}; pass a list with an entry per basis")
    return values


def checked_discounts(name: str, gammas: ArrayLike) -> Any:
    check_unit_interval(name, gammas)
    check_dual_discount(gammas)
    return checks.finite_array(name, gammas)


def _among_seen(model: Problem, states: int, policy: ArrayLike) -> np.ndarray:
    """Restrict a policy to the actions seen in each state, or make it uniform over them."""
    policy = checks.real_array("policies", policy)
    if policy.ndim != 2 or len(policy) != states or policy.shape[1] < model.actions:
        checks.require_shape("a policy", policy, (states, model.actions), "a row per state")
    seen = np.zeros(model.policy.shape)
    seen[model.outcomes.state, model.outcomes.action] = 1
    kept = seen[:states] * checks.distributions("a policy", policy)[:, : model.actions]
    kept = np.where(kept.any(1, keepdims=True), kept, seen[:states])
    return kept / kept.sum(1, keepdims=True)


def _one_step(problem: Problem, reward: jax.Array) -> jax.Array:
    """The expected reward of the next state, ΠP·reward, with terminal states absorbing."""
    state, _, next_state, *_ = problem.outcomes
    return jax.ops.segment_sum(outcome_chances(problem) * reward[next_state], state, problem.states)


@dataclass(frozen=True, eq=False)
class _ChainBases(Bases):
    problem: Problem
    size: int = field(metadata=pytrees.STATIC)  # the number of states, without a hidden one

    @property
    def states(self) -> int:
        return self.size

    @property
    def state_labels(self) -> np.ndarray | None:
        return self.problem.labels.states

    def _checked(self, reward: ArrayLike) -> Array:
        whole = self.size == self.problem.states
        return super()._checked(self.problem.padded(reward) if whole else reward)

    def _without_terminal(self, reward: Array) -> Array:
        return jnp.where(self.problem.terminal[: self.size], 0, reward)

    def _apply(self, reward: jax.Array) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            rows = self._products(jnp.pad(reward, (0, self.problem.states - self.size)))
        return rows[:, : self.size].T

    @abstractmethod
    def _products(self, reward: jax.Array) -> jax.Array:
        """Each basis times `reward`, (k, S), over all of the model's states."""


@pytrees.register
@dataclass(frozen=True, eq=False)
class _Occupancies(_ChainBases):
    gammas: Array  # (k,)
    policies: Array | None  # (k, S, A), or None for the problem's own

    def _products(self, reward: jax.Array) -> jax.Array:
        def product(basis: tuple[jax.Array, jax.Array | None]) -> jax.Array:
            gamma, policy = basis
            problem = self.problem if policy is None else replace(self.problem, policy=policy)
            ending = _one_step(problem, jnp.where(problem.terminal, reward, 0))
            live = discounted_sum(problem, gamma, ((1 - gamma) * reward + gamma * ending)[:, None])
            return jnp.where(problem.terminal, reward, live[:, 0])

        return lax.map(product, (self.gammas, self.policies))


@pytrees.register
@dataclass(frozen=True, eq=False)
class _Powers(_ChainBases):
    exponents: tuple[int, ...] = field(metadata=pytrees.STATIC)

    def _products(self, reward: jax.Array) -> jax.Array:
        products, taken = {}, 0
        for exponent in sorted(self.exponents):
            reward = lax.fori_loop(taken, exponent, lambda _, x: _one_step(self.problem, x), reward)
            products[exponent], taken = reward, exponent
        return jnp.stack([products[exponent] for exponent in self.exponents])


@pytrees.register
@dataclass(frozen=True, eq=False)
class _Aggregated(_ChainBases):
    groups: Array  # (k, S)
    visits: Array  # (S,)
    gamma: Scalar
    count: int = field(metadata=pytrees.STATIC)

    def _products(self, reward: jax.Array) -> jax.Array:
        state, _, next_state, *_ = self.problem.outcomes

        def product(group: jax.Array) -> jax.Array:
            share = self.visits / jax.ops.segment_sum(self.visits, group, self.count)[group]
            probability = share[state] * outcome_chances(self.problem)
            matrix = (
                jnp.zeros((self.count,) * 2).at[group[state], group[next_state]].add(probability)
            )
            rewards = (1 - self.gamma) * jax.ops.segment_sum(share * reward, group, self.count)
            return jnp.linalg.solve(jnp.eye(self.count) - self.gamma * matrix, rewards)[group]

        return lax.map(product, self.groups)
