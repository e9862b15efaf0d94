"""Estimating a maximum-likelihood (certainty-equivalence) model from a log."""

import numpy as np

from dualtd_jax.core import checks
from dualtd_jax.problems.problem import Problem, require_problem
from dualtd_jax.sources.log import Log


def model_of(source: Problem | Log) -> tuple[Problem, int]:
    """A problem itself or a log's model, and the source's number of states.

    A log's model may have one more state, the hidden one. It starts wherever the log has been, so
    that gaps leave no state unreachable.
    """
    if isinstance(source, Log):
        return _from_frequencies(source), len(source.state_labels)
    require_problem(source)
    return source, source.states


def estimate_model(log: Log) -> Problem:
    """The maximum-likelihood `Problem` for a log, from its frequencies and mean rewards.

    Steps are weighted by their importance ratio, so the policy is the target policy. Episodes start
    where the log's do or, if none is known, in proportion to the log's visits. A state that the
    log never leaves is terminal, unless a non-terminating step enters it. In that case it loops to
    itself, with the log's mean reward.

    >>> estimate_model(Log.from_arrays([0, 0, 1], reward=[1, 3, 0])).expected_reward.tolist()
    [2.0, 2.0]
    """
    if not isinstance(log, Log):
        kind = type(log).__name__
        raise ValueError(f"log is a {kind}; pass one from load_log or Log.from_arrays")
    model = _from_frequencies(log)
    starts = np.bincount(log.steps.state, log.starts, model.states) * ~model.terminal
    return model.with_policy(initial=starts / starts.sum()) if starts.any() else model


def _from_frequencies(log: Log) -> Problem:
    steps, states = log.steps, len(log.state_labels)
    ratio = np.broadcast_to(steps.ratio, len(log))
    if steps.action is None:  # a single action then stands for the policy's mixture
        action, weight = np.zeros(len(log), int), ratio
    else:
        action, weight = steps.action, np.ones(len(log))
        known = (action >= 0) & (action == np.floor(action)) if action.ndim == 1 else False
        checks.require(known, "action", action, "a model needs whole numbers from 0")
    if not (used := weight > 0).any():
        raise ValueError("every ratio is 0, so the log says nothing of the policy")
    actions = int(action.max()) + 1
    sizes = states, actions, states, 2
    columns = steps.state, action.astype(int), steps.next_state, steps.terminated
    distinct, outcome = np.unique(np.ravel_multi_index(columns, sizes)[used], return_inverse=True)
    counts, totals, by_policy = (
        np.bincount(outcome, x[used]) for x in (weight, weight * steps.reward, ratio)
    )

    state, action, next_state, terminated = np.unravel_index(distinct, sizes)
    visits, pair = np.bincount(state, counts, states), distinct // (2 * states)
    pairs = np.unique(pair, return_inverse=True)[1]
    outcomes = (
        state,
        action,
        next_state,
        counts / np.bincount(pairs, counts)[pairs],
        totals / counts,
    )
    unknown = np.unique(next_state[(visits[next_state] == 0) & (terminated == 0)])
    loops = np.broadcast_arrays(unknown, 0, unknown, 1, totals.sum() / counts.sum(), 0)
    model = Problem.from_outcomes(
        *map(np.append, (*outcomes, terminated), loops),
        initial=visits / visits.sum(),
        terminal=(visits == 0) & ~np.isin(np.arange(states), unknown),
        state_labels=log.labels,
        action_labels=None if log.action_labels is None else log.action_labels[:actions],
    )
    policy = np.zeros(model.policy.shape)
    np.add.at(policy, (state, action), by_policy)
    policy = np.where(policy.any(1, keepdims=True), policy, model.policy)
    return model.with_policy(policy / policy.sum(1, keepdims=True))
