"""A problem: a flat list of outcomes, a policy and a start distribution."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dualtd_jax.core import checks, pytrees
from dualtd_jax.problems import dense, pairs, policies, sparse, stacking, toy_text
from dualtd_jax.problems.alias import AliasTable
from dualtd_jax.problems.hidden import with_hidden_row
from dualtd_jax.problems.labels import Labels, label_of
from dualtd_jax.problems.outcomes import Outcomes, read_outcomes
from dualtd_jax.problems.reachability import endless, reachable


@pytrees.register
@dataclass(frozen=True, eq=False, repr=False)
class Problem:
    """A Markov decision process and the policy whose values are wanted.

    Build one with a `from_` method, `load_problem` or `dualtd_jax.problems`. Its numbers are kept
    in float64 on the host and take JAX's precision when they are used. The fields after `terminal`
    follow from the others, so use `with_policy` in place of changing one.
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
    hidden: bool = field(default=False, metadata=pytrees.STATIC)  # the last state is not the user's
    labels: Labels = field(default=Labels(), metadata=pytrees.UNSEEN)

    @property
    def states(self) -> int:
        return self.policy.shape[-2]

    @property
    def actions(self) -> int:
        return self.policy.shape[-1]

    @property
    def state_labels(self) -> np.ndarray:
        """Each state's name, or its number. A hidden state has none."""
        given = self.labels.states
        return np.arange(self.states - self.hidden) if given is None else given

    @property
    def action_labels(self) -> np.ndarray:
        return np.arange(self.actions) if self.labels.actions is None else self.labels.actions

    @property
    def positions(self) -> np.ndarray | None:
        """Each labelled state's row and column on a map, if the problem has one."""
        return self.labels.positions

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
        available: Any = None,
    ) -> "Problem":
        """Check arrays and build a problem from them.

        Args:
          transitions: the probability of each next state, with axes as in `layout`, or a list of
            SciPy sparse matrices, one per action.
          rewards: (S,) for leaving a state, (S, A), or shaped like `transitions`, with 1 for any
            axis that they do not depend on: (1, 1, S) is paid on entering a state. −inf marks an
            action that is not available.
          policy: (S, A), the policy to evaluate, or (S,), an action per state. Default: uniform.
          layout: the axes of `transitions`: State, Action and Next state, in any order.
          initial: (S,), where episodes start. Default: uniform over non-terminal states.
          terminal: (S,), a boolean mask. These states absorb and pay nothing, so a reward for
            reaching one belongs to the steps that enter it.
          behavior: (S, A), the policy that is sampled, when it differs from `policy`.
          available: (S, A), a boolean mask of the actions that each state offers. Default: all.

        >>> Problem.from_arrays([[[0, 1]], [[1, 0]]], rewards=[1, 0])
        Problem(states=2, actions=1)
        """
        if sparse.is_listed(transitions):
            *listed, terminal = sparse.read_model(transitions, rewards, layout, terminal, available)
            outcomes, terminal, actions, _ = read_outcomes(
                listed, terminal, actions=len(transitions)
            )
        else:
            columns, terminal, actions = dense.read_model(
                transitions, rewards, layout, terminal, available
            )
            outcomes = Outcomes(*columns)
        return cls._assemble(outcomes, terminal, actions, policy, behavior, initial)

    @classmethod
    def from_outcomes(
        cls,
        state: Any,
        action: Any,
        next_state: Any,
        probability: Any,
        reward: Any,
        terminated: Any = False,
        *,
        policy: Any = None,
        initial: Any = None,
        terminal: Any = None,
        behavior: Any = None,
        state_labels: Any = None,
        action_labels: Any = None,
    ) -> "Problem":
        """Build a problem from a list of everything that can happen in one step, in any order.

        Each of the first six arguments has an entry per outcome, or is one number for all. A state
        offers the actions that are listed for it, except those that may pay −inf. A terminating
        outcome makes its next state terminal or, if episodes also go on from there, leads to a
        hidden state that comes last. The other arguments are those of `from_arrays` and
        `with_labels`.

        >>> Problem.from_outcomes([0, 0], 0, [0, 1], 0.5, reward=-1, terminated=[False, True])
        Problem(states=2, actions=1)
        """
        labels = Labels.of(state_labels, action_labels)
        columns = state, action, next_state, probability, reward, terminated
        outcomes, terminal, actions, hidden = read_outcomes(columns, terminal, initial, labels)
        return cls._assemble(outcomes, terminal, actions, policy, behavior, initial, hidden, labels)

    @classmethod
    def from_gymnasium(
        cls, env: Any, policy: Any = None, behavior: Any = None, initial: Any = None
    ) -> "Problem":
        """The model of a toy-text environment, with its terminations and start distribution.

        Args:
          initial: (S,), where episodes start. Default: the environment's `initial_state_distrib`
            or `isd`.
        """
        columns, positions = toy_text.read_model(env)
        initial = toy_text.read_start(env) if initial is None else initial
        problem = cls.from_outcomes(*columns, policy=policy, initial=initial, behavior=behavior)
        return problem.with_labels(positions=positions)

    def with_policy(
        self, policy: Any = None, behavior: Any = None, initial: Any = None
    ) -> "Problem":
        """The same process with another policy, behaviour or start. What is None stays."""
        both = (policy, self.policy), (behavior, self.behavior), (initial, self.initial)
        policy, behavior, initial = (old if new is None else new for new, old in both)
        process = self.outcomes, self.terminal, self.actions
        return self._assemble(*process, policy, behavior, initial, self.hidden, self.labels)

    def with_labels(
        self, states: Any = None, actions: Any = None, positions: Any = None
    ) -> "Problem":
        """The problem with names for its outputs, and each state's row and column on a map."""
        given = Labels.of(states, actions, positions)
        given.require_sizes(self.states - self.hidden, self.actions)
        both = zip(given, self.labels, strict=True)
        return replace(self, labels=Labels(*(old if new is None else new for new, old in both)))

    def over_pairs(self) -> "Problem":
        """The chain PΠ, whose state s·A + a is a state and an action, for bases of dual control.

        Its values are q, and its M is H. A pair whose action is not offered is terminal.

        >>> Problem.from_arrays([[[0, 1], [1, 0]], [[1, 0], [0, 1]]], rewards=[1, 0]).over_pairs()
        Problem(states=4, actions=1)
        """
        return pairs.over_pairs(self)

    @classmethod
    def stack(cls, problems: Sequence["Problem"]) -> "Problem":
        """Problems with the same states and actions, along a first axis for `jax.vmap` to map."""
        for problem in (problems := list(problems)):
            require_problem(problem)
        return stacking.stacked(problems)

    @classmethod
    def _assemble(
        cls,
        outcomes: Outcomes,
        terminal: np.ndarray,
        actions: int,
        policy: Any = None,
        behavior: Any = None,
        initial: Any = None,
        hidden: bool = False,
        labels: Labels = Labels(),  # noqa: B008
    ) -> "Problem":
        offered = np.zeros((len(terminal), actions), bool)
        offered[outcomes.state, outcomes.action] = True
        choices = policies.Choices(offered, terminal, hidden, labels)
        policy, initial = choices.policy("policy", policy), choices.initial(initial)
        if behavior is not None:
            behavior = choices.policy("behavior", behavior)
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
        return cls(
            outcomes,
            policy,
            behavior,
            initial,
            terminal,
            expected_reward=np.bincount(state, target_chance * outcomes.reward),
            reachable=reachable(initial > 0, state[possible], next_state[possible]),
            endless=endless(terminal, state[taken], next_state[taken]),
            outcome_sampler=AliasTable.build(
                np.where(terminal[state], -1, state), sampled_chance, len(initial)
            ),
            start_sampler=AliasTable.build(np.zeros(len(initial), int), initial, 1),
            hidden=hidden,
            labels=labels,
        )

    def padded(self, rows: Any) -> Any:
        """`rows` with one for the hidden state, if that is all that it lacks."""
        return with_hidden_row(rows, self.states, self.hidden)

    def check_discount(self, gamma: Any) -> None:
        """Refuse γ=1 where the values would be sums without an end."""
        if checks.is_traced((gamma, self)) or np.all(np.asarray(gamma) < 1):
            return
        stuck = np.flatnonzero(self.reachable & self.endless)
        if len(stuck):
            raise ValueError(
                "gamma is 1, but an episode may never terminate from state "
                f"{label_of(self.labels.states, stuck[0])}; "
                "use gamma below 1, or mark terminal states that the policy is sure to reach"
            )


def require_problem(problem: Any) -> None:
    if not isinstance(problem, Problem):
        raise ValueError(
            f"problem is a {type(problem).__name__}; build one with dtd.Problem.from_arrays, "
            "or take one from dtd.problems"
        )
    if np.ndim(problem.terminal) != 1:
        raise ValueError("problem is a stack of them; map over it with jax.vmap")
