"""A control sweep's exact references: q*, and the values of the policies that its runs find."""

from functools import cached_property

import jax
import numpy as np
from jax import lax

from dualtd_jax.core.types import Array
from dualtd_jax.exact import control
from dualtd_jax.problems import Problem
from dualtd_jax.run.reference import optimal_reference
from dualtd_jax.sources.samplers import Sampler, sampler_of
from dualtd_jax.sweeps.truth import Truth

_POLICIES_AT_ONCE = 64


class OptimalTruth(Truth):
    """Its `values` and `distribution` are over pairs of a state and an action."""

    def __init__(self, problem: Problem, gammas: np.ndarray, max_steps: int) -> None:
        self.problem, self.gammas, self.max_steps = problem, np.sort(gammas), max_steps
        with jax.enable_x64(True):
            self._on_device = jax.device_put(problem)
            found = [optimal_reference(self._on_device, gamma) for gamma in self.gammas]
        stacked, self._best = jax.tree.map(lambda *x: np.stack(x, -1), *found)
        self.values, self._weights, self.scale, *_ = stacked
        control.require_bounded(self.values)
        self.distribution = self.distribution_at(0)
        self.horizon = 1 / np.maximum(1 - self.gammas, (self.gammas == 1) / max_steps)

    def distribution_at(self, place: int) -> np.ndarray:
        return self._weights[:, place]

    @cached_property
    def sampler(self) -> Sampler:
        return sampler_of(self.problem, acts=True)

    def slowness(self, features: Array, sizes: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """It follows the policy, which is not known in advance."""
        return np.full(len(self.gammas), np.inf)

    def steps_to_terminate(self, guess: float) -> float:
        return guess if self.problem.terminal.any() else np.inf

    def values_of_start(
        self, gamma: np.ndarray, actions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each discount, the values of its policies, (seeds, S), and the optimal value."""
        seeds, states = actions.shape[1:]
        found = self._policy_values(gamma.repeat(seeds), actions.reshape(-1, states))
        return found.reshape(-1, seeds), self._best[np.searchsorted(self.gammas, gamma), None]

    def _policy_values(self, gamma: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """The start's value for each discount and row of actions. Equal ones are solved once."""
        rows = np.column_stack([np.searchsorted(self.gammas, gamma).astype(np.int32), actions])
        as_bytes = np.ascontiguousarray(rows).view(f"V{rows.shape[1] * rows.itemsize}").ravel()
        _, firsts, which = np.unique(as_bytes, return_index=True, return_inverse=True)
        found = []
        with jax.enable_x64(True):
            for part in np.array_split(firsts, -(-len(firsts) // _POLICIES_AT_ONCE)):
                padded = np.resize(part, _POLICIES_AT_ONCE)
                values = _values(self._on_device, gamma[padded], actions[padded], len(part))
                found.append(np.asarray(values)[: len(part)])
        return np.concatenate(found)[which]


@jax.jit
def _values(problem: Problem, gammas: jax.Array, policies: jax.Array, count: int) -> jax.Array:
    def solve(at: jax.Array, found: jax.Array) -> jax.Array:
        return found.at[at].set(control.value_of_start(problem, gammas[at], policies[at]))

    return lax.fori_loop(0, count, solve, gammas)
