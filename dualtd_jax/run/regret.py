"""The regret of a learner's greedy policy, in operations that kernels can hold."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dualtd_jax.core import checks
from dualtd_jax.core.hyper import Hyper
from dualtd_jax.core.types import PyTree, Scalar
from dualtd_jax.learners.agent import Agent
from dualtd_jax.problems import Problem

MOST_SUCCESSORS = 10**8  # pairs × the most outcomes that one of them has
_WIDEST_BAND = 128  # each run holds twice its square
_LEAST_STEPS, _MOST_STEPS = 1000, 10**6
_SETTLED = 1e-14
_LARGEST = 1e30  # which float32 can hold, as an infinite error would mean divergence

Carry = tuple[jax.Array, ...]


class Layout(NamedTuple):
    """The sizes of the regret's tables."""

    width: int | None  # the most outcomes of any pair, or None if the problem is traced
    band: int | None  # the furthest that a step goes in the states' order, or None if too far

    @classmethod
    def of(cls, problem: Problem) -> "Layout":
        width, band = None, problem.states - 1
        if not checks.is_traced(problem.outcomes.state):
            state, action, next_state = map(np.asarray, problem.outcomes[:3])
            width = int(np.bincount(state * problem.actions + action).max())
            band = int(
                np.abs(next_state - state)[~np.asarray(problem.outcomes.terminated)].max(initial=0)
            )
        return cls(width, band if band <= _WIDEST_BAND else None)


class Steps(NamedTuple):
    """What can follow each pair or, once a policy has chosen among them, each state."""

    successors: jax.Array  # (n, width)
    chances: jax.Array  # (n, width), of the outcomes that do not terminate
    ending: jax.Array  # (n,), the chance of the others
    gaps: jax.Array  # (n,), v*(s) − q*(s, a)

    def ahead(self, numbers: jax.Array) -> jax.Array:
        return numbers.at[self.successors].get(mode="clip")


class RegretNumbers(NamedTuple):
    steps: Steps
    initial: jax.Array
    stake: jax.Array  # what it costs never to terminate
    patience: jax.Array  # for how many steps such a policy's gaps count


def regret_numbers(
    problem: Problem,
    gamma: Scalar,
    optimal: jax.Array,
    finite: jax.Array,
    layout: Layout,
    steps: int,
) -> RegretNumbers:
    """Given q*, and the mask of the pairs that can be taken and where it is finite."""
    state, action, next_state, probability, reward, terminated = problem.outcomes
    pair, width = state * problem.actions + action, layout.width
    shape = len(optimal), width or problem.states
    if shape[0] * shape[1] > MOST_SUCCESSORS:
        raise ValueError(
            f"the regret needs a table of {shape[0]:,} × {shape[1]:,} outcomes; "
            f"above {MOST_SUCCESSORS:,}, choose another error"
        )
    at = pair, next_state if width is None else jnp.arange(len(pair)) - jnp.searchsorted(pair, pair)
    goes_on = finite[pair] & ~terminated
    successors = jnp.zeros(shape, jnp.uint32).at[at].max(next_state.astype(jnp.uint32))
    chances = jnp.zeros(shape).at[at].add(jnp.where(goes_on, probability, 0))
    ending = jnp.zeros(len(optimal)).at[pair].add(jnp.where(goes_on, 0, probability))

    largest_reward = jnp.where(finite[pair], jnp.abs(reward), 0).max()
    optimal, finite = (x.reshape(problem.policy.shape) for x in (optimal, finite))
    best = jnp.where(finite.any(1), jnp.where(finite, optimal, -jnp.inf).max(1), 0)
    # Undiscounted, going round for ever may have no gaps, so not terminating costs too.
    stake = jnp.where(gamma == 1, jnp.maximum(jnp.abs(best).max(), largest_reward), 0)
    gaps = jnp.where(finite, best[:, None] - optimal, stake * finite.any(1, keepdims=True))
    patience = jnp.int32(np.clip(steps, _LEAST_STEPS, _MOST_STEPS))
    table = Steps(successors, chances, ending, gaps.ravel())
    return RegretNumbers(table, jnp.asarray(problem.initial), stake, patience)


@dataclass(frozen=True)
class Regret:
    """v* less the greedy policy's value, as the discounted gaps v*(s) − q*(s, a) that it meets.

    Nothing cancels in that sum, so an optimal policy's is 0. It is added up step by step, and
    solved for by elimination if that has cost as much and has not settled.
    """

    band: int | None

    def __call__(
        self, numbers: RegretNumbers, agent: Agent, state: PyTree, hyper: Hyper, scale: Scalar
    ) -> jax.Array:
        table, initial, stake, patience = lax.stop_gradient(numbers)
        policy, gamma = agent.policy(state, hyper), lax.stop_gradient(hyper.gamma)
        pairs = jnp.arange(len(policy), dtype=jnp.int32) * (len(table.gaps) // len(policy)) + policy
        steps = Steps(*(x.at[pairs].get(mode="clip") for x in table))

        can_end = _leading_to(steps, (steps.ending > 0) | (gamma < 1))
        endless = _leading_to(steps, ~can_end)
        ends = ~(endless & (initial > 0)).any()
        ignored = endless & ends  # the start does not lead there
        steps = steps._replace(
            chances=gamma * steps.chances,
            ending=(1 - gamma) + gamma * steps.ending,
            gaps=jnp.where(ignored, 0, steps.gaps),
        )
        most = _MOST_STEPS
        if self.band is not None:
            most = max(_LEAST_STEPS, 2 * self.band**2 // steps.chances.shape[1])
        left = jnp.where(endless & ~ends, stake, 0)
        sums, settled = _summed(steps, left, jnp.where(ends, jnp.int32(most), patience))
        found = (initial * sums).sum()
        if self.band is None:
            return found
        unfinished = ends & ~settled
        return jnp.where(unfinished, _eliminated(steps, initial, self.band, unfinished), found)


def _leading_to(steps: Steps, marked: jax.Array) -> jax.Array:
    """The states from which the policy may reach a marked one."""

    def spread(carry: Carry) -> Carry:
        found, _ = carry
        new = jnp.maximum(found, jnp.where(steps.chances > 0, steps.ahead(found), 0).max(1))
        return new, (new != found).any()

    start: Carry = marked.astype(steps.chances.dtype), marked.any() & ~marked.all()
    return lax.while_loop(lambda x: x[1], spread, start)[0] > 0


def _summed(steps: Steps, left: jax.Array, most: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each state's gaps over at most `most` steps, plus what is `left`, and if they settled."""

    def back_up(carry: Carry) -> Carry:
        sums, count, _ = carry
        new = steps.gaps + (steps.chances * steps.ahead(sums)).sum(1)
        return new, count + 1, (jnp.abs(new - sums) > _SETTLED * new).any()

    start: Carry = left, jnp.int32(0), jnp.bool_(True)
    sums, _, moving = lax.while_loop(lambda x: x[2] & (x[1] < most), back_up, start)
    return sums, ~moving


def _eliminated(steps: Steps, initial: jax.Array, band: int, wanted: jax.Array) -> jax.Array:
    """The start's sum of gaps, by Gaussian elimination in the states' order, if it is `wanted`.

    A pivot is the sum of the chances of leaving its state, and not 1 less the chance of staying.
    So nothing is subtracted, and no horizon is too long. Only the band is held, in a window whose
    rows and columns are used in turn. Its last row is the start's, and its last two columns are
    the chance of ending and the gaps.
    """
    states, height, width = len(initial), band + 1, 2 * band + 1
    rows = jnp.arange(height + 1, dtype=jnp.int32)[:, None]
    columns = jnp.arange(width + 2, dtype=jnp.int32)

    def advance(carry: Carry) -> Carry:
        window, entering = carry
        successors, chances, ending, gaps, start = (
            x.at[entering].get(mode="clip") for x in (*steps, initial)
        )
        places = successors.astype(jnp.int32)[:, None] % width
        row = jnp.where(places == columns, chances[:, None], 0).sum(0)
        row = jnp.where(columns == width, ending, jnp.where(columns > width, gaps, row))
        real = entering < states
        window = jnp.where(rows == entering % height, jnp.where(real, row, 0), window)
        window += jnp.where(real & (rows == height) & (columns == entering % width), start, 0)

        # The state that entered `band` steps ago now has all the rows that lead to it.
        column = (entering + height) % width
        pivot = jnp.where(columns == column, 0, window[(entering + 1) % height])
        leaving = jnp.maximum(jnp.where(columns <= width, pivot, 0).sum(), 1 / _LARGEST)
        window += window[:, column][:, None] * jnp.minimum(pivot / leaving, _LARGEST)
        return jnp.where(columns == column, 0, jnp.minimum(window, _LARGEST)), entering + 1

    start: Carry = jnp.zeros((height + 1, width + 2), initial.dtype), jnp.int32(0)
    return lax.while_loop(lambda x: wanted & (x[1] < states + band), advance, start)[0][-1, -1]
