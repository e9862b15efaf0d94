"""A problem: a flat list of outcomes, a policy and a start distribution."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dualtd_jax import checks, pytrees
from dualtd_jax.problems import dense
from dualtd_jax.problems.alias import AliasTable
from dualtd_jax.problems.reachability import reachable


class Outcomes(NamedTuple):
    """Everything that can happen in one step, ordered by state. Each field is (outcomes,)."""

    state: Any
    action: Any
    next_state: Any
    probability: Any  # given the state and the action
    reward: Any
    terminated: Any


@pytrees.register
@dataclass(frozen=True, eq=False, repr=False)
class Problem:
    """A Markov decision process and the policy whose values are wanted.

    Build one with `from_arrays` or from `dualtd_jax.problems`. Its numbers are kept in float64 on
    the host and take JAX's precision when they are used. The last five fields follow from the
    others, so build a new problem in place of changing a field.
    """

    outcomes: Outcomes
    policy: Any  # (S, A)
    behavior: Any  # (S, A), or None when `policy` itself is sampled
    initial: Any  # (S,)
    terminal: Any  # (S,); these states absorb and pay nothing
    expected_reward: Any  # (S,), the paper's Πr
    reachable: Any  # (S,); whether sampling can visit the state
    endless: Any  # (S,); whether `policy` may never terminate from the state
    outcome_sampler: AliasTable  # a row per state, empty for a terminal one
    start_sampler: AliasTable

    @property
    def states(self) -> int:
        return self.policy.shape[-2]

    @property
    def actions(self) -> int:
        return self.policy.shape[-1]

    def __repr__(self) -> str:
        return f"Problem(states={self.states}, actions={self.actions})"

    @classmethod
    def from_arrays(
        cls,
        transitions: Any,
        rewards: Any,
        policy: Any = None,
        layout: str = "SAN",
        initial: Any = None,
        terminal: Any = None,
        behavior: Any = None,
    ) -> "Problem":
        """Check dense arrays and build a problem from them.

        Args:
          transitions: the probability of each next state, with axes as in `layout`.
          rewards: (S,) for leaving a state, (S, A), or shaped like `transitions`.
          policy: (S, A), the policy to evaluate. Default: uniform.
          layout: the axes of `transitions`: State, Action and Next state, in any order.
          initial: (S,), where episodes start. Default: uniform over non-terminal states.
          terminal: (S,), a boolean mask. Whatever the other arrays say of these states is ignored.
          behavior: (S, A), the policy that is sampled, when it differs from `policy`.

        >>> Problem.from_arrays([[[0, 1]], [[1, 0]]], rewards=[1, 0])
        Problem(states=2, actions=1)
        """
        transitions, rewards, terminal = dense.read_model(transitions, rewards, layout, terminal)
        state, action, next_state = where = np.nonzero(transitions)
        outcomes = Outcomes(
            state.astype(np.int32),
            action.astype(np.int32),
            next_state.astype(np.int32),
            transitions[where],
            rewards[where],
            terminal[next_state],
        )
        actions = transitions.shape[1]
        policy = dense.read_policy("policy", policy, terminal, actions)
        if behavior is not None:
            behavior = dense.read_policy("behavior", behavior, terminal, actions)
        return cls._assemble(
            outcomes, policy, behavior, dense.read_initial(initial, terminal), terminal
        )

    @classmethod
    def _assemble(
        cls,
        outcomes: Outcomes,
        policy: np.ndarray,
        behavior: np.ndarray | None,
        initial: np.ndarray,
        terminal: np.ndarray,
    ) -> "Problem":
        sampled = policy if behavior is None else behavior
        checks.require(
            (sampled > 0) | (policy == 0),
            "behavior",
            sampled,
            "policy takes that action in that state, so give it a positive probability",
        )
        state, next_state = outcomes.state, outcomes.next_state
        target_chance = policy[state, outcomes.action] * outcomes.probability
        sampled_chance = sampled[state, outcomes.action] * outcomes.probability

        taken, possible = target_chance > 0, sampled_chance > 0
        can_end = reachable(terminal, next_state[taken], state[taken])
        return cls(
            outcomes,
            policy,
            behavior,
            initial,
            terminal,
            expected_reward=np.bincount(state, target_chance * outcomes.reward),
            reachable=reachable(initial > 0, state[possible], next_state[possible]),
            endless=reachable(~can_end, next_state[taken], state[taken]),
            outcome_sampler=AliasTable.build(
                np.where(terminal[state], -1, state), sampled_chance, len(initial)
            ),
            start_sampler=AliasTable.build(np.zeros(len(initial), int), initial, 1),
        )

    def check_discount(self, gamma: Any) -> None:
        """Refuse γ=1 where the values would be sums without an end."""
        if checks.is_traced((gamma, self)) or np.all(np.asarray(gamma) < 1):
            return
        stuck = np.flatnonzero(self.reachable & self.endless)
        if len(stuck):
            raise ValueError(
                f"gamma is 1, but an episode may never terminate from state {stuck[0]}; "
                "use gamma below 1, or mark terminal states that the policy is sure to reach"
            )


def require_problem(problem: Any) -> None:
    if not isinstance(problem, Problem):
        raise ValueError(
            f"problem is a {type(problem).__name__}; build one with dtd.Problem.from_arrays, "
            "or take one from dtd.problems"
        )
