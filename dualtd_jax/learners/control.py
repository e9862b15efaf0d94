"""Sarsa(λ) and Q-learning, in primal and dual form, on tables and on features."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from dualtd_jax.core import checks, pytrees
from dualtd_jax.core.bits import Words
from dualtd_jax.core.labelled import labels_of, require_same_order
from dualtd_jax.core.snapshots import snapshot
from dualtd_jax.core.types import Array, Index, PyTree
from dualtd_jax.core.vectors import row
from dualtd_jax.learners.adapter import as_pytree
from dualtd_jax.learners.controller import Controller, by_pair
from dualtd_jax.learners.dual import dual_td
from dualtd_jax.learners.incremental import Incremental, Schedule
from dualtd_jax.learners.linear import td
from dualtd_jax.learners.network import Network, Nonlinear
from dualtd_jax.learners.options import as_built, shared_options
from dualtd_jax.learners.policies import EpsilonGreedy, Policy
from dualtd_jax.learners.simplex import checked_timing
from dualtd_jax.learners.sparse import SparseLinear
from dualtd_jax.learners.sparse_features import SparseFeatures
from dualtd_jax.learners.tables import OccupancyTable, require_matrix_fits, tabular_td
from dualtd_jax.problems import Problem
from dualtd_jax.problems.labels import Labels
from dualtd_jax.problems.pairs import offered_actions, pair_rewards
from dualtd_jax.rules.rule import Rule
from dualtd_jax.sources.source import Simulator

if TYPE_CHECKING:
    from optax import GradientTransformation

Sizes: TypeAlias = (
    Problem | Simulator | tuple[int | None, int]
)  # or the numbers of states and of actions
Features: TypeAlias = ArrayLike | Callable[[PyTree], jax.Array] | SparseFeatures | Network


def sarsa(
    problem: Sizes,
    features: Features | None = None,
    *,
    schedule: Schedule | None = None,
    rule: Rule | None = None,
    optimizer: "GradientTransformation | None" = None,
    weights: PyTree = None,
    policy: Policy | None = None,
) -> Controller:
    """Learn q by Sarsa(λ), the on-policy control method.

    Args:
      problem: a problem, an environment, or the numbers of states and of actions. With features
        of observations, the first number may be None.
      features: None for a table. Else (S, A, k) or (S·A, k), or a JAX function from an observation
        to (A, k). Features of states alone, (S, k), (k,) or sparse, get a copy for each action.
        A `Network` has an output for each action.
      weights: where to start. For a table, (S, A) or one number for all. Default: 0.
      policy: how it explores. Default: `EpsilonGreedy`, whose ε is the extra setting `epsilon`.

    The other arguments are those of `td`.

    >>> import dualtd_jax as dtd
    >>> learner, hyper = sarsa((2, 2)), dtd.Hyper(gamma=0.9, step_size=0.5)
    >>> step = dtd.Transition(0, reward=1, next_state=1, action=1, next_action=0)
    >>> learner.action_values(learner.update(learner.init(), step, hyper), hyper).tolist()
    [[0.0, 0.5], [0.0, 0.0]]
    """
    pairs = _primal(problem, features, weights, schedule=schedule, rule=rule, optimizer=optimizer)
    return _controller(problem, features, pairs, policy, greedy=False)


def q_learning(
    problem: Sizes,
    features: Features | None = None,
    *,
    schedule: Schedule | None = None,
    rule: Rule | None = None,
    optimizer: "GradientTransformation | None" = None,
    weights: PyTree = None,
    policy: Policy | None = None,
) -> Controller:
    """Learn q* by Q-learning. The arguments are those of `sarsa`.

    With λ > 0 it is Watkins's Q(λ): an action that is not greedy clears the trace.
    """
    pairs = _primal(problem, features, weights, schedule=schedule, rule=rule, optimizer=optimizer)
    return _controller(problem, features, pairs, policy, greedy=True)


def dual_sarsa(
    problem: Sizes,
    features: Features | None = None,
    project: str | int | None = "step",
    *,
    schedule: Schedule | None = None,
    rule: Rule | None = None,
    optimizer: "GradientTransformation | None" = None,
    weights: PyTree = None,
    policy: Policy | None = None,
) -> Controller:
    """Learn H by Sarsa(λ), and act on q = Hr/(1−γ).

    Args:
      features: None for the table H, (S·A, S·A). Else Γ, (S·A, k), from `dual_features` of bases
        for `problem.over_pairs()`; or (S, A, k), or a function from an observation to (A, k).
      project: as in `dual_td`. A table needs none.
      weights: where to start. A table starts with every row on a terminal pair, so that q starts
        at 0, or uniform if the problem has none.

    The other arguments are those of `sarsa`.
    """
    options = {"schedule": schedule, "rule": rule, "optimizer": optimizer}
    pairs = _dual(problem, features, project, weights, **options)
    return _controller(problem, features, pairs, policy, greedy=False)


def dual_q_learning(
    problem: Sizes,
    features: Features | None = None,
    project: str | int | None = "step",
    *,
    schedule: Schedule | None = None,
    rule: Rule | None = None,
    optimizer: "GradientTransformation | None" = None,
    weights: PyTree = None,
    policy: Policy | None = None,
) -> Controller:
    """Learn the H of an optimal policy by Q-learning. The arguments are those of `dual_sarsa`."""
    options = {"schedule": schedule, "rule": rule, "optimizer": optimizer}
    pairs = _dual(problem, features, project, weights, **options)
    return _controller(problem, features, pairs, policy, greedy=True)


def _primal(
    problem: Sizes, features: Features | None, weights: PyTree, **options: Any
) -> Incremental:
    states, actions = _sizes(problem, features)
    if isinstance(features, SparseFeatures):
        checks.whole_number("the number of weights", features.size * actions)
        return as_built(SparseLinear(*shared_options(weights, **options), features, actions))
    if isinstance(features, Network):
        learner = Nonlinear(*shared_options(None, **options), features, actions=actions)
        return learner.starting_at(weights)
    if features is not None:
        return td(_of_pairs(problem, features, copies=True), weights=weights, **options)
    weights = _padded(problem, weights) if np.ndim(weights) == 2 else weights
    return tabular_td(states * actions, weights=by_pair(weights, states, actions), **options)


def _dual(
    problem: Sizes,
    features: Features | None,
    project: str | int | None,
    weights: PyTree,
    **options: Any,
) -> Incremental:
    (states, actions), project = _sizes(problem, features), checked_timing(project)
    if features is not None:
        of_pairs = _of_pairs(problem, features, copies=False)
        return dual_td(of_pairs, project, weights=weights, **options)
    if project not in ("step", None):
        raise ValueError(f"project is {project!r}, and a table is never projected; remove it")
    require_matrix_fits(states * actions, "pairs of a state and an action")
    known: Any = None, None
    if isinstance(problem, Problem):
        known = pair_rewards(problem).ravel(), problem.terminal.repeat(actions)
    return as_built(PairOccupancies(*shared_options(weights, **options), states * actions, *known))


def _controller(
    problem: Sizes,
    features: Features | None,
    pairs: Incremental,
    policy: Policy | None,
    greedy: bool,
) -> Controller:
    if policy is not None and not isinstance(policy, Policy):
        raise ValueError(
            f"policy is {policy!r}; pass an instance of a subclass of dtd.Policy, "
            "such as dtd.Softmax()"
        )
    behavior, (_, actions) = snapshot(policy or EpsilonGreedy()), _sizes(problem, features)
    if actions > 1 and getattr(features, "shape", ())[:1] == (pairs.state_count(),):
        features = None  # Any labels that the features have are those of pairs, not of states.
    if not isinstance(problem, Problem):
        return Controller(pairs, None, actions, greedy, behavior, Labels(labels_of(features)))
    require_same_order("the features", features, problem)
    return Controller(pairs, offered_actions(problem), actions, greedy, behavior, problem.labels)


def _sizes(problem: Sizes, features: Features | None) -> tuple[Any, int]:
    if isinstance(problem, Problem):
        return problem.states, problem.actions
    takes_observations = callable(features) or isinstance(features, SparseFeatures | Network)
    if isinstance(problem, Simulator):
        if not takes_observations:
            raise ValueError(
                "an environment has no list of states; pass features such as "
                "dtd.features.tile_coding(environment), or (states, actions) in its place"
            )
        problem = None, problem.actions  # type: ignore[assignment]
    if not isinstance(problem, tuple | list) or len(problem) != 2:
        raise ValueError(
            f"problem is a {type(problem).__name__}; pass a problem, or (states, actions)"
        )
    actions = checks.whole_number("the number of actions", problem[1])
    if problem[0] is None and takes_observations:
        return None, actions
    most = checks.LARGEST_COUNT // actions
    return checks.whole_number("the number of states", problem[0], most=most), actions


def _padded(problem: Sizes, rows: Array) -> Array:
    return problem.padded(rows) if isinstance(problem, Problem) else rows


def _of_pairs(problem: Sizes, features: Features, copies: bool) -> Any:
    """Features as a row for each pair, or as a function of an observation and an action."""
    states, actions = _sizes(problem, features)
    if isinstance(features, SparseFeatures | Network):  # The dual form refuses them, and says why.
        return features
    if callable(features):
        return _PairFunction(as_pytree(features), actions, copies)
    given = checks.finite_array("features", features)
    if given.ndim == 2 and len(given) == states * actions:
        return given
    features = _padded(problem, given)
    if features.ndim == 2 and copies and len(features) == states:
        features = _for_each_action(features, actions)
    if features.shape[:-1] != (states, actions):
        of_states = f", or ({states}, k) for states alone" * copies
        raise ValueError(
            f"features has shape {given.shape}; pass ({states * actions}, k) or "
            f"({states}, {actions}, k), a row for each pair of a state and an action{of_states}"
        )
    return features.reshape(states * actions, -1)


def _for_each_action(features: Array, actions: int) -> Any:
    """(..., k) as (..., A, A·k), where each action has weights of its own."""
    copies = np.eye(actions, dtype=np.float32)[:, :, None] * features[..., None, None, :]
    return copies.reshape(*features.shape[:-1], actions, -1)


@pytrees.register
@dataclass(frozen=True, eq=False)
class _PairFunction:
    function: Any
    actions: int = field(metadata=pytrees.STATIC)
    copies: bool = field(metadata=pytrees.STATIC)

    def __call__(self, pair: tuple[PyTree, Index]) -> jax.Array:
        features = jnp.asarray(self.function(pair[0]), float)
        if features.ndim == 1 and self.copies:
            features = _for_each_action(features, self.actions)
        if features.shape[:-1] != (self.actions,):
            raise ValueError(
                f"features returned shape {features.shape}; "
                f"return ({self.actions}, k), a row for each action"
            )
        return row(features, pair[1])


@pytrees.register
@dataclass(frozen=True, eq=False, repr=False)
class PairOccupancies(OccupancyTable):
    """H. Uniform rows would start q far below q* where some steps cost much, and stop exploring."""

    stored_name = "PairOccupancies"

    def initial_weights(self, observation: object, bits: Words) -> jax.Array:
        uniform = super().initial_weights(observation, bits)
        if self.terminal is None:
            return uniform
        ending = jnp.arange(self.states) == jnp.argmax(self.terminal)
        return jnp.where(self.terminal[:, None] | ~self.terminal.any(), uniform, ending)
