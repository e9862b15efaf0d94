"""`Problem`: a finite Markov decision process with a target policy and a start distribution."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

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
    """A finite Markov decision process (MDP), and the target policy to evaluate in it.

    Build one with a `from_` method, `load_problem` or `dualtd_jax.problems`. The model is stored as
    a flat list of outcomes, in float64 on the host, and is converted to JAX's precision when used.
    The fields after `terminal` are derived from the others, so call `with_policy` rather than
    replacing a field.
    """

    outcomes: Outcomes
    policy: Any  # (S, A)
    behavior: Any  # (S, A), or None when `policy` itself is sampled
    initial: Any  # (S,)
    terminal: Any  # (S,), a mask of the absorbing states, which have no reward
    expected_reward: Any  # (S,), the expected reward under `policy`: the paper's Πr
    reachable: Any  # (S,), a mask of the states that sampling can visit
    endless: Any  # (S,), a mask of the states from which `policy` may never terminate
    outcome_sampler: AliasTable  # a row per state, empty for a terminal one
    start_sampler: AliasTable
    # Whether a terminal state was added after the user's states.
    hidden: bool = field(default=False, metadata=pytrees.STATIC)
    labels: Labels = field(default=Labels(), metadata=pytrees.UNSEEN)

    @property
    def states(self) -> int:
        return self.policy.shape[-2]

    @property
    def actions(self) -> int:
        return self.policy.shape[-1]

    @property
    def state_labels(self) -> np.ndarray:
        """Each state's name, or its number if it has no name. The hidden state is left out."""
        given = self.labels.states
        return np.arange(self.states - self.hidden) if given is None else given

    @property
    def action_labels(self) -> np.ndarray:
        return np.arange(self.actions) if self.labels.actions is None else self.labels.actions

    @property
    def positions(self) -> np.ndarray | None:
        """Each state's row and column on a map, (S, 2), or None if the problem has no map."""
        return self.labels.positions

    def __repr__(self) -> str:
        return f"Problem(states={self.states}, actions={self.actions})"

    @classmethod
    def from_arrays(
        cls,
        transitions: dense.Matrices,
        rewards: dense.Matrices,
        policy: ArrayLike | None = None,
        layout: str = "SAN",
        initial: ArrayLike | None = None,
        terminal: ArrayLike | None = None,
        behavior: ArrayLike | None = None,
        available: ArrayLike | None = None,
    ) -> "Problem":
        """Build a problem from arrays of transition probabilities and rewards.

        Args:
          transitions: the probability of each next state, with axes as in `layout`, or a list of
            SciPy sparse matrices, one per action.
          rewards: (S,) for leaving a state, (S, A), or shaped like `transitions`, with 1 for any
            axis that they do not depend on: (1, 1, S) is received on entering a state. −inf marks
            an action that is not available.
          policy: (S, A), the policy to evaluate, or (S,), an action per state. Default: uniform.
          layout: the axes of `transitions`: State, Action and Next state, in any order.
          initial: (S,), the start distribution. Default: uniform over non-terminal states.
          terminal: (S,), a boolean mask. These states are absorbing and have no reward, so put the
            reward for reaching one on the transitions that enter it.
          behavior: (S, A), the behaviour policy μ, for off-policy learning. Default: `policy`.
          available: (S, A), a boolean mask of the actions available in each state. Default: all.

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
        state: ArrayLike,
        action: ArrayLike,
        next_state: ArrayLike,
        probability: ArrayLike,
        reward: ArrayLike,
        terminated: ArrayLike = False,
        *,
        policy: ArrayLike | None = None,
        initial: ArrayLike | None = None,
        terminal: ArrayLike | None = None,
        behavior: ArrayLike | None = None,
        state_labels: Iterable[object] | None = None,
        action_labels: Iterable[object] | None = None,
    ) -> "Problem":
        """Build a problem from a list of outcomes (s, a, s′, probability, r), in any order.

        Each of the first six arguments has one entry per outcome, or is a single number for all. An
        action is available in a state if it is listed there and cannot have the reward −inf. An
        outcome flagged `terminated` makes its next state terminal. If episodes also continue from
        that state, the outcome instead leads to a hidden terminal state, which is added last. The
        other arguments are those of `from_arrays` and `with_labels`.

        >>> Problem.from_outcomes([0, 0], 0, [0, 1], 0.5, reward=-1, terminated=[False, True])
        Problem(states=2, actions=1)
        """
        labels = Labels.of(state_labels, action_labels)
        columns = state, action, next_state, probability, reward, terminated
        outcomes, terminal, actions, hidden = read_outcomes(columns, terminal, initial, labels)
        return cls._assemble(outcomes, terminal, actions, policy, behavior, initial, hidden, labels)

    @classmethod
    def from_gymnasium(
        cls,
        env: object,
        policy: ArrayLike | None = None,
        behavior: ArrayLike | None = None,
        initial: ArrayLike | None = None,
    ) -> "Problem":
        """Build a problem from the transition table `P` of a Gymnasium toy-text environment.

        `initial`, (S,), is the start distribution. It defaults to the environment's
        `initial_state_distrib` or `isd`. The policies are as in `from_arrays`.
        """
        columns, positions = toy_text.read_model(env)
        initial = toy_text.read_start(env) if initial is None else initial
        problem = cls.from_outcomes(*columns, policy=policy, initial=initial, behavior=behavior)
        return problem.with_labels(positions=positions)

    def with_policy(
        self,
        policy: ArrayLike | None = None,
        behavior: ArrayLike | None = None,
        initial: ArrayLike | None = None,
    ) -> "Problem":
        """A copy with a new policy, behaviour policy or start distribution. None keeps the old."""
        both = (policy, self.policy), (behavior, self.behavior), (initial, self.initial)
        policy, behavior, initial = (old if new is None else new for new, old in both)
        process = self.outcomes, self.terminal, self.actions
        return self._assemble(*process, policy, behavior, initial, self.hidden, self.labels)

    def with_labels(
        self,
        states: Iterable[object] | None = None,
        actions: Iterable[object] | None = None,
        positions: ArrayLike | None = None,
    ) -> "Problem":
        """A copy with names for states and actions, and each state's row and column on a map."""
        given = Labels.of(states, actions, positions)
        given.require_sizes(self.states - self.hidden, self.actions)
        both = zip(given, self.labels, strict=True)
        return replace(self, labels=Labels(*(old if new is None else new for new, old in both)))

    def over_pairs(self) -> "Problem":
        """The Markov chain PΠ over state-action pairs, in which (s, a) has the index s·A + a.

        Use it to make bases for dual control. Its state values are the action values q, and its M
        is the paper's H. A pair whose action is not available is terminal.

        >>> Problem.from_arrays([[[0, 1], [1, 0]], [[1, 0], [0, 1]]], rewards=[1, 0]).over_pairs()
        Problem(states=4, actions=1)
        """
        return pairs.over_pairs(self)

    @classmethod
    def stack(cls, problems: Sequence["Problem"]) -> "Problem":
        """Stack problems with equal numbers of states and actions on a new axis, for `jax.vmap`."""
        for problem in (problems := list(problems)):
            require_problem(problem)
        return stacking.stacked(problems)

    @classmethod
    def _assemble(
        cls,
        outcomes: Outcomes,
        terminal: np.ndarray,
        actions: int,
        policy: ArrayLike | None = None,
        behavior: ArrayLike | None = None,
        initial: ArrayLike | None = None,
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
        target_probability = policy[state, outcomes.action] * outcomes.probability
        sampled_probability = sampled[state, outcomes.action] * outcomes.probability

        taken, possible = target_probability > 0, sampled_probability > 0
        return cls(
            outcomes,
            policy,
            behavior,
            initial,
            terminal,
            expected_reward=np.bincount(state, target_probability * outcomes.reward),
            reachable=reachable(initial > 0, state[possible], next_state[possible]),
            endless=endless(terminal, state[taken], next_state[taken]),
            outcome_sampler=AliasTable.build(
                np.where(terminal[state], -1, state), sampled_probability, len(initial)
            ),
            start_sampler=AliasTable.build(np.zeros(len(initial), int), initial, 1),
            hidden=hidden,
            labels=labels,
        )

    def padded(self, rows: ArrayLike) -> Any:
        """Append a row of zeros for the hidden state, if `rows` has one for every other state."""
        return with_hidden_row(rows, self.states, self.hidden)

    def check_discount(self, gamma: ArrayLike) -> None:
        """Raise a ValueError at γ=1 if an episode may never end, as its return is undefined."""
        if checks.is_traced((gamma, self)) or np.all(np.asarray(gamma) < 1):
            return
        stuck = np.flatnonzero(self.reachable & self.endless)
        if len(stuck):
            raise ValueError(
                "gamma is 1, but an episode may never terminate from state "
                f"{label_of(self.labels.states, stuck[0])}; "
                "use gamma below 1, or mark terminal states that the policy is sure to reach"
            )


def require_problem(problem: object) -> None:
    if not isinstance(problem, Problem):
        raise ValueError(
            f"problem is a {type(problem).__name__}; build one with dtd.Problem.from_arrays, "
            "or take one from dtd.problems"
        )
    if np.ndim(problem.terminal) != 1:
        raise ValueError("problem is a stack of them; map over it with jax.vmap")
